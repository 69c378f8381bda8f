"""The integral of a log-concave density, with its partial derivatives for a, c and x."""

from typing import NamedTuple

import torch
from torch import Tensor

from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.interface import QUADRATURE
from cmtp2_ext.backends.reference.quadrature import (
    LOG_DENSITY_CUTOFF,
    NEWTON_STEP_COUNT,
    NODES,
    WEIGHTS,
)
from cmtp2_ext.backends.registry import register_kernel


class _QuadratureArgs(NamedTuple):
    a: Tensor
    c: Tensor
    x: Tensor
    direction: Tensor
    nodes: list[float] = NODES
    weights: list[float] = WEIGHTS
    log_density_cutoff: float = LOG_DENSITY_CUTOFF
    newton_step_count: int = NEWTON_STEP_COUNT


@register_kernel(QUADRATURE, "cpp", supports=lambda a, *_: a.dtype is torch.float64)
def compute_quadrature(
    a: Tensor, c: Tensor, x: Tensor, direction: Tensor, compute_grad: bool = False
) -> tuple[Tensor, ...]:
    a, c, x, direction = (t.contiguous() for t in torch.broadcast_tensors(a, c, x, direction))
    result = torch.empty_like(a)
    partials = a.new_empty((3, *a.shape)) if compute_grad else None
    args = _QuadratureArgs(a, c, x, direction)
    extension.native.quadrature(args, result, partials, torch.get_num_threads())
    return (result,) if partials is None else (result, *partials.unbind())
