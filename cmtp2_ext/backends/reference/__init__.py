"""Every op in plain PyTorch, under ordinary autograd. The kernels are tested against these."""
