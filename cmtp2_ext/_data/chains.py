"""Chains in ascending order of their feature, with their groups of tied rows."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class SortedChains(NamedTuple):
    """C chains of B rows on the CPU, with G values in each row."""

    values: Tensor  # [C, B, G]
    a: Tensor  # [C, B], ascending
    row_indices: Tensor  # [C, B], each row's index before the sort
    group_starts: Tensor  # [C, B], the number of rows with a lesser a, which tied rows share
    chain_indices: Tensor  # [C], each chain's index before any selection

    def select_chains(self, index: Tensor) -> Self:
        """Return the chains that a mask or an index tensor selects."""
        return type(self)(*(field[index] for field in self))

    def compute_increases(self, later: Tensor, earlier: Tensor) -> np.ndarray:
        """Return how far ``later``, ``[C, n, B]``, exceeds the least ``earlier`` at a lesser a."""
        # np.fmin skips NaN, and is faster than the cummin of the max_violation op's reference.
        minima = np.fmin.accumulate(earlier.contiguous().numpy(), axis=-1)
        starts = self.group_starts.numpy()[:, None]
        if (starts != np.arange(starts.shape[-1])).any():
            minima = np.take_along_axis(minima, starts - 1, -1)
        with np.errstate(invalid="ignore"):
            return np.where(starts > 0, np.fmax(later.numpy() - minima, 0), 0)

    def get_evenly_spaced_rows(self, max_count: int) -> Tensor:
        """Return up to ``max_count`` row indices a chain, evenly spaced over its distinct a."""
        ranks = (self.group_starts == torch.arange(self.a.shape[1])).cumsum(1) - 1
        count = min(int(ranks.max()) + 1, max_count)
        return torch.searchsorted(ranks, ranks[:, -1:] * torch.arange(count) // max(count - 1, 1))


def sort_chains(values: Tensor, a: Tensor) -> SortedChains:
    """Sort the rows of ``values``, ``[..., B, G]``, by ``a``, ``[..., B]``."""
    shape = a.shape[:-1].numel(), a.shape[-1]
    a, row_indices = a.cpu().reshape(shape).contiguous().sort()
    chain_indices = torch.arange(len(a))
    flat_indices = row_indices.add(chain_indices[:, None], alpha=shape[1]).view(-1)
    values = values.cpu().flatten(0, -2).index_select(0, flat_indices).unflatten(0, shape)
    return SortedChains(values, a, row_indices, torch.searchsorted(a, a), chain_indices)
