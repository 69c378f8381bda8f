"""Does the penalty help, and when? Run ``python -m bench.accuracy``."""
