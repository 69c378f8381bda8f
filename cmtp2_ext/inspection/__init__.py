"""The audit of any model for monotonicity violations."""
