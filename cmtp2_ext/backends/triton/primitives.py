"""What the counting kernels must agree on: the order of pairs, and what an entry means."""

import triton
import triton.language as tl
from triton.language import tensor

from cmtp2_ext._validation import MASK_THRESHOLD, MAX_LOG_PROB

MAX_LOG_PROB = tl.constexpr(MAX_LOG_PROB)
MASK_THRESHOLD = tl.constexpr(MASK_THRESHOLD)


@triton.jit
def unravel_pair_index(index: tensor, n: tensor) -> tuple[tensor, tensor]:
    """Return entry ``index`` of ``triu_indices(n, n, 1)``, whose last rows have 1, 2, 3 entries."""
    from_end = n * (n - 1) // 2 - 1 - index
    length = ((1 + tl.sqrt((8 * from_end + 1).to(tl.float64))) / 2).to(tl.int64)
    return n - 1 - length, n - 1 - (from_end - length * (length - 1) // 2)


@triton.jit
def unravel_chain_pair_index(index: tensor, n: tensor) -> tuple[tensor, tensor, tensor]:
    """Return the chain and the pair, where the pairs of consecutive chains are concatenated."""
    pair_count = n * (n - 1) // 2
    chain = index // pair_count
    i, j = unravel_pair_index(index - chain * pair_count, n)
    return chain, i, j


@triton.jit
def broadcast_to_registers(per_thread: tensor, DEPTH: tl.constexpr) -> tensor:
    """Repeat each thread's value in its ``DEPTH`` registers.

    Tiles are flat, since on several axes Triton 3.6 spreads a thread's entries over other threads.
    """
    return tl.ravel(tl.broadcast_to(per_thread[None, :], (DEPTH, per_thread.shape[0])))


@triton.jit
def get_register_index(DEPTH: tl.constexpr, THREADS: tl.constexpr) -> tensor:
    """Return each entry's index among its thread's entries, which the compiler knows."""
    return tl.ravel(tl.broadcast_to(tl.arange(0, DEPTH)[:, None], (DEPTH, THREADS)))


@triton.jit
def apply_mask(entries: tensor) -> tensor:
    """Replace each mask by -inf, for the left of the inequality, so that its quadruples hold."""
    return tl.where(entries <= MASK_THRESHOLD, float("-inf"), entries)


@triton.jit
def compute_violation_terms(counts: tensor, entries: tensor) -> tensor:
    """Return each entry times its count, or NaN if it is no log-probability.

    An entry that is never counted may be -inf.
    """
    term = counts.to(tl.float64) * tl.where(counts != 0, entries, 0).to(tl.float64)
    return tl.where(entries <= tl.full((), MAX_LOG_PROB, entries.dtype), term, float("nan"))


@triton.jit
def compute_penalty(total: tensor, scale: tensor, dtype: tl.constexpr) -> tuple[tensor, tensor]:
    """Return the penalty for a sum of violation terms, and whether its gradient is NaN."""
    # Rounding may leave a sum of positive terms just below zero.
    penalty = tl.where(total < 0, 0, total) * scale
    return penalty, ~(penalty.to(dtype) < float("inf"))


@triton.jit
def add_counts(counts: tensor, delta: tensor, mask: tensor) -> None:
    """Add atomically. Integer sums do not depend on the order, so the result is deterministic."""
    tl.atomic_add(counts, delta, mask & (delta != 0), sem="relaxed")
