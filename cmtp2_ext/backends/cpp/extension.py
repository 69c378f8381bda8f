"""Loads the extension module for the widest instruction set that torch uses on this CPU."""

import importlib

import torch
from torch import Tensor

variant = {"AVX512": "avx512", "AVX2": "avx2"}.get(
    torch.backends.cpu.get_cpu_capability(), "baseline"
)
native = importlib.import_module(f"cmtp2_ext.backends._{variant}")


def to_matrix(tensor: Tensor) -> Tensor:
    """Flatten the leading axes. The kernels read a matrix with any strides."""
    return tensor if tensor.dim() == 2 else tensor.reshape(-1, tensor.shape[-1])
