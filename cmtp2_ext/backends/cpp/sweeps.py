"""The sweeps of ``AxisTP2Loss``, and its observed range."""

import torch
from torch import Tensor

from cmtp2_ext.backends.allocation import allocate_like, allocate_sweeps
from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.interface import EXTEND_RANGE, SWEEPS, SweepArgs, Sweeps
from cmtp2_ext.backends.registry import register_kernel


def _has_compute_dtype(x: Tensor, *_: object) -> bool:
    return x.dtype in (torch.float32, torch.float64)


@register_kernel(EXTEND_RANGE, "cpp", supports=_has_compute_dtype)
def extend_range(x: Tensor, bounds: Tensor, column_indices: Tensor) -> Tensor:
    result = allocate_like(bounds)
    extension.native.extend_range(x, bounds, column_indices, result)
    return result


@register_kernel(SWEEPS, "cpp", supports=_has_compute_dtype)
def compute_sweeps(x: Tensor, span_values: Tensor | None, args: SweepArgs) -> Sweeps:
    result = allocate_sweeps(x, args)
    extension.native.sweeps(x, span_values, args, result.points, result.a, result.weights)
    return result
