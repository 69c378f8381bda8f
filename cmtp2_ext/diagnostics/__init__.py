"""Violations of the TP2 inequality in a log-CDF or a model."""
