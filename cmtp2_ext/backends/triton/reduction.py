"""The last kernel of both penalties: from counts to values and gradients.

Each program sums a tile of the log-CDF. The last one to finish in a chain adds up its tiles, and
the last of all adds up the chains. That saves two launches. Floats are added in a fixed order, so
the result is deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.interface import ChainResult, LatticeResult
from cmtp2_ext.backends.triton.launch import ceil_div, get_a_stride, launch, next_power_of_2
from cmtp2_ext.backends.triton.primitives import compute_penalty, compute_violation_terms

TILE = 1024  # entries in one program, which are a part of one chain or several whole ones
THREAD_COUNT = 64
MIN_WIDTH = 16


def allocate_zero_counts(log_cdf: Tensor, chain_count: int, dtype: torch.dtype) -> Tensor:
    """Return a count for each entry, followed by the counters of programs that have finished."""
    return log_cdf.new_zeros(log_cdf.numel() + 1 + chain_count, dtype=dtype)


def reduce_counts(
    log_cdf: Tensor,
    counts: Tensor,
    result: ChainResult | LatticeResult,
    scale: float,
    *,
    a: Tensor | None = None,
    partial_sums: Tensor | None = None,
    row_order: Tensor | None = None,
    is_transposed: bool = False,
) -> None:
    """Fill ``result``, for a log-CDF of ``[chain_count, row_count, point_count]``.

    A lattice's rows are one chain, and ``partial_sums`` are the violations at its meets and joins.
    A chain's counts may have its rows in ``row_order``, shaped as ``a``, and may be transposed.
    """
    chain_count, row_count, point_count = log_cdf.shape
    chain_size, partial_count = (
        row_count * point_count,
        0 if partial_sums is None else len(partial_sums),
    )
    width = (
        next_power_of_2(row_count) * next_power_of_2(point_count) if partial_sums is None else TILE
    )
    width = min(max(width, MIN_WIDTH), TILE)
    tile_count = ceil_div(max(chain_size, row_count, partial_count, 1), width)
    block_count = ceil_div(chain_count, TILE // width)
    launch(
        _reduce_counts_kernel,
        block_count * tile_count,
        THREAD_COUNT,
        log_cdf,
        counts=counts,
        a=a if a is not None and a.is_floating_point() else None,
        partial_sums=partial_sums,
        row_order=row_order,
        result=result,
        scratch=log_cdf.new_empty(chain_count * tile_count + block_count, dtype=torch.float64),
        chain_count=chain_count,
        row_count=row_count,
        point_count=point_count,
        tile_count=tile_count,
        partial_count=partial_count,
        a_stride=get_a_stride(a),
        scale=scale,
        IS_TRANSPOSED=is_transposed,
        IS_SUMMED=result.value.dim() == 0,
        SHAPE=(TILE // width, width),
    )


@triton.jit
def _is_last_to_arrive(counter: tensor, program_count: tensor) -> tensor:
    """Return whether all other programs have arrived, whose earlier stores are then visible."""
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel") == program_count - 1


@triton.jit
def _sum_in_order(terms: tensor, term_count: tensor, SHAPE: tl.constexpr) -> tensor:
    """Return, for each of a column of pointers, the sum of ``term_count`` terms from there on."""
    total = tl.zeros(SHAPE, tl.float64)
    for start in range(0, tl.max(term_count), SHAPE[1]):
        index = start + tl.arange(0, SHAPE[1])[None, :]
        total += tl.load(terms + index, index < term_count, 0, volatile=True)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit(
    do_not_specialize=[
        "chain_count",
        "row_count",
        "point_count",
        "tile_count",
        "partial_count",
        "a_stride",
    ]
)
def _reduce_counts_kernel(
    log_cdf: tensor,
    counts: tensor,  # from allocate_zero_counts
    a: tensor | None,  # None unless it can hold a NaN
    partial_sums: tensor | None,
    row_order: tensor | None,
    result: tl.tuple,  # a ChainResult or a LatticeResult
    scratch: tensor,  # a sum for each tile of each chain, and then for each block
    chain_count: tl.int64,
    row_count: tl.int64,
    point_count: tl.int64,
    tile_count: tl.int32,  # in one chain
    partial_count: tl.int64,
    a_stride: tl.int64,
    scale: tl.float64,
    IS_TRANSPOSED: tl.constexpr,
    IS_SUMMED: tl.constexpr,
    SHAPE: tl.constexpr,  # the chains in a block, and the entries in a tile of each
) -> None:
    dtype = log_cdf.dtype.element_ty
    scale = tl.full((), scale, tl.float64)
    chain_count, chain_size = chain_count.to(tl.int64), row_count.to(tl.int64) * point_count
    block, tile = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    chain = block.to(tl.int64) * SHAPE[0] + tl.arange(0, SHAPE[0])[:, None]
    is_chain = chain < chain_count
    column = tl.arange(0, SHAPE[1])[None, :]
    index = tile.to(tl.int64) * SHAPE[1] + column

    entry, in_bounds = chain * chain_size + index, is_chain & (index < chain_size)
    count = tl.load(counts + entry, in_bounds, 0)
    if IS_TRANSPOSED or row_order is not None:
        if IS_TRANSPOSED:
            row, point = index % row_count, index // row_count
        else:
            row, point = index // point_count, index % point_count
        if row_order is not None:
            row = tl.load(row_order + chain * a_stride + row, in_bounds, 0)
        entry = chain * chain_size + row * point_count + point
    tl.store(result.grad + entry, count.to(dtype) * scale.to(dtype), in_bounds)
    terms = compute_violation_terms(count, tl.load(log_cdf + entry, in_bounds, 0))
    if a is not None:
        feature = tl.load(a + chain * a_stride + index, is_chain & (index < row_count), 0)
        terms = tl.where(feature == feature, terms, float("nan"))
    if partial_sums is not None:
        terms += tl.load(partial_sums + index, index < partial_count, 0)
    tl.store(scratch + chain * tile_count + tile, tl.sum(terms, 1, keep_dims=True), is_chain)

    arrival_counts = counts + chain_count * chain_size
    if _is_last_to_arrive(arrival_counts + 1 + block, tile_count):
        total = _sum_in_order(
            scratch + chain * tile_count, tl.where(is_chain, tile_count, 0), SHAPE
        )
        penalty, is_invalid = compute_penalty(total, scale, dtype)
        if tl.max(is_invalid) != 0:
            for start in range(0, chain_size, SHAPE[1]):
                offset = start + column
                tl.store(
                    result.grad + chain * chain_size + offset,
                    float("nan"),
                    is_invalid & (offset < chain_size),
                )
        if partial_sums is not None:
            tl.store(result.count_scale + chain, tl.where(is_invalid, float("nan"), scale))

        if IS_SUMMED:
            block_count, block_sums = (
                tl.num_programs(0) // tile_count,
                scratch + chain_count * tile_count,
            )
            tl.store(block_sums + block, tl.sum(penalty))
            if _is_last_to_arrive(arrival_counts, block_count):
                FLAT_SHAPE: tl.constexpr = (1, SHAPE[0] * SHAPE[1])
                value = _sum_in_order(
                    block_sums, tl.full((1, 1), block_count, tl.int32), FLAT_SHAPE
                )
                tl.store(result.value, tl.sum(value))
        else:
            tl.store(result.value + chain, penalty, is_chain)
