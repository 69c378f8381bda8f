"""The choice of each feature's knots, and of its share of the evaluations, by the error on X.

A sample of the rows is swept through about 255 values of each feature, its *grid*. The mean of
those curves gives the shape of the interpolation between two knots, so an additive or a
multiplicative effect needs only two. The knots then minimise the remaining error.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cmtp2_ext._data.sweeps import FeatureSweeps
from cmtp2_ext.postprocessing.axis import Axis
from cmtp2_ext.postprocessing.bisection import KNOT_SPACING
from cmtp2_ext.postprocessing.trees import Tree, fit_isotonic, select_trees

MAX_GRID_SIZE, DENSE_SIZE, TAIL_SIZE = 255, 192, 12
UNIFORM_WEIGHT = 0.02  # of the error, so that a range with few rows of X still counts
MIN_SLOPE = 1e-9  # of the shape, relative to its range, so that it is invertible


class AxisPlanner:
    """Plans the axis of one feature.

    Attributes:
        trees: After :meth:`fit`, the best search tree of depth 1, 2 and so on.
    """

    def __init__(self, sweeps: FeatureSweeps) -> None:
        self.sweeps, column = sweeps, sweeps.column
        self.trees: list[Tree] = []
        self._has_levels = column.is_ordered or column.has_text
        numbers = column.array.astype(float) if self._has_levels else column.to_numbers()
        ranks = np.flatnonzero(np.isfinite(numbers))
        if not len(ranks):
            raise ValueError(
                f"{sweeps.name} has a direction, but no finite value in X to use as a knot; pass "
                "rows that have one, or leave it free"
            )
        if len(ranks) > MAX_GRID_SIZE:
            offsets = np.geomspace(1, len(ranks) / DENSE_SIZE, TAIL_SIZE).astype(np.int64)
            tail_ranks = ranks[np.r_[offsets, -1 - offsets]]  # where the values are far apart
            ranks = np.r_[sweeps.get_dense_ranks(DENSE_SIZE).clip(ranks[0], ranks[-1]), tail_ranks]
        self._grid, indices = np.unique(numbers[ranks], return_index=True)
        self._ranks = ranks[indices][:: sweeps.direction]  # in order of increasing prediction

    def fit(
        self, evaluate: Callable[[Any], np.ndarray], row_indices: np.ndarray, batch_size: int
    ) -> None:
        """Sweep these rows. ``evaluate`` gives standardised predictions, ``[n, Q]``."""
        sweeps, size = self.sweeps, len(self._ranks)
        curves = np.concatenate(
            [
                sweeps.predict(evaluate, batch, np.tile(self._ranks, (len(batch), 1)), batch_size)
                for batch in sweeps.iter_batches(row_indices, batch_size // size)
            ]
        )
        output_count, curves = curves.shape[2], curves.transpose(0, 2, 1).reshape(-1, size)

        midpoints = sweeps.direction * (self._ranks[1:] + self._ranks[:-1]) / 2
        nearest = midpoints.searchsorted(sweeps.direction * sweeps.row_ranks)
        is_present = sweeps.row_ranks >= 0
        weights = np.bincount(nearest[is_present], minlength=size) / len(nearest)
        weights += UNIFORM_WEIGHT / size
        own_indices = np.where(is_present, nearest, -1)[row_indices].repeat(output_count)

        isotonic = fit_isotonic(np.nan_to_num(curves), weights)
        shape = (isotonic - isotonic[:, :1]).mean(0)
        self._shape = shape + MIN_SLOPE * (shape[-1] or 1) * np.arange(size)
        self.trees = select_trees(curves, own_indices, isotonic, self._shape, weights)

    def build_axis(self, tree: Tree) -> Axis:
        sweeps = self.sweeps
        knot_positions = np.arange(len(tree.grid_indices)) * KNOT_SPACING
        positions = np.interp(self._shape, self._shape[tree.grid_indices], knot_positions)
        knots = sweeps.adapter.take(sweeps.distinct, self._ranks[tree.grid_indices])
        return Axis(
            sweeps.index,
            sweeps.name,
            sweeps.column.kinds,
            sweeps.column.levels if self._has_levels else None,
            self._grid,
            np.maximum.accumulate(np.rint(positions).astype(np.int64))[:: sweeps.direction],
            sweeps.adapter.to_plain_array(knots),
            tree.depths,
        )


def allocate_evaluations(candidates: list[list[Tree]], max_evaluations: int) -> list[Tree]:
    """Return one tree for each feature, with the least total error within the budget.

    A row takes as many evaluations as the product of the trees' depths.
    """
    best: dict[int, tuple[float, list[Tree]]] = {1: (0.0, [])}  # by the product so far
    for trees in candidates:
        previous, best = best, {}
        for product, (error, chosen) in previous.items():
            for depth, tree in enumerate(trees[: max_evaluations // product], 1):
                if error + tree.error < best.get(product * depth, (math.inf,))[0]:
                    best[product * depth] = error + tree.error, [*chosen, tree]
    return min(best.values(), key=lambda allocation: allocation[0])[1]
