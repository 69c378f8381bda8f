"""The Triton kernels.

A penalty is counted by ``pairwise`` or ``chain_sort``, and ``reduction`` turns the counts into its
value and gradient.
"""
