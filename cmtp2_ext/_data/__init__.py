"""User data: arrays, tensors and pandas, polars or Arrow frames, and their numeric encoding."""
