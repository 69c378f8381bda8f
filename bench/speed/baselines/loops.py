"""Peers in Numba: loops over every quadruple, with an inner loop that LLVM vectorises."""

import functools
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from cmtp2_ext.diagnostics.quadruples import compute_grid_meet_and_join

Array = np.ndarray
_NO_A, _NO_PAIRS = np.empty((0, 0), np.float32), np.empty((2, 0), np.int64)


@numba.njit(fastmath=True, inline="always")
def _count_triangle(
    u: Array, w: Array, start: Array, counts_u: Array, counts_w: Array, compute_grad: bool
) -> float:
    """Over l >= start[k], counts u[k] > w[l]. Without a gradient, sums the excess instead."""
    total = 0.0
    for k in range(len(u)):
        x = u[k]
        if compute_grad:
            count = np.int32(0)
            for l in range(np.uint64(start[k]), np.uint64(len(w))):  # unsigned: no wraparound test
                violated = np.int32(x > w[l])
                counts_w[l] += violated
                count = np.int32(count + violated)
            counts_u[k] = count
        else:
            excess = x - x
            for l in range(np.uint64(start[k]), np.uint64(len(w))):
                excess += max(x - w[l], x - x)
            total += excess
    return total


def _count_chain(
    log_cdf: Array, a: Array, compute_grad: bool, thread_count: int
) -> tuple[float, Array]:
    chain_count, row_count, column_count = log_cdf.shape
    by_column = row_count >= column_count
    n, length = (column_count, row_count) if by_column else (row_count, column_count)
    parts = (
        thread_count if chain_count < 4 * thread_count else 1
    )  # Few chains are shared, by lines.
    scale = 2 / (log_cdf.size * column_count * (row_count - 1))
    grads = np.empty((parts, chain_count, row_count, column_count), log_cdf.dtype)
    total = 0.0
    for thread in numba.prange(thread_count):
        lines, counts = np.empty((n, length), log_cdf.dtype), np.empty((n, length), np.int32)
        e, start, order = (
            np.empty(length, log_cdf.dtype),
            np.arange(1, length + 1),
            np.arange(row_count),
        )
        above, below = np.empty(length, np.int32), np.empty(length, np.int32)
        part = thread % parts
        for c in range(thread // parts, chain_count, thread_count // parts):
            if len(a):
                order = np.argsort(a[c])
                for i in range(row_count - 2 if by_column else -1, -1, -1):
                    start[i] = start[i + 1] if a[c, order[i]] == a[c, order[i + 1]] else i + 1
            for i in range(row_count):
                for k in range(column_count):
                    lines[(k, i) if by_column else (i, k)] = log_cdf[c, order[i], k]
            counts[:] = 0
            for l in range(part, n, parts):
                for k in range(l + 1, n):
                    if len(a) and not by_column and a[c, order[l]] == a[c, order[k]]:
                        continue
                    for i in range(length):
                        e[i], below[i] = lines[k, i] - lines[l, i], 0
                    total += _count_triangle(e, e, start, above, below, compute_grad)
                    for i in range(length if compute_grad else 0):
                        counts[k, i] += above[i] - below[i]
                        counts[l, i] -= above[i] - below[i]
            for i in range(row_count if compute_grad else 0):
                for k in range(column_count):
                    count = counts[(k, i) if by_column else (i, k)]
                    total += count * np.float64(log_cdf[c, order[i], k])
                    grads[part, c, order[i], k] = count * scale
    for part in range(1, parts):
        grads[0] += grads[part]
    return total * scale, grads[0]


def _count_lattice(
    log_cdf: Array,
    meet: Array,
    join: Array,
    pairs: Array,
    meet_positions: Array,
    join_positions: Array,
    compute_grad: bool,
    thread_count: int,
) -> tuple[float, Array, Array, Array]:
    count, positions, column_count = meet.shape
    if not pairs.size:
        pairs, p = np.empty((2, count), np.int64), 0
        for i in range(len(log_cdf)):
            for j in range(i + 1, len(log_cdf)):
                pairs[0, p], pairs[1, p], p = i, j, p + 1
    scale = log_cdf.dtype.type(1 / (count * (positions * column_count) ** 2))
    row_counts = np.zeros((thread_count, len(log_cdf), positions, column_count), np.int32)
    meet_grad, join_grad = np.empty_like(meet), np.empty_like(join)
    total = 0.0
    for thread in numba.prange(thread_count):
        u, w = np.empty(column_count, log_cdf.dtype), np.empty(column_count, log_cdf.dtype)
        above, below = np.empty(column_count, np.int32), np.empty(column_count, np.int32)
        counts, starts = (
            np.empty((2, positions, column_count), np.int32),
            np.arange(column_count + 1),
        )
        for pair in range(count * thread // thread_count, count * (thread + 1) // thread_count):
            counts[:] = 0
            for p in range(positions):
                for q in range(positions):
                    m, n, i, j = (
                        meet_positions[p, q],
                        join_positions[p, q],
                        pairs[0, pair],
                        pairs[1, pair],
                    )
                    for gap in range(2):
                        low, at_low, high, at_high = (j, q, i, p) if gap else (i, p, j, q)
                        for k in range(column_count):
                            u[k] = log_cdf[low, at_low, k] - meet[pair, m, k]
                            w[k] = join[pair, n, k] - log_cdf[high, at_high, k]
                        below[:] = 0
                        total += _count_triangle(u, w, starts[gap:], above, below, compute_grad)
                        for k in range(column_count if compute_grad else 0):
                            row_counts[thread, low, at_low, k] += above[k]
                            counts[0, m, k] -= above[k]
                        for k in range(column_count if compute_grad else 0):
                            row_counts[thread, high, at_high, k] += below[k]
                            counts[1, n, k] -= below[k]
            for p in range(positions if compute_grad else 0):
                for k in range(column_count):
                    total += counts[0, p, k] * np.float64(meet[pair, p, k])
                    total += counts[1, p, k] * np.float64(join[pair, p, k])
                    meet_grad[pair, p, k] = counts[0, p, k] * scale
                    join_grad[pair, p, k] = counts[1, p, k] * scale
    grad = np.zeros_like(log_cdf)
    for thread in range(thread_count):
        for i in range(len(log_cdf)):
            for p in range(positions):
                for k in range(column_count):
                    total += row_counts[thread, i, p, k] * np.float64(log_cdf[i, p, k])
                    grad[i, p, k] += row_counts[thread, i, p, k] * scale
    return total * scale, grad, meet_grad, join_grad


@functools.cache
def _jit(function: Callable, parallel: bool) -> Callable:
    only_prange = dict.fromkeys(
        ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"],
        False,
    )
    return numba.njit(fastmath=True, parallel=parallel and only_prange)(function)


def _get_thread_count(quadruples: int) -> int:
    return torch.get_num_threads() if quadruples > 10**5 else 1


def compute_chain(log_cdf: Tensor, a: Tensor | None, compute_grad: bool) -> tuple[Tensor, Tensor]:
    shape = log_cdf.shape
    values = np.ascontiguousarray(log_cdf.numpy()).reshape(-1, shape[-2], shape[-1])
    feature = _NO_A if a is None else a.numpy().reshape(-1, shape[-2])
    thread_count = _get_thread_count(values.size * shape[-1] * shape[-2] // 4)
    value, grad = _jit(_count_chain, thread_count > 1)(values, feature, compute_grad, thread_count)
    return torch.scalar_tensor(value, dtype=log_cdf.dtype), torch.from_numpy(grad.reshape(shape))


@functools.cache
def _get_grid_positions(leading: torch.Size) -> list[np.ndarray]:
    p, q = torch.meshgrid([torch.arange(leading.numel())] * 2, indexing="ij")
    return [index.contiguous().numpy() for index in compute_grid_meet_and_join(p, q, leading)]


def compute_lattice(
    log_cdf: Tensor, meet: Tensor, join: Tensor, pairs: Tensor | None, compute_grad: bool
) -> tuple[Tensor, ...]:
    grid = log_cdf.shape[1:]
    log_cdfs = [
        np.ascontiguousarray(t.numpy()).reshape(len(t), -1, grid[-1]) for t in (log_cdf, meet, join)
    ]
    thread_count = _get_thread_count(meet.numel() * grid.numel())
    indices = _NO_PAIRS if pairs is None else pairs.numpy()
    value, *grads = _jit(_count_lattice, thread_count > 1)(
        *log_cdfs, indices, *_get_grid_positions(grid[:-1]), compute_grad, thread_count
    )
    return torch.scalar_tensor(value, dtype=log_cdf.dtype), *[
        torch.from_numpy(s.reshape(-1, *grid)) for s in grads
    ]
