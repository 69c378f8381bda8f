"""The roughness of logits and its gradient in one launch, where autograd takes about twenty."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.allocation import allocate_like
from cmtp2_ext.backends.interface import ROUGHNESS
from cmtp2_ext.backends.registry import register_kernel
from cmtp2_ext.backends.triton.launch import ceil_div, launch

THREAD_COUNT, BLOCK = 256, 1024
PROGRAM_SIZE = 16 * BLOCK  # in entries; more than one program takes a second launch for the sum


@register_kernel(ROUGHNESS, "triton", supports=lambda x: x.numel() > 0 and x.shape[-1] > 2)
def compute_roughness(logits: Tensor, compute_grad: bool = False) -> tuple[Tensor, Tensor]:
    entry_count, bin_count = logits.numel(), logits.shape[-1]
    program_count = ceil_div(entry_count, PROGRAM_SIZE)
    values = logits.new_empty((program_count,) if program_count > 1 else ())
    launch(
        _roughness_kernel,
        program_count,
        THREAD_COUNT,
        logits.contiguous(),
        values=values,
        grad=(grad := allocate_like(logits)),
        entry_count=entry_count,
        bin_count=bin_count,
        difference_count=entry_count // bin_count * (bin_count - 2),
        PROGRAM_SIZE=PROGRAM_SIZE,
        BLOCK=BLOCK,
    )
    return values.sum() if program_count > 1 else values, grad


@triton.jit
def _load_second_difference(center: tensor, k: tensor, bin_count: tensor, mask: tensor) -> tensor:
    """Return the second difference around bin ``k``, or 0 where that lacks a neighbour."""
    mask &= (k > 0) & (k < bin_count - 1)
    middle = tl.load(center, mask, 0)
    return (tl.load(center + 1, mask, 0) - middle) - (middle - tl.load(center - 1, mask, 0))


@triton.jit(do_not_specialize=["entry_count", "bin_count", "difference_count"])
def _roughness_kernel(
    logits: tensor,
    values: tensor,
    grad: tensor,
    entry_count: tl.int64,
    bin_count: tl.int32,
    difference_count: tl.int64,
    PROGRAM_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start = tl.program_id(0).to(tl.int64) * PROGRAM_SIZE
    size = tl.minimum(entry_count - start, PROGRAM_SIZE).to(tl.int32)
    first_bin = (start % bin_count).to(tl.int32)
    scale = (1 / difference_count.to(tl.float64)).to(logits.dtype.element_ty)
    squares = tl.zeros((BLOCK,), logits.dtype.element_ty)
    for offset in range(0, size, BLOCK):
        index = offset + tl.arange(0, BLOCK)
        center, k, mask = logits + start + index, (first_bin + index) % bin_count, index < size
        previous = _load_second_difference(center - 1, k - 1, bin_count, mask)
        current = _load_second_difference(center, k, bin_count, mask)
        following = _load_second_difference(center + 1, k + 1, bin_count, mask)
        squares += current * current
        tl.store(grad + start + index, (previous - 2 * current + following) * (2 * scale), mask)
    tl.store(values + tl.program_id(0), tl.sum(squares) * scale)
