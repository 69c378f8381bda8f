"""The C++ kernels. Each file allocates an op's results, and calls its binding in ``csrc``."""
