"""Bisection with clamping, which makes any values at a feature's knots non-decreasing.

A *position* locates a feature value among the knots, in fixed point: knot ``k`` is at
``k << FRACTION_BITS``. Every step is monotone in floating point.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np

FRACTION_BITS = 20
KNOT_SPACING = 1 << FRACTION_BITS
MISSING = -1  # the position of a missing value, and the knot index that represents it


class Paths(NamedTuple):
    """The knots that a binary search visits for each of n positions, from the root."""

    knot_indices: np.ndarray  # [n, depth]
    is_lower_bound: np.ndarray  # [n, depth]: the knot is at or below the position
    is_upper_bound: np.ndarray  # [n, depth]: at or above it. A path's padding is neither.
    weights: np.ndarray  # [n]: the position's fraction of the way from one knot to the next

    @property
    def is_visited(self) -> np.ndarray:
        return self.is_lower_bound | self.is_upper_bound


def find_paths(positions: np.ndarray, depths: tuple[int, ...]) -> Paths:
    """Return the paths through the tree whose knots have ``depths``.

    Each of ``positions`` lies from the first knot to the last, or is ``MISSING``.
    """
    cells, fractions = np.divmod(positions, KNOT_SPACING)
    states = 2 * cells + (fractions > 0)  # MISSING gives -1, the tables' last row.
    knot_indices, is_lower_bound, is_upper_bound = _build_path_tables(depths)
    return Paths(
        knot_indices[states],
        is_lower_bound[states],
        is_upper_bound[states],
        fractions / KNOT_SPACING,
    )


def reduce_axis(values: np.ndarray, paths: Paths) -> np.ndarray:
    """Map the values at each path's knots, ``[n, depth, m]``, to those at its position, ``[n, m]``.

    The result is non-decreasing in the position and in each of ``values``. NaN propagates.
    """
    lower, upper = np.full_like(values[:, 0], -np.inf), np.full_like(values[:, 0], np.inf)
    for level in range(values.shape[1]):
        clamped = np.minimum(np.maximum(values[:, level], lower), upper)
        np.copyto(lower, clamped, where=paths.is_lower_bound[:, level, None])
        np.copyto(upper, clamped, where=paths.is_upper_bound[:, level, None])
    return interpolate(lower, upper, paths.weights[:, None])


@np.errstate(invalid="ignore")  # from infinite bounds
def interpolate(lower: np.ndarray, upper: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Interpolate between float64 bounds, with a result that is monotone in all three arguments.

    After rounding, ``a + w * (b - a)`` is not monotone in ``a``, and ``(1 - w) * a + w * b`` is
    not monotone in ``w``. Here the weights are multiples of ``2**-FRACTION_BITS``, and the bounds
    lose that many bits. So both products are exact, and only their sum is rounded.
    """
    a, b = ((bound.view(np.int64) & -KNOT_SPACING).view(np.float64) for bound in (lower, upper))
    return np.minimum(np.fmax((1 - weights) * a + weights * b, lower), upper)


@functools.lru_cache(maxsize=256)
def _build_path_tables(depths: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the path of each state: ``2 * k`` is knot ``k``, and ``2 * k + 1`` the cell above."""
    knot_count = len(depths)
    shape = 2 * knot_count, max(depths) + 1
    knot_indices = np.zeros(shape, np.int64)
    is_lower_bound, is_upper_bound = np.zeros(shape, bool), np.zeros(shape, bool)
    for state in range(2 * knot_count - 1):
        first, last = 0, knot_count - 1
        for level in itertools.count():
            knot_indices[state, level] = middle = depths.index(level, first, last + 1)
            if 2 * middle <= state:
                is_lower_bound[state, level], first = True, middle + 1
            if 2 * middle >= state:
                is_upper_bound[state, level], last = True, middle - 1
            if first > last:
                break
    knot_indices[-1, 0], is_lower_bound[-1, 0], is_upper_bound[-1, 0] = MISSING, True, True
    return knot_indices, is_lower_bound, is_upper_bound
