"""Benchmarks: how fast the package is (speed), and what the penalty buys (evidence)."""
