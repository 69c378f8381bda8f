"""From the user's rows to training samples with their folds.

Rows are reduced to distinct rows with weights, in a canonical order. A fit therefore does not
depend on the order of the rows, nor on whether they are repeated or weighted.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FOLD_COUNT = 10
NEGLIGIBLE_WEIGHT = 1e-6  # Rows that together hold a smaller fraction of the weight are dropped.
MAX_DISCRETE_VALUES = 8
MIN_CELLS_PER_PARAMETER = 2  # of an additive model
BLOCK_SIZE = 2**16  # entries of x at a time


class Samples(NamedTuple):
    """Weighted rows. Those with the same ``unit`` are dependent, and must share a fold."""

    row_indices: np.ndarray  # into the user's rows
    weight: np.ndarray
    unit: np.ndarray  # codes from 0, with none unused
    observations: np.ndarray  # how many independent ones the sample stands for

    def compute_effective_size(self) -> float:
        """Return Kish's effective number of independent observations."""
        weight = self.weight / self.weight.sum()
        return 1 / float(weight @ (np.bincount(self.unit, weight)[self.unit] / self.observations))


def drop_negligible_weights(weight: np.ndarray) -> np.ndarray:
    """Return ``weight`` with 0 in the lightest rows, if together they are negligible."""
    relative = weight / weight.max()
    limit = NEGLIGIBLE_WEIGHT * relative.sum()
    light = np.sort(relative[relative <= limit])
    count = light.cumsum().searchsorted(limit, "right")
    return np.where(relative < light[count] if count < len(light) else relative <= limit, 0, weight)


def build_samples(
    x: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    event: np.ndarray | None,
    groups: np.ndarray | None,
    categorical: list[int],
) -> Samples:
    """Merge equal rows, and find the units that a fold may hold out.

    A unit is a group, or else a *cell*: the rows with equal features. But where the features
    recur in independent observations, as in a contingency table, each observation is a unit.
    """
    keys = [_project_rows(x), y, *(key for key in (event, groups) if key is not None)]
    order = keys[0].argsort()
    if not np.diff(keys[0][order]).all():
        order = np.lexsort(keys[::-1])
    changes = np.logical_or.accumulate([np.r_[True, k[order][1:] != k[order][:-1]] for k in keys])
    if groups is None and changes[0].all() and not _is_exhaustive(x, order, categorical):
        # Each row is a cell and a unit. The general case would take twice the memory.
        return Samples(order, weight[order], np.arange(len(order)), np.ones(len(order)))
    starts = np.flatnonzero(changes[-1])
    rows, weight = order[starts], np.add.reduceat(weight[order], starts)
    cells, outcomes = (changes[level, starts].cumsum() - 1 for level in (0, 1))

    # A target that occurs in one cell only is continuous: its repeats are copies.
    is_tied = _find_ties(y[rows[changes[1, starts]]])[outcomes]
    if groups is not None:
        units = _merge_groups(groups[rows], outcomes, ~is_tied)
        if not np.ptp(units):
            raise ValueError("groups must have at least two distinct labels, to hold one group out")
        return Samples(rows, weight, units, np.ones(len(rows)))

    unit_weight = float(np.quantile(weight, 0.1, method="lower"))
    is_mixed = np.bincount(cells)[cells] > 1
    is_divisible = is_tied
    cell_rows = rows[changes[0, starts]]
    is_exhaustive = _is_exhaustive(x, cell_rows, categorical)
    if is_exhaustive and unit_weight >= FOLD_COUNT:  # too many to be accidental copies
        # A cell with one target may hold a noisy mean, such as a rate weighted by its exposure. It
        # is held out whole, unless too few other cells would be left to predict it.
        parameter_count = 1 + sum(len(np.unique(column)) - 1 for column in x[cell_rows].T)
        has_few_cells = len(cell_rows) < MIN_CELLS_PER_PARAMETER * parameter_count
        unit_weight, is_divisible = 1, is_tied | ~is_mixed & has_few_cells
    counts = np.where(is_divisible, np.maximum(weight / unit_weight, 1), 1)
    is_split = is_exhaustive | is_mixed & (np.bincount(cells, counts)[cells] >= FOLD_COUNT)
    counts = np.where(is_split, counts, 1)

    parts = counts.clip(max=FOLD_COUNT).round().astype(np.int64)
    index = np.arange(len(rows)).repeat(parts)
    units = (is_split | changes[0, starts])[index].cumsum() - 1
    return Samples(rows[index], (weight / parts)[index], units, (counts / parts)[index])


def assign_folds(samples: Samples, fold_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each sample's fold. The parts of one row get different folds."""
    unit_count = int(samples.unit.max()) + 1
    first_samples = np.full(unit_count, len(samples.unit))
    np.minimum.at(first_samples, samples.unit, np.arange(len(samples.unit)))
    sources = (np.diff(samples.row_indices[first_samples], prepend=-1) != 0).cumsum() - 1
    # The keys are distinct, since a stable sort would be several times slower.
    keys = rng.permutation(sources[-1] + 1)[sources] * unit_count + np.arange(unit_count)
    folds = np.empty(unit_count, np.int64)
    folds[keys.argsort()] = np.arange(unit_count) % fold_count
    return folds[samples.unit]


def resample_rows(weight: np.ndarray, size: int) -> np.ndarray:
    """Return ``size`` indices, each in proportion to its weight, by systematic resampling."""
    cumulative = weight.cumsum()
    return cumulative.searchsorted((np.arange(size) + 0.5) * (cumulative[-1] / size))


def _project_rows(x: np.ndarray) -> np.ndarray:
    """Return one number for each row, which tells rows apart and changes little with rounding."""
    coefficients = np.random.default_rng(0).uniform(1, 2, x.shape[1])
    keys, size = np.empty(len(x)), max(BLOCK_SIZE // x.shape[1], 1)
    for start in range(0, len(x), size):
        block = x[start : start + size].astype(np.float64)
        block /= 1 + np.abs(block)
        keys[start : start + size] = (np.fmin(block, np.pi, out=block) * coefficients).sum(1)
    return keys


def _find_ties(values: np.ndarray) -> np.ndarray:
    ascending = np.sort(values)
    return np.isin(values, ascending[1:][ascending[1:] == ascending[:-1]])


def _is_exhaustive(x: np.ndarray, cell_rows: np.ndarray, categorical: list[int]) -> bool:
    """Return whether the columns are discrete, and most of their combinations occur."""
    combination_count = 1
    for column in range(x.shape[1]):
        value_count = len(np.unique(x[cell_rows, column]))
        combination_count *= value_count
        is_discrete = column in categorical or value_count <= MAX_DISCRETE_VALUES
        if not is_discrete or combination_count > 2 * len(cell_rows):
            return False
    return True


def _merge_groups(groups: np.ndarray, outcomes: np.ndarray, is_copy: np.ndarray) -> np.ndarray:
    """Return a code for each row, such that groups that hold copies of one row have one code."""
    count = groups.max() + 1
    linked = np.flatnonzero((outcomes[1:] == outcomes[:-1]) & is_copy[1:])
    edges = coo_array((np.ones(len(linked)), (groups[linked], groups[linked + 1])), (count, count))
    labels = connected_components(edges, directed=False)[1][groups]
    if labels.min() == labels.max():  # Nothing would be left to hold out.
        labels = groups
    _, first_rows, codes = np.unique(labels, return_index=True, return_inverse=True)
    return first_rows.argsort().argsort()[codes]
