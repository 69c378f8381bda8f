"""The chain penalty. With at most one axis of chains and one of thresholds, nothing is copied."""

import math

import torch
from torch import Tensor

from cmtp2_ext._validation import check_log_probabilities
from cmtp2_ext.backends.allocation import allocate_chain_result, allocate_chain_value
from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.cpp.penalty import LIMITS, OMITTED, scale_gradients, to_dense
from cmtp2_ext.backends.interface import CHAIN, CHAIN_BACKWARD, ChainResult, build_chain_args
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(CHAIN, "cpp")
def compute_chain(
    log_cdf: Tensor,
    a: Tensor | None,
    grid_dims: int,
    reduction: str,
    skip_inf: bool,
    compute_grad: bool = False,
) -> ChainResult:
    args = build_chain_args(log_cdf, a, grid_dims, reduction, skip_inf)
    if compute_grad:
        result = allocate_chain_result(log_cdf, grid_dims, args.is_summed)
    else:
        result = ChainResult(allocate_chain_value(log_cdf, grid_dims, args.is_summed), OMITTED)
    if grid_dims > 1 or log_cdf.dim() > 3:
        shape = args.chain_count, args.row_count, math.prod(args.grid_shape)
        args = args._replace(
            log_cdf=(to_dense(log_cdf) if grid_dims > 1 else log_cdf).reshape(shape),
            a=a if a is None or a.dim() == 1 else a.flatten(0, -2),
        )
    if not extension.native.chain(args, result, LIMITS, torch.get_num_threads()):
        check_log_probabilities(to_dense(log_cdf))
    return result


@register_kernel(CHAIN_BACKWARD, "cpp")
def compute_chain_backward(grad_output: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    return scale_gradients([grad], grad_output, None, dtype)[0]
