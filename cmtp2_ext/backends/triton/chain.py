"""The chain penalty, and the choice among its three counting methods."""

import functools
import math
from typing import Literal

import torch
from torch import Tensor

from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import check_log_probabilities
from cmtp2_ext.backends.allocation import allocate_chain_result
from cmtp2_ext.backends.interface import (
    CHAIN,
    CHAIN_BACKWARD,
    ChainArgs,
    ChainResult,
    build_chain_args,
)
from cmtp2_ext.backends.reference.chain import unsqueeze_like
from cmtp2_ext.backends.registry import register_kernel
from cmtp2_ext.backends.triton import chain_sort, pairwise, short_chain
from cmtp2_ext.backends.triton.launch import next_power_of_2
from cmtp2_ext.backends.triton.reduction import allocate_zero_counts, reduce_counts

Method = Literal["short", "pairwise", "sort"]

# Costs are in picoseconds of a whole H100. That of a pair is measured, and the others are estimated
# from instruction counts.
LAUNCH_COST = 40e6  # on the host
MAX_SORTED_KEYS = 2**23  # at a time, which bounds the sort's memory and still fills a card


@register_kernel(CHAIN, "triton")
def compute_chain(
    log_cdf: Tensor,
    a: Tensor | None,
    grid_dims: int,
    reduction: str,
    skip_inf: bool,
    compute_grad: bool = False,
) -> ChainResult:
    a = None if a is None else a.contiguous()
    summed = compared = to_compute_dtype("log_cdf", log_cdf.detach()).contiguous()
    if skip_inf:  # Every comparison with NaN is false, so it is never counted.
        summed, compared = (summed.nan_to_num(math.nan, x, -math.inf) for x in (0, math.nan))
    if compared.is_cpu:  # In the interpreter, reading the data costs no synchronization.
        check_log_probabilities(compared)
    args = build_chain_args(compared, a, grid_dims, reduction, skip_inf)
    point_count = math.prod(args.grid_shape)
    has_quadruples = args.chain_count > 0 and args.row_count > 1 and point_count > 1
    method = _select_method(args) if has_quadruples else None
    if method == "short":
        return short_chain.compute_short_chains(args, summed)
    result = allocate_chain_result(compared, grid_dims, args.is_summed)
    if not args.chain_count:
        result.value.zero_()
        return result
    counts = allocate_zero_counts(compared, args.chain_count, torch.int32)
    row_order, is_transposed = None, False
    if method == "sort":
        row_order, is_transposed = chain_sort.count_chains(args, counts, MAX_SORTED_KEYS)
    elif method == "pairwise":
        pairwise.count_chains(args, counts)
    summed = summed.view(args.chain_count, args.row_count, point_count)
    reduce_counts(
        summed, counts, result, args.scale, a=a, row_order=row_order, is_transposed=is_transposed
    )
    return result


@register_kernel(CHAIN_BACKWARD, "triton")
def compute_chain_backward(grad_output: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply and cast in one launch. torch launches its own kernel faster than Triton does."""
    output = torch.empty_like(grad, dtype=dtype)
    return torch.mul(grad, unsqueeze_like(grad_output, grad), out=output)


def _select_method(args: ChainArgs) -> Method:
    if len(args.grid_shape) > 1:
        return "pairwise"
    first, second, _ = _rank_methods(args.chain_count, args.row_count, args.grid_shape[0])
    return first if first != "short" or short_chain.supports(args) else second


@functools.lru_cache
def _rank_methods(chain_count: int, row_count: int, column_count: int) -> list[Method]:
    """Return the methods by ascending cost."""
    short_size, line_length = sorted((row_count, column_count))
    rows, lanes, width = map(next_power_of_2, (row_count, column_count, line_length))
    column_cost = rows * (0.035 * column_count * (rows + 8) + 0.12 * (rows + 20))
    pair_cost = 0.066 * column_count**2 + 3.2 * column_count + 75
    line_cost = width * (4.5 + 0.115 * math.log2(width) ** 2) + 90
    reduction_cost = 6 * row_count * column_count
    chain_costs: dict[Method, float] = {
        "short": lanes * column_cost,
        "pairwise": math.comb(row_count, 2) * pair_cost + reduction_cost,
        "sort": math.comb(short_size, 2) * line_cost + reduction_cost,
    }
    launch_counts = {"short": 1, "pairwise": 3, "sort": 4}
    return sorted(
        chain_costs, key=lambda m: chain_count * chain_costs[m] + launch_counts[m] * LAUNCH_COST
    )
