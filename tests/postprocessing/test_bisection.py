"""The steps of make_monotone are monotone bit for bit, and its planning matches plain oracles."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from cmtp2_ext._data.columns import read_column
from cmtp2_ext.postprocessing.axis import Axis
from cmtp2_ext.postprocessing.bisection import (
    KNOT_SPACING,
    MISSING,
    find_paths,
    interpolate,
    reduce_axis,
)
from cmtp2_ext.postprocessing.planning import allocate_evaluations
from cmtp2_ext.postprocessing.trees import Tree, fit_isotonic, select_trees

FLOATS = st.floats(allow_nan=False)


def list_neighbours(values, count=3):
    """Return the values and the ``count`` floats on both sides of each, in ascending order."""
    steps = itertools.product(values, (-math.inf, math.inf), range(count + 1))
    return np.unique([math.nextafter(value, end, steps=step) for value, end, step in steps])


@settings(max_examples=40)
@given(FLOATS, FLOATS, st.integers(1, KNOT_SPACING - 5))
def test_interpolation_is_monotone_in_every_argument(first, second, numerator):
    bounds = list_neighbours([first, second, first * (1 + 2.0**-32), first * (1 + 2.0**-31)])
    weights = np.r_[0, numerator + np.arange(4), KNOT_SPACING - 1] / KNOT_SPACING
    lower, upper, w = np.meshgrid(bounds, bounds, weights, indexing="ij")
    result = np.where(lower <= upper, interpolate(lower, upper, w), np.nan)
    assert ((lower <= result) & (result <= upper))[lower <= upper].all()
    for axis in range(3):
        curves = np.moveaxis(result, axis, 0)
        assert not (curves[1:] < curves[:-1]).any()


@settings(max_examples=60)
@given(st.floats(-1e308, 1e308), st.floats(-1e308, 1e308), st.integers(0, KNOT_SPACING - 1))
def test_interpolation_rounds_once(first, second, numerator):
    bits = np.sort([[first], [second]], 0).view(np.int64) & -KNOT_SPACING
    lower, upper = bits.view(np.float64)
    weight = Fraction(numerator, KNOT_SPACING)
    expected = (1 - weight) * Fraction(lower[0]) + weight * Fraction(upper[0])
    assert interpolate(lower, upper, np.array([float(weight)]))[0] == float(expected)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, unique=True))
def test_positions_are_monotone(numbers):
    grid = np.unique(numbers)
    table = np.arange(len(grid)) ** 2 * 12345
    x = list_neighbours([*grid, *(grid[1:] / 2 + grid[:-1] / 2), -math.inf, math.inf])
    for sign, positions in ((1, table), (-1, table[::-1])):
        axis = Axis(0, "x", frozenset(["numbers"]), None, grid, positions, grid, ())
        actual = axis.compute_positions(read_column(np.r_[x, math.nan], "x"))
        assert actual[-1] == MISSING and (sign * np.diff(actual[:-1]) >= 0).all()
        assert (actual[x.searchsorted(grid)] == positions).all()


def test_reduction_matches_recursive_clamping():
    depths = (2, 1, 0, 3, 2, 1)
    values = np.random.default_rng(0).normal(size=(len(depths), 50))
    clamped = np.empty_like(values)

    def clamp_subtree(first, last, lower, upper):
        if first <= last:
            root = first + np.argmin(depths[first : last + 1])
            clamped[root] = values[root].clip(lower, upper)
            clamp_subtree(first, root - 1, lower, clamped[root])
            clamp_subtree(root + 1, last, clamped[root], upper)

    clamp_subtree(0, len(depths) - 1, -math.inf, math.inf)
    positions = np.arange(0, 5 * KNOT_SPACING + 1, KNOT_SPACING // 4)
    paths = find_paths(positions, depths)
    expected = [np.interp(positions / KNOT_SPACING, range(6), curve) for curve in clamped.T]
    actual = reduce_axis(values[paths.knot_indices], paths)
    np.testing.assert_allclose(actual.T, expected, atol=1e-9)
    assert (actual[::4] == clamped).all()
    assert paths.is_visited.sum(1)[::4].tolist() == [depth + 1 for depth in depths]


def test_isotonic_fit_matches_scipy():
    rng = np.random.default_rng(0)
    curves, weights = rng.normal(size=(20, 30)).cumsum(1), rng.random(30)
    expected = [optimize.isotonic_regression(curve, weights=weights).x for curve in curves]
    np.testing.assert_allclose(fit_isotonic(curves, weights), expected)


def test_knots_of_monotone_curves_match_exhaustive_search():
    rng = np.random.default_rng(0)
    curves, weights = (rng.random((12, 9)) ** 4).cumsum(1), rng.random(9)
    shape = curves.mean(0)

    def compute_error(knots):
        fits = [np.interp(shape, shape[knots], curve[knots]) for curve in curves]
        return np.square(fits - curves).mean(0) @ weights

    tree = select_trees(curves, rng.integers(9, size=12), curves, shape, weights)[1]
    expected = min(map(list, itertools.combinations(range(9), 3)), key=compute_error)
    assert tree.grid_indices.tolist() == expected and tree.depths == (1, 0, 1)
    assert tree.error == pytest.approx(compute_error(expected))


def test_allocation_matches_exhaustive_search():
    errors = np.sort(np.random.default_rng(0).random((3, 5)) ** 4)[:, ::-1]
    candidates = [[Tree(None, (i,), error) for i, error in enumerate(row)] for row in errors]
    for budget in (1, 8, 13, 40):
        feasible = [
            trees
            for trees in itertools.product(*candidates)
            if math.prod(tree.depths[0] + 1 for tree in trees) <= budget
        ]
        expected = min(feasible, key=lambda trees: sum(tree.error for tree in trees))
        assert allocate_evaluations(candidates, budget) == list(expected)
