"""Draws a training step's sweeps in one launch. ``reference/sweeps.py`` explains them.

One program takes one constrained feature. Its pool is that feature's values in ascending order,
with NaN last, and a rank is an index into the pool's distinct values.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext._dtypes import get_compute_dtype
from cmtp2_ext.backends.allocation import allocate_sweeps
from cmtp2_ext.backends.interface import EXTEND_RANGE, SWEEPS, SweepArgs, Sweeps
from cmtp2_ext.backends.reference.sweeps import compute_pool
from cmtp2_ext.backends.registry import register_kernel
from cmtp2_ext.backends.triton.launch import launch, next_power_of_2

MIN_BLOCK, MAX_BLOCK = 256, 2048  # A pool that is longer than one block is sorted by torch.
THREAD_COUNT, RANGE_BLOCK = 256, 1024
POINT_BLOCK, COLUMN_BLOCK = tl.constexpr(32), tl.constexpr(8)
SIZES = ["row_count", "column_count", "row_stride", "column_stride", "pool_size"]
SIZES += ["anchor_count", "value_count", "point_mass_row_count"]


@register_kernel(SWEEPS, "triton", supports=lambda x, *_: x.is_floating_point())
def compute_sweeps(x: Tensor, span_values: Tensor | None, args: SweepArgs) -> Sweeps:
    feature_count, anchor_count, draw_count = args.draws.shape
    (row_count, column_count), dtype = x.shape, get_compute_dtype(x)
    pool_size = row_count + (0 if span_values is None else span_values.shape[1])
    if pool_size > MAX_BLOCK:
        pool = compute_pool(x, span_values, args).to(dtype).contiguous()
    else:
        pool = x.new_empty((feature_count, pool_size), dtype=dtype)
    result = allocate_sweeps(x, args)
    launch(
        _sweeps_kernel,
        feature_count,
        THREAD_COUNT,
        x,
        span_values=span_values,
        draws=args.draws,
        column_indices=args.column_indices,
        signs=args.signs,
        min_draws=args.min_draws,
        max_draws=args.max_draws,
        pair_counts=args.pair_counts,
        result=result,
        pool=pool,
        scratch=args.draws.new_empty((feature_count, 2 * pool_size + 1)),
        row_count=row_count,
        column_count=column_count,
        row_stride=x.stride(0),
        column_stride=x.stride(1),
        pool_size=pool_size,
        anchor_count=anchor_count,
        value_count=draw_count - 1,
        point_mass_row_count=args.point_mass_row_count,
        BITS=args.draw_bits,
        IS_SORTED=pool_size > MAX_BLOCK,
        BLOCK=min(max(next_power_of_2(pool_size), MIN_BLOCK), MAX_BLOCK),
    )
    return result


@register_kernel(EXTEND_RANGE, "triton", supports=lambda x, *_: x.is_floating_point())
def extend_range(x: Tensor, bounds: Tensor, column_indices: Tensor) -> Tensor:
    result = x.new_empty(bounds.shape)
    launch(
        _extend_range_kernel,
        len(column_indices),
        THREAD_COUNT,
        x,
        bounds=bounds.contiguous(),
        column_indices=column_indices,
        result=result,
        row_count=x.shape[0],
        row_stride=x.stride(0),
        column_stride=x.stride(1),
        BLOCK=RANGE_BLOCK,
    )
    return result


@triton.jit(do_not_specialize=["row_count", "row_stride", "column_stride"])
def _extend_range_kernel(
    x: tensor,
    bounds: tensor,
    column_indices: tensor,
    result: tensor,
    row_count: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    feature = tl.program_id(0).to(tl.int64)
    column = x + tl.load(column_indices + feature) * column_stride
    lane = tl.arange(0, BLOCK).to(tl.int64)
    values = tl.load(bounds + 2 * feature + lane % 2)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    is_finite = tl.abs(values) < float("inf")
    lows = tl.where(is_finite, values, float("inf"))
    highs = tl.where(is_finite, values, float("-inf"))
    for offset in range(0, row_count, BLOCK):
        row = tl.minimum(offset + lane, row_count - 1)
        values = tl.load(column + row * row_stride).to(lows.dtype)
        is_finite = tl.abs(values) < float("inf")
        lows = tl.where(is_finite & (values < lows), values, lows)
        highs = tl.where(is_finite & (values > highs), values, highs)
    low, high, side = tl.min(lows), tl.max(highs), tl.arange(0, 2)
    extended = tl.where(low <= high, tl.where(side == 0, low, high), float("nan"))
    tl.store(result + 2 * feature + side, extended.to(result.dtype.element_ty))


@triton.jit
def _store_sorted(pool: tensor, values: tensor, pool_size: tensor) -> None:
    """Store the values in ascending order, with NaN last."""
    values = values.to(pool.dtype.element_ty)
    index, is_present = tl.arange(0, values.shape[0]), values == values
    values = tl.sort(tl.where(is_present, values, float("inf")))
    values = tl.where(index < tl.sum(is_present.to(tl.int32)), values, float("nan"))
    tl.store(pool + index, values, index < pool_size)
    tl.debug_barrier()


@triton.jit
def _append_selected(output: tensor, count: tensor, values: tensor, mask: tensor) -> tensor:
    """Store the selected values after the first ``count`` entries, and return the new count."""
    tl.store(output + count + tl.cumsum(mask.to(tl.int32), 0) - 1, values, mask)
    return count + tl.sum(mask.to(tl.int32))


@triton.jit
def _find_runs(pool: tensor, starts: tensor, pool_size: tensor, BLOCK: tl.constexpr) -> tensor:
    """Store the pool index at which each rank starts, then ``pool_size``. Return the rank count."""
    rank_count = tl.zeros((), tl.int64)
    for offset in range(0, pool_size, BLOCK):
        index = offset + tl.arange(0, BLOCK)
        has_previous = (index > 0) & (index < pool_size)
        value = tl.load(pool + index, has_previous, 0)
        previous = tl.load(pool + index - 1, has_previous, 0)
        rank_count = _append_selected(starts, rank_count, index, (index == 0) | (value > previous))
    tl.store(starts + rank_count, pool_size)
    tl.debug_barrier()
    return rank_count


@triton.jit
def _find_steps(
    starts: tensor,
    steps: tensor,
    rank_count: tensor,
    point_mass_row_count: tensor,
    BLOCK: tl.constexpr,
) -> tensor:
    """Store each rank that is a point mass, or is just below one. Return their count."""
    step_count = tl.zeros((), tl.int64)
    for offset in range(0, rank_count, BLOCK):
        rank = offset + tl.arange(0, BLOCK)
        start = tl.load(starts + tl.minimum(rank, rank_count))
        end = tl.load(starts + tl.minimum(rank + 1, rank_count))
        next_end = tl.load(starts + tl.minimum(rank + 2, rank_count))
        is_step = tl.maximum(end - start, next_end - end) >= point_mass_row_count
        step_count = _append_selected(steps, step_count, rank, is_step)
    tl.debug_barrier()
    return step_count


@triton.jit
def _draw_rank(
    draws: tl.tuple, stratum: tensor, value_count: tensor, rank_count: tensor, BITS: tl.constexpr
) -> tensor:
    """Return the rank drawn in a stratum. ``draws`` points to a sweep's draws and their bounds."""
    stratum = tl.minimum(tl.maximum(stratum, 0), value_count - 1)
    draw = tl.maximum(tl.load(draws[0] + stratum), tl.load(draws[1] + stratum))
    draw = tl.minimum(draw, tl.load(draws[2] + stratum))
    stratum_size = tl.maximum(rank_count - value_count + 1, 1)
    return ((draw * stratum_size >> BITS) + rank_count * stratum) // value_count


@triton.jit(do_not_specialize=SIZES)
def _sweeps_kernel(
    x: tensor,
    span_values: tensor | None,
    draws: tensor,
    column_indices: tensor,
    signs: tensor,
    min_draws: tensor,
    max_draws: tensor,
    pair_counts: tensor,
    result: Sweeps,
    pool: tensor,
    scratch: tensor,
    row_count: tl.int64,
    column_count: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    pool_size: tl.int64,
    anchor_count: tl.int64,
    value_count: tl.int64,
    point_mass_row_count: tl.int64,
    BITS: tl.constexpr,
    IS_SORTED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    feature = tl.program_id(0).to(tl.int64)
    swept_column = tl.load(column_indices + feature)
    pool += feature * pool_size
    if not IS_SORTED:
        row = tl.arange(0, BLOCK).to(tl.int64)
        entries = x + row * row_stride + swept_column * column_stride
        values = tl.load(entries, row < row_count, float("nan"))
        if span_values is not None:
            is_from_span = (row >= row_count) & (row < pool_size)
            entries = span_values + feature * (pool_size - row_count) + row - row_count
            values = tl.where(is_from_span, tl.load(entries, is_from_span), values)
        _store_sorted(pool, values, pool_size)

    starts = scratch + feature * (2 * pool_size + 1)
    steps = starts + pool_size + 1
    rank_count = _find_runs(pool, starts, pool_size, BLOCK)
    step_count = _find_steps(starts, steps, rank_count, point_mass_row_count, BLOCK)
    # The reference rolls its flags, so a point mass at rank 0 adds a step that is never taken.
    drawable_count = step_count + (tl.load(starts + 1) >= point_mass_row_count).to(tl.int64)

    anchor_count, value_count = anchor_count.to(tl.int64), value_count.to(tl.int64)
    sweep_count = tl.num_programs(0) * anchor_count
    weight = (value_count * (value_count - 1) // 2).to(tl.float64) / sweep_count.to(tl.float64)
    weight = weight.to(pool.dtype.element_ty).to(tl.float64)  # as the reference rounds
    weight /= tl.load(pair_counts + tl.minimum(rank_count, value_count) - 1).to(tl.float64)

    for offset in range(0, anchor_count * value_count, POINT_BLOCK):
        point = offset + tl.arange(0, POINT_BLOCK)[:, None]
        mask = point < anchor_count * value_count
        anchor, stratum = tl.minimum(point // value_count, anchor_count - 1), point % value_count
        sweep, first_bound = feature * anchor_count + anchor, anchor * (value_count + 1)
        sweep_draws = draws + sweep * (value_count + 1)
        bounded_draws = sweep_draws, min_draws + first_bound, max_draws + first_bound
        step_index = (tl.load(sweep_draws + value_count) + (anchor << BITS)) * drawable_count
        step_index //= (anchor_count << BITS) * 3 // 4
        step = tl.load(steps + step_index, step_index < step_count, rank_count)

        # The two ranks on either side of the step move to its ends. At either end of the sweep,
        # those are its outermost two.
        rank = _draw_rank(bounded_draws, stratum, value_count, rank_count, BITS)
        previous = _draw_rank(bounded_draws, stratum - 1, value_count, rank_count, BITS)
        following = _draw_rank(bounded_draws, stratum + 1, value_count, rank_count, BITS)
        is_lower = (stratum < value_count - 1) & ((stratum == 0) | (rank <= step))
        is_lower &= (stratum == value_count - 2) | (following > step)
        is_upper = (stratum > 0) & ((stratum == 1) | (previous <= step))
        is_upper &= (stratum == value_count - 1) | (rank > step)
        is_moved = (is_lower | is_upper) & (step < rank_count - 1)
        rank = tl.where(is_moved, step + is_upper.to(tl.int64), rank)

        point += feature * anchor_count * value_count
        tl.store(result.a + point, rank * tl.load(signs + feature), mask)
        tl.store(result.weights + sweep, weight, mask & (stratum == 0))
        value = tl.load(pool + tl.load(starts + rank)).to(x.dtype.element_ty)
        anchor_row = x + tl.load(result.row_indices + sweep) * row_stride
        for first_column in range(0, column_count, COLUMN_BLOCK):
            column = first_column + tl.arange(0, COLUMN_BLOCK)[None, :].to(tl.int64)
            in_bounds = mask & (column < column_count)
            entry = tl.load(anchor_row + column * column_stride, in_bounds)
            entry = tl.where(column == swept_column, value, entry)
            tl.store(result.points + point * column_count + column, entry, in_bounds)
