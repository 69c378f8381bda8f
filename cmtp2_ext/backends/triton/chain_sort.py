"""Counts a chain's violations by the sort identity, along the longer side of its log-CDF.

A line is E = column l - column k of one chain, for l < k, in the order of ``a``. Index i of a line
adds (slot - rank) to its count in column l, and subtracts as much in column k:

1. Its rank is where a stable sort by descending E puts it.
2. Its slot is where a sort by group, and then by rank, puts it. Indices tied in ``a`` are one
   group, so they add nothing among themselves.

    index   0  1  2  3  4
    a       1  2  2  3  4
    E       5  6  8  -  7      - is masked in both columns. It sorts last both times, and adds 0.
    rank    3  2  0  4  1
    slot    0  2  1  4  3
    delta  -3  0  1  0  2

In a line with no tie and no such entry, a slot is the index itself, and the second sort is skipped.

Masks sort as if they were -inf. That is exact if every masked |E| exceeds every other one. If not,
the line compares all its pairs instead.

The inequality treats rows and columns alike. So with more columns than rows, a line is the
difference of two rows, and adds nothing if they are tied.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.interface import ChainArgs
from cmtp2_ext.backends.triton.launch import ceil_div, launch, next_power_of_2
from cmtp2_ext.backends.triton.primitives import (
    add_counts,
    apply_mask,
    broadcast_to_registers,
    unravel_chain_pair_index,
)
from cmtp2_ext.backends.triton.sorting import Runs, Tile, merge_runs, store_tile
from cmtp2_ext.backends.triton.tile_sort import WORD_MASK, sort_tile, sort_words

BY_VALUE, BY_GROUP, ADD = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
MAX_INT32_LABEL_LENGTH = tl.constexpr(2**15)  # up to which a group and a rank fit in 32 bits
MAX_REGISTERS = 128  # for a thread, so that a multiprocessor holds 16 warps


class Scratch(NamedTuple):
    """For the lines being sorted."""

    ranks: Tensor  # [line_count, padded_length], padded to whole tiles
    slots: Tensor  # by rank
    needs_group_sort: Tensor  # for each line of several tiles, whether it needs slots
    mask_extrema: Tensor  # for each tile, the least masked |E| and the greatest unmasked one


def count_chains(args: ChainArgs, counts: Tensor, max_key_count: int) -> tuple[Tensor | None, bool]:
    """Fill ``counts``, sorting at most ``max_key_count`` keys at a time.

    Return the order of the rows in ``counts``, and whether each chain's counts are transposed.
    """
    _, row_count, column_count = shape = args.chain_count, args.row_count, args.grid_shape[0]
    log_cdf, lines_are_rows = args.log_cdf.view(shape), row_count < column_count
    if not lines_are_rows:
        log_cdf = log_cdf.mT
    if args.a is None:
        log_cdf, groups, order = log_cdf.contiguous(), None, None
    else:
        a, order = args.a.view(-1, row_count).sort()
        groups, axis = torch.searchsorted(a, a, out_int32=True), 1 if lines_are_rows else 2
        log_cdf = log_cdf.gather(axis, order.unsqueeze(3 - axis).expand(log_cdf.shape))
    _count_lines(log_cdf, groups, counts, lines_are_rows, max_key_count)
    return order, not lines_are_rows


def _count_lines(
    log_cdf: Tensor, groups: Tensor | None, counts: Tensor, lines_are_rows: bool, max_key_count: int
) -> None:
    """Add the counts of a log-CDF ``[chain_count, short_axis_size, line_length]``.

    A row's group is the first row with the same ``a``, in ``[chain_count or 1, row_count]``.
    """
    chain_count, short_axis_size, line_length = log_cdf.shape
    tile = Tile.from_length(line_length, log_cdf.itemsize)
    width, lines_per_tile = tile.depth * tile.lane_count, tile.thread_count // tile.lane_count
    tile_count, line_count = (
        ceil_div(line_length, width),
        chain_count * math.comb(short_axis_size, 2),
    )
    block_count = min(
        ceil_div(line_count, lines_per_tile),
        max(max_key_count // (tile_count * width * lines_per_tile), 1),
    )
    chunk_size = block_count * lines_per_tile

    def allocate_lines(dtype: torch.dtype = torch.int32) -> Tensor:
        return log_cdf.new_empty((chunk_size, tile_count * width), dtype=dtype)

    def launch_steps(first_line: int, steps: int, runs: Runs | None = None) -> None:
        launch(
            _count_lines_kernel,
            ceil_div(min(line_count - first_line, chunk_size), lines_per_tile) * tile_count,
            tile.thread_count,
            log_cdf,
            max_registers=MAX_REGISTERS,
            groups=groups,
            counts=counts,
            scratch=scratch,
            runs=runs,
            first_line=first_line,
            line_count=line_count,
            short_axis_size=short_axis_size,
            line_length=line_length,
            group_stride=0 if groups is None or len(groups) == 1 else groups.shape[1],
            LINES_ARE_ROWS=lines_are_rows,
            STEPS=steps,
            TILES=next_power_of_2(tile_count),
            DEPTH=tile.depth,
            LANES=tile.lane_count,
            THREADS=tile.thread_count,
        )

    def sort_long_lines(
        first_line: int, sort_step: int, key_bytes: int, target: Tensor, line_flags: Tensor | None
    ) -> None:
        dtype = torch.int32 if key_bytes == 4 else torch.int64
        launch_steps(first_line, sort_step, runs := Runs(allocate_lines(dtype), allocate_lines()))
        merge_runs(runs, target[: line_count - first_line], line_length, width, line_flags)

    scratch = Scratch(
        allocate_lines(),
        allocate_lines(),
        counts.new_empty(block_count),
        log_cdf.new_empty(block_count * tile_count, 2),
    )
    for first_line in range(0, line_count, chunk_size):
        if tile_count == 1:
            launch_steps(first_line, BY_VALUE.value | BY_GROUP.value | ADD.value)
            continue
        scratch.needs_group_sort.zero_()
        sort_long_lines(first_line, BY_VALUE.value, log_cdf.itemsize, scratch.ranks, None)
        label_bytes = 4 if next_power_of_2(line_length) <= MAX_INT32_LABEL_LENGTH.value else 8
        sort_long_lines(
            first_line, BY_GROUP.value, label_bytes, scratch.slots, scratch.needs_group_sort
        )
        launch_steps(first_line, ADD.value)


class Line(NamedTuple):
    """For each thread, its line."""

    x: tensor  # where column l starts
    y: tensor  # and column k
    groups: tensor | None  # None if no two indices are tied
    line_length: tensor  # 0 if the line adds nothing
    origin: tensor  # where its ranks start


@triton.jit
def _expand_to_registers(per_thread: tensor, DEPTH: tl.constexpr, LANES: tl.constexpr) -> tensor:
    """Expand each thread's first index to all of its indices, so that accesses coalesce."""
    return tl.ravel(per_thread[None, :] + tl.arange(0, DEPTH)[:, None] * LANES)


@triton.jit
def _load_line(
    line: Line, start: tensor, DEPTH: tl.constexpr, LANES: tl.constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    """Return which indices are in bounds, their two entries, and their groups."""
    group = _expand_to_registers(start, DEPTH, LANES)
    in_bounds = group < broadcast_to_registers(line.line_length, DEPTH)
    x = tl.load(_expand_to_registers(line.x + start, DEPTH, LANES), in_bounds, float("-inf"))
    y = tl.load(_expand_to_registers(line.y + start, DEPTH, LANES), in_bounds, float("-inf"))
    if line.groups is not None:
        group = tl.load(_expand_to_registers(line.groups + start, DEPTH, LANES), in_bounds, 0)
    return in_bounds, x, y, group


@triton.jit
def _sort_by_value(
    line: Line,
    start: tensor,
    scratch: Scratch,
    runs: Runs | None,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> tensor:
    """Store the ranks, and return whether any slot differs from its index."""
    in_bounds, x, y, group = _load_line(line, start, DEPTH, LANES)
    e = apply_mask(x) - apply_mask(y)
    distance, mask_extrema = tl.abs(x - y), scratch.mask_extrema + tl.program_id(0) * 2
    tl.store(mask_extrema, tl.min(tl.where(tl.abs(e) == float("inf"), distance, float("inf"))))
    tl.store(mask_extrema + 1, tl.max(tl.where(tl.abs(e) < float("inf"), distance, 0)))
    needs_group_sort = tl.max(
        (in_bounds & ((e != e) | (group != _expand_to_registers(start, DEPTH, LANES)))).to(tl.int32)
    )

    # Keys are integers that ascend as E descends. -0.0 and 0.0 have the same.
    bits = e.to(tl.int32 if e.dtype == tl.float32 else tl.int64, bitcast=True)
    LAST: tl.constexpr = bits.dtype.get_int_max_value()
    keys = tl.where(e == e, tl.where(bits < 0, bits & LAST, -bits), LAST)
    keys, positions = sort_tile(keys, DEPTH, LANES)
    indices = positions + broadcast_to_registers(line.origin + (start & -LANES), DEPTH)
    store_tile(keys, indices, scratch.ranks, runs, DEPTH)
    return needs_group_sort


@triton.jit
def _sort_by_group(
    line: Line,
    start: tensor,
    scratch: Scratch,
    runs: Runs | None,
    PADDED_LENGTH: tl.constexpr,  # a power of two that holds a line
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Store the slot of each rank."""
    in_bounds, x, y, group = _load_line(line, start, DEPTH, LANES)
    e = apply_mask(x) - apply_mask(y)
    group = tl.where(e == e, group, PADDED_LENGTH).to(
        tl.int32 if PADDED_LENGTH <= MAX_INT32_LABEL_LENGTH else tl.int64
    )
    flat_index, origin = (
        _expand_to_registers(line.origin + start, DEPTH, LANES),
        broadcast_to_registers(line.origin, DEPTH),
    )
    rank = (
        tl.load(
            _expand_to_registers(scratch.ranks + line.origin + start, DEPTH, LANES),
            in_bounds,
            flat_index,
        )
        - origin
    )
    labels = group * PADDED_LENGTH + rank
    if 2 * PADDED_LENGTH * PADDED_LENGTH <= WORD_MASK:
        labels = sort_words(labels, DEPTH, LANES)
    else:
        labels, _ = sort_tile(labels, DEPTH, LANES)
    store_tile(
        labels, (labels & PADDED_LENGTH - 1).to(tl.int32) + origin, scratch.slots, runs, DEPTH
    )


@triton.jit
def _do_masked_keys_overlap(
    mask_extrema: tensor, tile_count: tensor, TILES: tl.constexpr
) -> tensor:
    mask_extrema += tl.minimum(tl.arange(0, TILES), tile_count - 1) * 2
    return tl.min(tl.load(mask_extrema)) <= tl.max(tl.load(mask_extrema + 1))


@triton.jit
def _count_by_comparison(line: Line, index: tensor, line_length: tensor) -> tensor:
    """Return the count delta of one index in each thread, from every other index of its line."""
    in_bounds = index < line.line_length
    x, y = tl.load(line.x + index, in_bounds, 0), tl.load(line.y + index, in_bounds, 0)
    as_later, as_earlier = apply_mask(x) - y, x - apply_mask(y)
    group = index if line.groups is None else tl.load(line.groups + index, in_bounds, 0)
    count_delta = tl.zeros_like(index)
    for other_index in range(line_length):
        x, y = tl.load(line.x + other_index), tl.load(line.y + other_index)
        other_group = other_index if line.groups is None else tl.load(line.groups + other_index)
        count_delta += (other_group < group) & (as_later > x - apply_mask(y))
        count_delta -= (other_group > group) & (apply_mask(x) - y > as_earlier)
    return count_delta


@triton.jit(
    do_not_specialize=["first_line", "line_count", "short_axis_size", "line_length", "group_stride"]
)
def _count_lines_kernel(
    log_cdf: tensor,
    groups: tensor | None,
    counts: tensor,
    scratch: Scratch,
    runs: Runs | None,
    first_line: tl.int64,
    line_count: tl.int64,
    short_axis_size: tl.int32,
    line_length: tl.int32,
    group_stride: tl.int64,
    LINES_ARE_ROWS: tl.constexpr,
    STEPS: tl.constexpr,  # All three if a line fits in a tile. Otherwise merges come between them.
    TILES: tl.constexpr,  # a power of two that holds a line's tiles
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = DEPTH * LANES
    tile_count = 1 if TILES == 1 else tl.cdiv(line_length, WIDTH)
    block, thread = tl.program_id(0) // tile_count, tl.arange(0, THREADS)
    line_index = block * (THREADS // LANES) + thread // LANES
    start = tl.program_id(0) % tile_count * WIDTH + thread % LANES

    is_active = first_line + line_index < line_count
    chain, l, k = unravel_chain_pair_index(
        tl.minimum(first_line + line_index, line_count - 1), short_axis_size
    )
    if groups is not None:
        groups += chain * group_stride
        if LINES_ARE_ROWS:
            is_active &= tl.load(groups + l) != tl.load(groups + k)
    l, k = (chain * short_axis_size + l) * line_length, (chain * short_axis_size + k) * line_length
    line_groups = None if LINES_ARE_ROWS else groups
    line = Line(
        log_cdf + l,
        log_cdf + k,
        line_groups,
        tl.where(is_active, line_length, 0),
        line_index * tile_count * WIDTH,
    )

    if BY_VALUE & STEPS:
        needs_group_sort = _sort_by_value(line, start, scratch, runs, DEPTH, LANES)
        if TILES > 1:
            tl.atomic_or(
                scratch.needs_group_sort + block,
                needs_group_sort,
                needs_group_sort != 0,
                sem="relaxed",
            )
        # This adds 0. Without it, the compiler holds every index and mask through the sort.
        start += needs_group_sort >> 1
    else:
        needs_group_sort = tl.load(scratch.needs_group_sort + block)

    if BY_GROUP & STEPS and needs_group_sort != 0:
        _sort_by_group(line, start, scratch, runs, WIDTH * TILES, DEPTH, LANES)

    if ADD & STEPS:
        if _do_masked_keys_overlap(
            scratch.mask_extrema + block * tile_count * 2, tile_count, TILES
        ):
            for offset in range(0, WIDTH, LANES):
                index = start + offset
                total = _count_by_comparison(line, index, line_length)
                add_counts(counts + l + index, total, index < line.line_length)
                add_counts(counts + k + index, -total, index < line.line_length)
        else:
            in_bounds = _expand_to_registers(start, DEPTH, LANES) < broadcast_to_registers(
                line.line_length, DEPTH
            )
            rank = tl.load(
                _expand_to_registers(scratch.ranks + line.origin + start, DEPTH, LANES),
                in_bounds,
                0,
            )
            slot = _expand_to_registers(line.origin + start, DEPTH, LANES)
            if needs_group_sort != 0:
                slot = tl.load(scratch.slots + rank, in_bounds, 0)
            add_counts(
                _expand_to_registers(counts + l + start, DEPTH, LANES), slot - rank, in_bounds
            )
            add_counts(
                _expand_to_registers(counts + k + start, DEPTH, LANES), rank - slot, in_bounds
            )
