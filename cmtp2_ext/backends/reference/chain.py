"""The chain penalty by its formula, in float64."""

import math

import torch
from torch import Tensor

from cmtp2_ext import reference
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext.backends.interface import CHAIN, CHAIN_BACKWARD
from cmtp2_ext.backends.reference.edge_cases import check_inputs, propagate_nan
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(CHAIN, "reference")
def compute_chain(
    log_cdf: Tensor,
    a: Tensor | None,
    grid_dims: int,
    reduction: str,
    skip_inf: bool,
    compute_grad: bool = False,
) -> tuple[Tensor]:
    log_cdf = to_compute_dtype("log_cdf", log_cdf)
    row_count, point_count = log_cdf.shape[-grid_dims - 1], math.prod(log_cdf.shape[-grid_dims:])
    check_inputs(log_cdf.numel() * point_count * (row_count - 1) // 2, log_cdf)
    value = reference.chain_penalty(log_cdf.double(), a, grid_dims=grid_dims, reduction="none")
    if skip_inf:
        log_cdf = log_cdf.masked_fill(log_cdf == math.inf, 0)
    is_invalid = value.isnan() if a is None else a.isnan().any(-1)
    value = propagate_nan(value.to(log_cdf.dtype), is_invalid, log_cdf)
    return (reference.reduce_values(value, reduction),)


def unsqueeze_like(grad_output: Tensor, grad: Tensor) -> Tensor:
    """Append axes to each chain's ``grad_output``, so that it broadcasts against ``grad``."""
    if not grad_output.dim():
        return grad_output
    return grad_output[(..., *[None] * (grad.dim() - grad_output.dim()))]


@register_kernel(CHAIN_BACKWARD, "reference")
def compute_chain_backward(grad_output: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad * unsqueeze_like(grad_output, grad)  # Autograd casts it to dtype.
