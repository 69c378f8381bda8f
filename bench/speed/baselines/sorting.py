"""Peers that use the sort identity, along the longer side of the table."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

_pool = functools.cache(ThreadPoolExecutor)


class _Lines:
    """A log-CDF as [chain_count, line_count, line_length], in the order of a."""

    def __init__(self, log_cdf: Tensor, a: Tensor | None) -> None:
        self.shape = row_count, column_count = log_cdf.shape[-2:]
        self.log_cdf, log_cdf = log_cdf, log_cdf.reshape(-1, row_count, column_count)
        self.scale = 2 / (log_cdf.numel() * column_count * (row_count - 1))
        self.by_column, self.a, self.order = row_count >= column_count, None, None
        if a is not None:
            self.a, order = a.expand(log_cdf.shape[:-1]).sort()
            self.order = order[..., None].expand(log_cdf.shape)
            log_cdf = log_cdf.gather(1, self.order)
        self.lines = (log_cdf.mT if self.by_column else log_cdf).contiguous()

    def finish(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        value = (counts.double() * self.lines).sum() * self.scale
        grad = (counts.mT if self.by_column else counts).to(self.log_cdf.dtype) * self.scale
        if self.order is not None:
            grad = torch.empty_like(grad).scatter_(1, self.order, grad)
        return value.to(self.log_cdf.dtype), grad.reshape(self.log_cdf.shape)


def compute_with_torch(log_cdf: Tensor, a: Tensor | None) -> tuple[Tensor, Tensor]:
    view = _Lines(log_cdf, a)
    _, n, length = view.lines.shape
    l, k = torch.triu_indices(n, n, 1, device=log_cdf.device)
    order = (view.lines[:, k] - view.lines[:, l]).argsort(stable=True)
    rank = torch.arange(length, dtype=torch.int32, device=log_cdf.device)
    slot = order.int()
    if view.a is not None and view.by_column and (view.a.diff() == 0).any():
        by_a = view.a[:, None].take_along_dim(order, -1).argsort(stable=True)
        slot = slot.scatter(-1, by_a, rank.expand_as(order))
    count_delta = torch.empty_like(slot).scatter_(-1, order, slot - rank)
    if view.a is not None and not view.by_column:
        count_delta *= (view.a[:, l] != view.a[:, k])[..., None]
    counts = torch.zeros_like(view.lines, dtype=torch.int32)
    return view.finish(counts.index_add_(1, l, count_delta).index_add_(1, k, count_delta, alpha=-1))


def argsort_unstable(keys: np.ndarray) -> np.ndarray:
    """Use NumPy's vectorised sort. It is not stable, so on ties it gives another subgradient."""
    return keys.argsort()


def argsort_stable(keys: np.ndarray) -> np.ndarray:
    """Use Timsort, which is linear on keys that are already in order."""
    return keys.argsort(kind="stable")


def argsort_packed(keys: np.ndarray) -> np.ndarray:
    """Sort float32 keys as doubles, whose unused low bits carry the index."""
    words = keys.astype(np.float64)
    bits = words.view(np.int64)
    bits |= np.arange(keys.shape[-1])
    words.sort()
    bits &= 2**29 - 1
    return bits


def _sum_over_lines(work: Callable[[range], np.ndarray], view: _Lines) -> np.ndarray:
    """Return the sum of ``work`` over the lines, on torch's thread count if the input is large."""
    n = view.lines.shape[1]
    thread_count = torch.get_num_threads() if view.lines.numel() > 2**14 else 1
    if thread_count == 1:
        return work(range(n - 1))
    return functools.reduce(
        np.add,
        _pool(thread_count).map(work, (range(t, n - 1, thread_count) for t in range(thread_count))),
    )


def compute_with_numpy(
    log_cdf: Tensor, a: Tensor | None, argsort: Callable
) -> tuple[Tensor, Tensor]:
    view = _Lines(log_cdf, a)
    lines = view.lines.numpy()
    chain_count, n, length = lines.shape
    rank = np.arange(length, dtype=np.int32)
    group_starts = None
    if view.a is not None and (view.a.diff() == 0).any():
        group_starts = torch.searchsorted(view.a, view.a).numpy().astype(np.uint16)  # radix-sorted

    def work(firsts: range) -> np.ndarray:
        counts = np.zeros(lines.shape, np.int32)
        for l in firsts:
            order = argsort(lines[:, l + 1 :] - lines[:, l, None])
            starts = np.arange(0, order.size, length).reshape(chain_count, n - l - 1, 1)
            ranks = np.empty(order.shape, np.int32)
            if group_starts is not None and view.by_column:  # Tied rows take their slots by rank.
                by_a = np.take_along_axis(group_starts[:, None], order, -1).argsort(kind="stable")
                ranks.ravel()[order.ravel()[by_a + starts] + starts] = by_a - rank
                count_delta = -ranks
            else:
                ranks.ravel()[order + starts] = rank
                count_delta = rank - ranks
                if group_starts is not None:
                    count_delta *= (group_starts[:, l, None] != group_starts[:, l + 1 :])[..., None]
            counts[:, l] += count_delta.sum(1, dtype=np.int32)
            counts[:, l + 1 :] -= count_delta
        return counts

    return view.finish(torch.from_numpy(_sum_over_lines(work, view)))


def compute_value_only(log_cdf: Tensor, a: Tensor | None) -> Tensor:
    """Without a gradient or ties, the keys can be sorted with no index."""
    view = _Lines(log_cdf.float() if log_cdf.dtype.itemsize < 4 else log_cdf, a)
    lines = view.lines.numpy()
    weights = np.arange(lines.shape[-1], dtype=lines.dtype) - (lines.shape[-1] - 1) / 2

    def work(firsts: range) -> np.ndarray:
        total = np.zeros(())
        for l in firsts:
            keys = lines[:, l + 1 :] - lines[:, l, None]
            ordered = np.sort(keys)
            ordered -= keys
            total += np.einsum("cki,i->ck", ordered, weights).sum(dtype=np.float64)
        return total

    return torch.as_tensor(_sum_over_lines(work, view) * view.scale)


def sort_keys_only(log_cdf: Tensor) -> None:
    """Sort the keys, as a lower bound: this gives neither the value nor the gradient."""
    lines = log_cdf.detach().T.contiguous().numpy()
    for l in range(len(lines) - 1):
        (lines[l] - lines[l + 1 :]).sort()
