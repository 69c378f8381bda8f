"""``log_cumulative_softmax`` and its gradient, in one launch each. A program holds whole rows.

With p = softmax(logits), H is the sum of p up to a bin, and the tail T is the sum after it. A tile
in which some H is below ``MIN_PREFIX_SUM`` is scanned again in a scaled form: each running sum is a
pair (peak, sum) that represents exp(peak) * sum, so it cannot underflow.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.interface import LOG_CDF, LOG_CDF_BACKWARD
from cmtp2_ext.backends.registry import register_kernel
from cmtp2_ext.backends.triton.launch import ceil_div, launch, next_power_of_2

MAX_BINS = 1024  # A wider row would leave no registers for a second program.
TILE = 256  # entries in one program, unless one row has more
ENTRIES_PER_THREAD = 8
MIN_PREFIX_SUM = tl.constexpr(1e-20)  # grad_output over this must stay finite in float32


@register_kernel(LOG_CDF, "triton", supports=lambda logits: logits.shape[-1] <= MAX_BINS)
def compute_log_cdf(logits: Tensor, compute_grad: bool = False) -> tuple[Tensor, None]:
    """Return the log-CDF. Nothing is saved: memory traffic costs more than exponentials do."""
    return _launch_by_rows(_log_cdf_kernel, logits), None


@register_kernel(LOG_CDF_BACKWARD, "triton")
def compute_log_cdf_backward(
    logits: Tensor, saved_softmax: Tensor | None, grad_output: Tensor
) -> Tensor:
    return _launch_by_rows(_log_cdf_backward_kernel, logits, grad_output=grad_output.contiguous())


def _launch_by_rows(kernel: triton.JITFunction, logits: Tensor, **inputs: Any) -> Tensor:
    """Run a kernel on tiles of rows. The kernels widen half precision as they read it."""
    # With strides of their own, Triton 3.6 picks a layout in which its scans go wrong.
    logits = logits.contiguous()
    output = torch.empty_like(logits, dtype=torch.promote_types(logits.dtype, torch.float32))
    bin_count = logits.shape[-1]
    row_count, width = logits.numel() // bin_count, max(next_power_of_2(bin_count), 4)
    height, vector_size = max(TILE // width, 1), math.gcd(bin_count, 4)
    launch(
        kernel,
        ceil_div(row_count, height),
        height * width // ENTRIES_PER_THREAD,
        output,
        logits=logits,
        **inputs,
        row_count=row_count,
        vector_count=bin_count // vector_size,
        VECTOR_SIZE=vector_size,
        SHAPE=(height, width),
    )
    return output


@triton.jit
def _locate_tile(
    row_count: tensor, bin_count: tensor, SHAPE: tl.constexpr
) -> tuple[tensor, tensor]:
    """Return each entry's offset, and whether it is in bounds."""
    first_row = tl.program_id(0).to(tl.int64) * SHAPE[0]
    row, bin = tl.arange(0, SHAPE[0])[:, None], tl.arange(0, SHAPE[1])[None, :]
    mask = (row < tl.minimum(row_count - first_row, SHAPE[0]).to(tl.int32)) & (bin < bin_count)
    return first_row * bin_count + (row * bin_count + bin), mask


@triton.jit
def _load_partner(x: tensor, GAP: tl.constexpr) -> tuple[tensor, tensor]:
    """Return each entry's partner, at its index ^ GAP, and whether the partner is before it."""
    bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int64, bitcast=True)
    bits = tl.reshape(bits, (x.shape[0], x.shape[1] // (2 * GAP), 2, GAP))
    partner = tl.reshape(tl.sum(bits, 2, keep_dims=True) - bits, x.shape)
    return partner.to(x.dtype, bitcast=True), tl.arange(0, x.shape[1])[None, :] & GAP != 0


@triton.jit
def _interleave_entries(x0: tensor, x1: tensor, x2: tensor, x3: tensor) -> tensor:
    return tl.reshape(tl.join(tl.join(x0, x2), tl.join(x1, x3)), (x0.shape[0], 4 * x0.shape[1]))


@triton.jit
def _scan_both_ways(x: tensor) -> tuple[tensor, tensor, tensor]:
    """Return the sums before and after each entry of a row, and the row's total.

    A thread adds four neighbouring entries, and one butterfly over those sums gives all three
    results. ``tl.cumsum(reverse=True)`` would take ten more shuffles for each entry.
    """
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 4, 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    total = (x0 + x1) + (x2 + x3)
    before, after = tl.zeros_like(total), tl.zeros_like(total)
    for level in tl.static_range(int(total.shape[1]).bit_length() - 1):
        partner, is_before = _load_partner(total, 1 << level)
        before = tl.where(is_before, before + partner, before)
        after = tl.where(is_before, after, after + partner)
        total += partner
    return (
        _interleave_entries(before, before + x0, before + (x0 + x1), before + (x0 + x1) + x2),
        _interleave_entries(after + (x2 + x3) + x1, after + (x2 + x3), after + x3, after),
        _interleave_entries(total, total, total, total),
    )


@triton.jit
def _add_scaled(
    peak: tensor, sum: tensor, other_peak: tensor, other_sum: tensor
) -> tuple[tensor, tensor]:
    # Two peaks of -inf are equal, though their difference is NaN.
    decay = tl.exp(tl.where(peak == other_peak, 0, -tl.abs(peak - other_peak)))
    is_higher = peak > other_peak
    total = tl.where(is_higher, sum + other_sum * decay, other_sum + sum * decay)
    return tl.where(is_higher, peak, other_peak), total


@triton.jit
def _scan_scaled(x: tensor) -> tuple[tensor, tensor]:
    """Return the running (peak, sum) of exp(x)."""
    return tl.associative_scan((x, tl.full(x.shape, 1, x.dtype)), 1, _add_scaled)


@triton.jit
def _compute_masses(x: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Return p, H, T, and the row's maximum and the reciprocal of its sum of exp(x - maximum).

    A row that has no softmax gets NaN.
    """
    row_max = tl.max(x, 1, keep_dims=True)
    mass = tl.exp(x - row_max)
    before, after, total = _scan_both_ways(mass)
    scale = 1 / total
    return mass * scale, (before + mass) * scale, after * scale, row_max, scale


@triton.jit
def _needs_scaled_scan(cdf: tensor) -> tensor:
    return tl.max((cdf < MIN_PREFIX_SUM).to(tl.int32)) != 0


@triton.jit(do_not_specialize=["row_count", "vector_count"])
def _log_cdf_kernel(
    output: tensor,
    logits: tensor,
    row_count: tl.int64,
    vector_count: tl.int32,  # in a row. The product shows the compiler how rows are aligned.
    VECTOR_SIZE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    offset, mask = _locate_tile(row_count, vector_count * VECTOR_SIZE, SHAPE)
    x = tl.load(logits + offset, mask, float("-inf")).to(output.dtype.element_ty)
    _, cdf, tail, row_max, scale = _compute_masses(x)
    # Near the top, log H is log1p(-T). The second term restores what 1 - T rounded off.
    is_near_top, rounded = tail < 0.25, 1 - tail
    correction = (1 - rounded) - tail
    if _needs_scaled_scan(cdf):
        peak, sum = _scan_scaled(x)
        cdf, shift = sum * scale, peak - row_max
    else:
        shift = tl.zeros_like(x)
    result = tl.log(tl.where(is_near_top, rounded, cdf)) + tl.where(is_near_top, correction, shift)
    tl.store(output + offset, result, mask)


@triton.jit(do_not_specialize=["row_count", "vector_count"])
def _log_cdf_backward_kernel(
    output: tensor,
    logits: tensor,
    grad_output: tensor,
    row_count: tl.int64,
    vector_count: tl.int32,
    VECTOR_SIZE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """For grad_output g, bin j gets Σ_{k≥j} g_k T_k p_j / H_k - p_j Σ_{k<j} g_k.

    In this form nothing cancels where T is tiny.
    """
    dtype = output.dtype.element_ty
    offset, mask = _locate_tile(row_count, vector_count * VECTOR_SIZE, SHAPE)
    x = tl.load(logits + offset, mask, float("-inf")).to(dtype)
    g = tl.load(grad_output + offset, mask, 0).to(dtype)
    p, cdf, tail, _, _ = _compute_masses(x)
    if _needs_scaled_scan(cdf):
        peak, sum = _scan_scaled(x)
        # From the right, the running peak of -peak is this bin's own.
        suffix = tl.associative_scan((-peak, g * tail / sum), 1, _add_scaled, reverse=True)[1]
        first_term = tl.where(x == float("-inf"), 0, tl.exp(x - peak) * suffix)
    else:
        ratio = g * tail / cdf
        first_term = p * (ratio + _scan_both_ways(ratio)[1])
    tl.store(output + offset, first_term - p * _scan_both_ways(g)[0], mask)
