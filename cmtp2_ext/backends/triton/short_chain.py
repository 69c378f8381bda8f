"""The penalty and gradient of chains with few rows, in one launch and without atomics.

A thread holds one column of a chain in its registers, with the rows in the order of ``a``. It loops
over the chain's other columns, and keeps a count for each pair of rows. So each quadruple is
compared twice, once for each of its columns.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.interface import ChainArgs, ChainResult
from cmtp2_ext.backends.triton.launch import ceil_div, get_a_stride, launch, next_power_of_2
from cmtp2_ext.backends.triton.primitives import (
    apply_mask,
    broadcast_to_registers,
    compute_penalty,
    compute_violation_terms,
    get_register_index,
)

THREADS = tl.constexpr(128)  # in one program, which holds whole chains
MAX_BYTES_PER_THREAD = 64  # of one column; the counts of more rows would spill


def supports(args: ChainArgs) -> bool:
    is_short = args.row_count * args.log_cdf.itemsize <= MAX_BYTES_PER_THREAD
    return is_short and args.grid_shape[0] <= THREADS.value


def compute_short_chains(args: ChainArgs, summed: Tensor) -> ChainResult:
    """Return the result for the counts of ``args.log_cdf`` and the entries of ``summed``."""
    needs_sum = args.is_summed and args.chain_count > 1
    shape = () if args.is_summed and not needs_sum else summed.shape[:-2]
    values, grad = summed.new_empty(shape), torch.empty_like(summed)
    lane_count = next_power_of_2(args.grid_shape[0])
    launch(
        _short_chains_kernel,
        ceil_div(args.chain_count, THREADS.value // lane_count),
        THREADS.value,
        args.log_cdf,
        summed=summed,
        a=args.a,
        values=values,
        grad=grad,
        chain_count=args.chain_count,
        row_count=args.row_count,
        column_count=args.grid_shape[0],
        a_stride=get_a_stride(args.a),
        scale=args.scale,
        ROWS=next_power_of_2(args.row_count),
        LANES=lane_count,
    )
    return ChainResult(values.sum() if needs_sum else values, grad)


@triton.jit
def _load_rows(first: tensor, offsets: tensor) -> tensor:
    """Return each thread's entries at ``first + offsets``, as ``[ROWS, THREADS]``."""
    pointers = broadcast_to_registers(first, offsets.shape[0]) + tl.ravel(offsets)
    return tl.reshape(tl.load(pointers), offsets.shape)


@triton.jit
def _order_rows(a: tensor, row: tensor, row_count: tensor) -> tuple[tensor, tensor]:
    """Return the rows by ascending ``a``, and whether it has a NaN, which leaves them unsorted."""
    index = tl.arange(0, row.shape[0])[:, None]
    feature, is_row = _load_rows(a, row), index < row_count
    own, other = feature[:, None], feature[None, :]
    is_before = tl.where(index[None, :] < index[:, None], other <= own, other < own)
    # LLVM turns an integer sum of comparisons into a population count, through local memory.
    rank = tl.sum(tl.where(is_before & is_row[None, :], 1.0, 0.0), 1).to(tl.int32)
    order = tl.max(
        tl.where((rank[None, :] == index[:, None]) & is_row[None, :], index[None, :], 0), 1
    )
    has_nan = tl.max((feature != feature).to(tl.int32), 0) != 0
    return tl.where(has_nan[None, :], row, order), has_nan


@triton.jit(do_not_specialize=["chain_count", "row_count", "column_count", "a_stride"])
def _short_chains_kernel(
    log_cdf: tensor,
    summed: tensor,
    a: tensor | None,
    values: tensor,
    grad: tensor,
    chain_count: tl.int64,
    row_count: tl.int32,
    column_count: tl.int32,
    a_stride: tl.int64,
    scale: tl.float64,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,  # for one chain
) -> None:
    dtype = log_cdf.dtype.element_ty
    scale = tl.full((), scale, tl.float64)
    thread = tl.arange(0, THREADS)
    chain, k = tl.program_id(0).to(tl.int64) * (THREADS // LANES) + thread // LANES, thread % LANES
    is_active = (chain < chain_count) & (k < column_count)
    is_first = is_active & (k == 0)
    # Idle threads and registers repeat the last chain, column or row, so no load needs a mask.
    chain, k = tl.minimum(chain, chain_count - 1), tl.minimum(k, column_count - 1)
    index = tl.arange(0, ROWS)[:, None]
    row = tl.minimum(tl.reshape(get_register_index(ROWS, THREADS), (ROWS, THREADS)), row_count - 1)
    if a is not None:
        a += chain * a_stride
        row, has_nan = _order_rows(a, row, row_count)
    start, offsets = chain * row_count * column_count, row * column_count

    own = _load_rows(log_cdf + start + k, offsets)
    own_on_left = apply_mask(own)
    # The axes are the earlier row, the later row and the thread. The compiler drops the pairs that
    # is_counted rules out by their indices.
    pair_counts = tl.zeros((ROWS, ROWS, THREADS), tl.float32)
    for l in tl.range(column_count, loop_unroll_factor=4 if ROWS < 16 else 1):
        other = _load_rows(log_cdf + start + l, offsets)
        forward, backward = own_on_left - other, apply_mask(other) - own
        is_lower = (k < l)[None, :]
        as_later = tl.where(is_lower, forward, backward)
        as_earlier = tl.where(is_lower, backward, forward) * -1.0
        sign = tl.where(k < l, 1.0, tl.where(k > l, -1.0, 0.0))[None, None, :]
        is_violated = as_later[None, :] > as_earlier[:, None]
        pair_counts = tl.where(is_violated, pair_counts + sign, pair_counts)

    is_counted = (index[:, None] < index[None, :]) & (index[None, :] < row_count)
    if a is not None:
        feature = _load_rows(a, row)
        is_counted &= feature[:, None] < feature[None, :]
    pair_counts = tl.where(is_counted, pair_counts, 0)
    counts = tl.sum(pair_counts, 0) - tl.sum(pair_counts, 1)

    is_entry = (index < row_count) & is_active[None, :]
    terms = compute_violation_terms(counts, _load_rows(summed + start + k, offsets))
    total = tl.sum(tl.where(is_entry, terms, 0), 0)
    if a is not None:
        total = tl.where(has_nan, float("nan"), total)
    total = tl.sum(tl.reshape(total, (THREADS // LANES, LANES)), 1, keep_dims=True)
    total = tl.ravel(tl.broadcast_to(total, (THREADS // LANES, LANES)))
    penalty, is_invalid = compute_penalty(total, scale, dtype)
    tl.store(values + chain, penalty, is_first)
    result = tl.where(is_invalid[None, :], float("nan"), counts.to(dtype) * scale.to(dtype))
    pointers = broadcast_to_registers(grad + start + k, ROWS) + tl.ravel(offsets)
    tl.store(pointers, tl.ravel(result), tl.ravel(is_entry))
