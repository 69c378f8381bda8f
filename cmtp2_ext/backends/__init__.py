"""The kernels. ``interface.py`` declares the ops, and each backend has one file for each op."""
