"""Counts violations by comparing every quadruple: lattices, medium chains and multi-axis grids.

A few neighbouring lanes of a warp share one pair of rows, and hold its columns in registers. With
3 lanes and a depth of 2:

                 lane 0   lane 1   lane 2
    register 0   col 0    col 1    col 2
    register 1   col 3    col 4    col 5
                   ^--------^--------^----- each turn, the l side moves one lane to the left

In a turn, each lane compares its own columns k with the visiting columns l. The l side's counts
rotate with it, so one comparison serves both ends, and all are back in their lane at the end.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.interface import ChainArgs, LatticeArgs, LatticeResult
from cmtp2_ext.backends.triton.launch import MAX_PROGRAMS, ceil_div, get_a_stride, launch
from cmtp2_ext.backends.triton.primitives import (
    add_counts,
    apply_mask,
    broadcast_to_registers,
    compute_violation_terms,
    unravel_chain_pair_index,
    unravel_pair_index,
)

WARPS = tl.constexpr(4)  # in one program
LANES = tl.constexpr(32)  # in one warp
MAX_BYTES_PER_LANE = 32  # of one row in one lane; more would spill


class Tiling(NamedTuple):
    """The distribution of the last axis over lanes. A strip is the part that one warp holds."""

    depth: int  # columns in one lane
    lane_count: int  # for one pair of rows
    strip_count: int
    program_count: int

    @classmethod
    def from_shape(cls, log_cdf: Tensor, pair_count: int, grid_shape: tuple[int, ...]) -> "Tiling":
        # On an H100 a depth of 4 is faster than 8, but a warp then holds only 128 columns.
        depth = 2 if grid_shape[-1] <= 4 else 4 if grid_shape[-1] <= 4 * LANES.value else 8
        depth = min(depth, MAX_BYTES_PER_LANE // log_cdf.itemsize)
        strip_count = max(ceil_div(grid_shape[-1], depth * LANES.value), 1)
        lane_count = max(ceil_div(grid_shape[-1], depth * strip_count), 1)
        tile_count = ceil_div(pair_count, WARPS.value * (LANES.value // lane_count))
        return cls(
            depth, lane_count, strip_count, tile_count * math.prod(grid_shape[:-1]) * strip_count
        )


class LatticeTensors(NamedTuple):
    """The tensors that a lattice has in addition to its rows."""

    meet: tensor
    join: tensor
    meet_counts: tensor
    join_counts: tensor
    partial_sums: tensor  # each program's sum of the violations at the meets and joins


def count_chains(args: ChainArgs, counts: Tensor) -> None:
    pair_count = args.chain_count * math.comb(args.row_count, 2)
    _launch_pairs(args.log_cdf, counts, args.row_count, pair_count, args.grid_shape, a=args.a)


def count_lattice(args: LatticeArgs, counts: Tensor, result: LatticeResult) -> Tensor:
    """Fill ``counts`` and the result's counts, and return the meets' and joins' partial sums."""
    log_cdf, pair_count, grid_shape = args.log_cdf, len(args.meet), tuple(args.meet.shape[1:])
    tiling = Tiling.from_shape(log_cdf, pair_count, grid_shape)
    partial_sums = counts.new_empty(tiling.program_count, dtype=torch.float64)
    result_counts = targets = [result.meet_counts, result.join_counts]
    if len(grid_shape) > 1 or tiling.strip_count > 1:  # Several programs add to one count.
        targets = [_allocate_int32_zeros(x) for x in result_counts]
    lattice = LatticeTensors(args.meet, args.join, targets[0], targets[1], partial_sums)
    _launch_pairs(
        log_cdf, counts, len(log_cdf), pair_count, grid_shape, lattice=lattice, pairs=args.pairs
    )
    for result_count, target in zip(result_counts, targets, strict=True):
        if result_count is not target:
            result_count.copy_(target)
    return partial_sums


def _allocate_int32_zeros(counts: Tensor) -> Tensor:
    """Return zeros shaped as ``counts``, in the narrowest dtype that atomics support."""
    if counts.dtype == torch.int32:
        return counts.zero_()
    return torch.zeros_like(counts, dtype=torch.int32)


def _launch_pairs(
    log_cdf: Tensor,
    counts: Tensor,
    row_count: int,
    pair_count: int,
    grid_shape: tuple[int, ...],
    *,
    a: Tensor | None = None,
    lattice: LatticeTensors | None = None,
    pairs: Tensor | None = None,
) -> None:
    tiling = Tiling.from_shape(log_cdf, pair_count, grid_shape)
    for first_program in range(0, tiling.program_count, MAX_PROGRAMS):
        launch(
            _count_pairs_kernel,
            min(tiling.program_count - first_program, MAX_PROGRAMS),
            WARPS.value * LANES.value,
            log_cdf,
            counts=counts,
            a=a,
            lattice=lattice,
            pairs=pairs,
            first_program=first_program,
            row_count=row_count,
            pair_count=pair_count,
            leading_shape=tuple(
                map(float, grid_shape[:-1])
            ),  # Triton specialises on each integer in a tuple.
            column_count=grid_shape[-1],
            lane_count=tiling.lane_count,
            a_stride=get_a_stride(a),
            DEPTH=tiling.depth,
            IN_STRIPS=tiling.strip_count > 1,
        )


@triton.jit
def _count_triangle(
    u: tensor, w: tensor, lane_count: tensor, is_later_strip: tensor, GAP: tl.constexpr
) -> tuple[tensor, tensor]:
    """Count the columns k + GAP <= l with u[k] > w[l], for each k and for each l."""
    SHAPE: tl.constexpr = (u.shape[0] // (WARPS * LANES), WARPS, LANES)
    u, w = tl.reshape(u, SHAPE), tl.reshape(w, SHAPE)
    lane = tl.arange(0, LANES)[None, None, :]
    own_lane = lane % lane_count
    neighbour = tl.broadcast_to(
        tl.where(own_lane + 1 < lane_count, lane + 1, lane - own_lane) % LANES, SHAPE
    )
    # The compiler knows these, and drops the comparisons that they rule out.
    register = tl.arange(0, SHAPE[0])[:, None, None]
    is_lower_register = (register[:, None] < register[None, :]) | is_later_strip
    is_same_register = register[:, None] == register[None, :]

    # Floats count exactly this far, in fewer instructions than integers.
    k_counts, l_counts = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    source_lane = own_lane
    for _ in range(lane_count):
        in_order = is_lower_register | (is_same_register & (own_lane + GAP <= source_lane)[None, :])
        violated = tl.where((u[:, None] > w[None, :]) & in_order, 1.0, 0.0)
        k_counts += tl.sum(violated, 1)
        l_counts = tl.gather(l_counts + tl.sum(violated, 0), neighbour, 2)
        w = tl.gather(w, neighbour, 2)
        source_lane = tl.where(source_lane + 1 < lane_count, source_lane + 1, 0)
    return tl.ravel(k_counts).to(tl.int32), tl.ravel(l_counts).to(tl.int32)


@triton.jit
def _locate_chain_rows(
    pair: tensor, row_count: tensor, a: tensor | None, a_stride: tensor
) -> tuple[tensor, tensor, tensor]:
    """Return a pair's rows, the one with the lesser ``a`` first, and whether ``a`` differs."""
    chain, i, j = unravel_chain_pair_index(pair, row_count)
    is_distinct = i != j
    if a is not None:
        a_i, a_j = tl.load(a + chain * a_stride + i), tl.load(a + chain * a_stride + j)
        i, j, is_distinct = tl.where(a_i < a_j, i, j), tl.where(a_i < a_j, j, i), a_i != a_j
    return chain * row_count + i, chain * row_count + j, is_distinct


@triton.jit
def _locate_lattice_rows(
    pair: tensor, row_count: tensor, pairs: tensor | None, pair_count: tensor
) -> tuple[tensor, tensor, tensor]:
    """Return a pair's rows, and whether both are in range."""
    if pairs is None:
        i, j = unravel_pair_index(pair, row_count)
    else:
        i, j = tl.load(pairs + pair), tl.load(pairs + pair_count + pair)
    return i, j, (i >= 0) & (i < row_count) & (j >= 0) & (j < row_count)


@triton.jit
def _compute_meet_position(p: tensor, q: tensor, leading_shape: tl.tuple) -> tensor:
    """Return the meet of two flat positions on the leading axes. Their join is p + q minus it."""
    meet_position = 0
    stride = 1
    for axis in tl.static_range(len(leading_shape) - 1, -1, -1):
        size = tl.cast(leading_shape[axis], tl.int32)
        meet_position += tl.minimum(p // stride % size, q // stride % size) * stride
        stride *= size
    return meet_position


@triton.jit
def _load_left(entries: tensor, mask: tensor) -> tensor:
    return apply_mask(tl.load(entries, mask, float("-inf")))


@triton.jit(
    do_not_specialize=[
        "first_program",
        "row_count",
        "pair_count",
        "column_count",
        "lane_count",
        "a_stride",
    ]
)
def _count_pairs_kernel(
    log_cdf: tensor,
    counts: tensor,
    a: tensor | None,  # chains only
    lattice: LatticeTensors | None,
    pairs: tensor | None,  # a lattice's pairs, unless it takes all
    first_program: tl.int64,
    row_count: tl.int64,
    pair_count: tl.int64,  # in all chains
    leading_shape: tl.tuple,  # the grid's axes but the last
    column_count: tl.int32,
    lane_count: tl.int32,
    a_stride: tl.int64,
    DEPTH: tl.constexpr,
    IN_STRIPS: tl.constexpr,
) -> None:
    """A program takes some pairs, the first row's position p on the leading axes, and a strip of
    columns k. It loops over the second row's position q, and over the strips of columns l."""
    position_count = 1
    for axis in tl.static_range(len(leading_shape)):
        position_count *= tl.cast(leading_shape[axis], tl.int32)
    strip_count = tl.cdiv(column_count, lane_count * DEPTH) if IN_STRIPS else 1
    program = first_program + tl.program_id(0).to(tl.int64)
    strip, p = (
        (program % strip_count).to(tl.int32),
        (program // strip_count % position_count).to(tl.int32),
    )

    thread = tl.arange(0, WARPS * LANES)
    warp = program // (strip_count * position_count) * WARPS + thread // LANES
    # Before Triton 3.9, the interpreter takes a constant divided by a tensor for a constant.
    per_warp, in_warp = tl.full((), LANES, tl.int32) // lane_count, thread % LANES // lane_count
    pair = warp * per_warp + in_warp
    has_pair = (pair < pair_count) & (in_warp < per_warp)
    pair = tl.minimum(pair, pair_count - 1)
    if lattice is None:
        i, j, is_valid = _locate_chain_rows(pair, row_count.to(tl.int64), a, a_stride)
    else:
        i, j, is_valid = _locate_lattice_rows(pair, row_count.to(tl.int64), pairs, pair_count)
    total = tl.where(is_valid, 0, float("nan")).to(tl.float64)

    i, j = broadcast_to_registers(i, DEPTH), broadcast_to_registers(j, DEPTH)
    is_active = broadcast_to_registers(has_pair & is_valid, DEPTH)
    column = tl.ravel(
        tl.arange(0, DEPTH)[:, None] * lane_count + (thread % LANES % lane_count)[None, :]
    )
    if lattice is None:
        meet_row, meets, meet_counts = i, log_cdf, counts
        join_row, joins, join_counts = j, log_cdf, counts
    else:
        meet_row, meets, meet_counts = (
            broadcast_to_registers(pair, DEPTH),
            lattice.meet,
            lattice.meet_counts,
        )
        join_row, joins, join_counts = meet_row, lattice.join, lattice.join_counts

    k = strip * DEPTH * lane_count + column
    has_k = is_active & (k < column_count)
    for step in range(position_count * (strip_count - strip)):
        q, l_strip = step % position_count, strip + step // position_count
        l = l_strip * DEPTH * lane_count + column
        has_l = is_active & (l < column_count)
        meet_position = _compute_meet_position(p, q, leading_shape)
        first, second = (
            (i * position_count + p) * column_count,
            (j * position_count + q) * column_count,
        )
        meet = (meet_row * position_count + meet_position) * column_count
        join = (join_row * position_count + p + q - meet_position) * column_count
        at_meet, at_join = tl.load(meets + meet + k, has_k, 0), tl.load(joins + join + l, has_l, 0)

        u = _load_left(log_cdf + second + k, has_k) - at_meet
        w = at_join - _load_left(log_cdf + first + l, has_l)
        second_k, first_l = _count_triangle(u, w, lane_count, l_strip > strip, 1)
        if lattice is None and len(leading_shape) == 0:
            # Two rows of a chain are their own meet and join, so the other triangle is 0 > 0.
            first_k, second_l = -second_k, -first_l
        else:
            u = _load_left(log_cdf + first + k, has_k) - at_meet
            w = at_join - _load_left(log_cdf + second + l, has_l)
            first_k, second_l = _count_triangle(u, w, lane_count, l_strip > strip, 0)
            meet_count, join_count = -(first_k + second_k), -(first_l + second_l)
            if IN_STRIPS or len(leading_shape) > 0:
                add_counts(meet_counts + meet + k, meet_count, has_k)
                add_counts(join_counts + join + l, join_count, has_l)
            else:
                tl.store(meet_counts + meet + k, meet_count, has_k)
                tl.store(join_counts + join + l, join_count, has_l)
            if lattice is not None:
                terms = compute_violation_terms(meet_count, at_meet) + compute_violation_terms(
                    join_count, at_join
                )
                total += tl.sum(tl.reshape(terms, (DEPTH, WARPS * LANES)), 0)

        if IN_STRIPS:
            add_counts(counts + first + k, first_k, has_k)
            add_counts(counts + first + l, first_l, has_l)
            add_counts(counts + second + k, second_k, has_k)
            add_counts(counts + second + l, second_l, has_l)
        else:
            add_counts(counts + first + k, first_k + first_l, has_k)
            add_counts(counts + second + k, second_k + second_l, has_k)

    if lattice is not None:
        tl.store(lattice.partial_sums + program, tl.sum(total))
