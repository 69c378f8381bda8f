"""The speed benchmark. Run ``python -m bench.speed``."""
