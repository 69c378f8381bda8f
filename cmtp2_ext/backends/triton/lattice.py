"""The lattice penalty. Its backward is one launch."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import check_log_probabilities, check_pair_range
from cmtp2_ext.backends.allocation import allocate_lattice_result
from cmtp2_ext.backends.interface import (
    LATTICE,
    LATTICE_BACKWARD,
    LatticeResult,
    build_lattice_args,
)
from cmtp2_ext.backends.registry import register_kernel
from cmtp2_ext.backends.triton.launch import ceil_div, launch
from cmtp2_ext.backends.triton.pairwise import count_lattice
from cmtp2_ext.backends.triton.reduction import allocate_zero_counts, reduce_counts

BLOCK = tl.constexpr(1024)


@register_kernel(LATTICE, "triton")
def compute_lattice(
    log_cdf: Tensor,
    meet: Tensor,
    join: Tensor,
    pairs: Tensor | None,
    reduction: str,
    compute_grad: bool = False,
) -> LatticeResult:
    log_cdf, meet, join = (
        to_compute_dtype("log_cdf", x.detach()).contiguous() for x in (log_cdf, meet, join)
    )
    pairs = None if pairs is None else pairs.contiguous()
    if log_cdf.is_cpu:  # In the interpreter, reading the data costs no synchronization.
        check_pair_range(pairs, len(log_cdf))
        check_log_probabilities(log_cdf, meet, join)
    args = build_lattice_args(log_cdf, meet, join, pairs, reduction)
    result = allocate_lattice_result(log_cdf, meet)
    # Given pairs can all name one row, whose counts then exceed 32 bits.
    needs_int64 = pairs is not None and 2 * meet.numel() >= 2**31
    counts = allocate_zero_counts(log_cdf, 1, torch.int64 if needs_int64 else torch.int32)
    partial_sums = count_lattice(args, counts, result)
    reduce_counts(log_cdf.flatten(1)[None], counts, result, args.scale, partial_sums=partial_sums)
    return result


@register_kernel(LATTICE_BACKWARD, "triton")
def compute_lattice_backward(
    grad_output: Tensor,
    grad: Tensor,
    count_scale: Tensor,
    meet_counts: Tensor,
    join_counts: Tensor,
    dtype: torch.dtype,
) -> Sequence[Tensor]:
    grad, meet_counts, join_counts = (x.contiguous() for x in (grad, meet_counts, join_counts))
    rows, meet, join = (torch.empty_like(x, dtype=dtype) for x in (grad, meet_counts, join_counts))
    launch(
        _scale_counts_kernel,
        ceil_div(max(grad.numel(), meet_counts.numel()), BLOCK.value),
        BLOCK.value // 4,
        grad_output,
        count_scale=count_scale,
        sources=(grad, meet_counts, join_counts),
        gradients=(rows, meet, join),
        row_entry_count=grad.numel(),
        pair_entry_count=meet_counts.numel(),
    )
    return rows, meet, join


@triton.jit
def _scale_block(source: tensor, target: tensor, entry_count: tensor, factor: tensor) -> None:
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    if start + BLOCK <= entry_count:  # Without a mask, a thread's entries move as one vector.
        tl.store(target + index, tl.load(source + index).to(factor.dtype) * factor)
    elif start < entry_count:
        scaled = tl.load(source + index, index < entry_count).to(factor.dtype) * factor
        tl.store(target + index, scaled, index < entry_count)


@triton.jit(do_not_specialize=["row_entry_count", "pair_entry_count"])
def _scale_counts_kernel(
    grad_output: tensor,
    count_scale: tensor,
    sources: tl.tuple,  # for the rows, the meets and the joins
    gradients: tl.tuple,
    row_entry_count: tl.int64,
    pair_entry_count: tl.int64,
) -> None:
    factor = tl.load(grad_output)
    count_grad = tl.load(count_scale) * factor
    _scale_block(sources[0], gradients[0], row_entry_count, factor)
    _scale_block(sources[1], gradients[1], pair_entry_count, count_grad)
    _scale_block(sources[2], gradients[2], pair_entry_count, count_grad)
