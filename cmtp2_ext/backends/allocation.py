"""Uninitialized results of the ops, for the kernels to fill and for tracers to read shapes from."""

import torch
from torch import Tensor

from cmtp2_ext._dtypes import get_compute_dtype
from cmtp2_ext.backends.interface import ChainResult, LatticeResult, SweepArgs, Sweeps

_CPU_SCALARS = {
    dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)
}


def allocate_like(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor of the same shape, in the compute dtype."""
    if type(tensor) is Tensor and tensor.itemsize > 2 and tensor.is_contiguous():
        return torch.empty_like(tensor)  # Keywords double the time of this call.
    dtype = get_compute_dtype(tensor)
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def allocate_scalar(tensor: Tensor) -> Tensor:
    """Return a scalar in the compute dtype. ``empty_like`` takes a third of the others' time."""
    if type(tensor) is Tensor and tensor.is_cpu:  # and so not a fake tensor
        return torch.empty_like(_CPU_SCALARS[get_compute_dtype(tensor)])
    return tensor.new_empty((), dtype=get_compute_dtype(tensor))


def allocate_chain_value(log_cdf: Tensor, grid_dims: int, is_summed: bool) -> Tensor:
    if is_summed:
        return allocate_scalar(log_cdf)
    batch_shape = tuple(log_cdf.shape)[: -grid_dims - 1]
    return log_cdf.new_empty(batch_shape, dtype=get_compute_dtype(log_cdf))


def allocate_chain_result(log_cdf: Tensor, grid_dims: int, is_summed: bool) -> ChainResult:
    grad = allocate_like(log_cdf)
    return ChainResult(allocate_chain_value(grad, grid_dims, is_summed), grad)


def allocate_lattice_result(log_cdf: Tensor, meet: Tensor) -> LatticeResult:
    """Return a result with narrow counts, since the meets and joins are most of the memory.

    On one axis no count exceeds 2K - 1. On several, a GPU adds them atomically, in 32 bits.
    """
    shape, grad = meet.shape, allocate_like(log_cdf)
    dtype = torch.int32 if len(shape) > 2 else torch.int8 if shape[1] <= 64 else torch.int16
    counts = torch.empty_like(meet, dtype=dtype, memory_format=torch.contiguous_format)
    value = allocate_scalar(grad)
    return LatticeResult(value, grad, torch.empty_like(value), counts, torch.empty_like(counts))


def allocate_sweeps(x: Tensor, args: SweepArgs) -> Sweeps:
    sweep_count, value_count = args.row_indices.shape[0], args.draws.shape[2] - 1
    return Sweeps(
        x.new_empty((sweep_count * value_count, x.shape[1])),
        args.row_indices.new_empty((sweep_count, value_count)),
        args.row_indices,
        x.new_empty(sweep_count, dtype=get_compute_dtype(x)),
    )
