"""predict_interval and calibrate_intervals."""

import copy
import pickle

import numpy as np
import pytest
from helpers.estimators import draw_linear, fit_small_model, load_stored
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.exceptions import NotFittedError

from cmtp2_ext.estimator import MonotoneRegressor


@pytest.fixture(scope="module")
def fitted_model():
    return fit_small_model(*draw_linear(), [1, 0], steps=30)


@pytest.fixture
def model(fitted_model):
    return copy.copy(fitted_model)


def is_covered(model, X, y, coverage):
    lower, upper = model.predict_interval(X, coverage).T
    return (lower <= y) & (y <= upper)


def compute_leave_one_out_coverage(model, X, y, coverage, true_y=None, **arguments):
    """Return the exact coverage for rows that are exchangeable, given their multiset."""
    covered = []
    for index in range(len(y)):
        others = np.arange(len(y)) != index
        selected = {name: values[others] for name, values in arguments.items()}
        model.calibrate_intervals(X[others], y[others], **selected)
        covered += [
            *is_covered(model, X[[index]], (y if true_y is None else true_y)[index], coverage)
        ]
    return np.average(covered, weights=arguments.get("sample_weight"))


def test_uncalibrated_interval_is_central(model):
    X, _ = draw_linear(5)
    assert_allclose(model.predict_interval(X, 0.8), model.predict_quantiles(X, [0.1, 0.9]))


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (0.1, 0.4), (5, 0), (1, 1e3), (1, -1e5)])
def test_coverage_is_exact_for_a_continuous_target(model, scale, shift):
    X, y = draw_linear(10, seed=1)
    assert compute_leave_one_out_coverage(model, X, y * scale + shift, 0.8) == 0.8
    assert np.isfinite(model.predict_interval(X, 0.8)).all()


TARGETS = {
    "counts": lambda y: (6 * y).round().clip(0),
    "zero-inflated": lambda y: (y - 0.5).clip(0),
    "capped": lambda y: y.clip(max=0.6),
    "ratings": lambda y: np.digitize(y, [0.3, 0.6]) / 2,
}


@pytest.mark.parametrize("kind", TARGETS)
def test_coverage_holds_with_point_masses_and_ties(kind):
    X, y = draw_linear()
    model = fit_small_model(X, TARGETS[kind](y), [1, 0], steps=10)
    X, y = draw_linear(300, seed=1)
    X, y = X.round(), TARGETS[kind](y)  # With four distinct rows, many scores tie.
    for targets in (y, y - 0.25, 3 * y[::-1]):  # The last two leave the fitted support.
        model.calibrate_intervals(X, targets)
        for coverage in (0.1, 0.5, 0.9, 0.99):
            assert is_covered(model, X, targets, coverage).sum() >= coverage * 301
            assert np.isfinite(model.predict_interval(X, coverage)).all()
    if kind == "counts":
        intervals = model.calibrate_intervals(X, y).predict_interval(X)
        assert_array_equal(intervals, intervals.round())


def test_ends_are_monotone_and_nested_for_a_mixture_with_a_point_mass():
    model, X, *_ = load_stored("estimator_format_2")
    rng = np.random.default_rng(0)
    X, y = X[rng.integers(len(X), size=200)], rng.uniform(-5, 30, 200).clip(0)
    model.calibrate_intervals(X, y)
    sweep = np.c_[np.linspace(-5, 5, 50), np.zeros(50)]
    intervals = np.stack([model.predict_interval(sweep, c) for c in (0.1, 0.5, 0.9, 0.999)])
    assert model.directions[0] == 1 and (np.diff(intervals, axis=1) >= 0).all()
    assert (np.diff(intervals, axis=0) * [-1, 1] >= 0).all()
    assert (intervals[-1] == model.bounds).all()
    assert is_covered(model, X, y, 0.9).sum() >= 0.9 * 201


@pytest.mark.parametrize(("row_count", "coverage"), [(1, 0.5), (9, 0.9), (19, 0.95), (99, 0.99)])
def test_too_few_rows_give_the_whole_support(model, row_count, coverage):
    X, y = draw_linear(row_count, seed=1)
    model.calibrate_intervals(X, y)
    assert is_covered(model, X, y, coverage).all()
    assert np.isfinite(model.predict_interval(X, coverage)).all()
    assert (model.predict_interval(X, coverage + 1e-6) == [-np.inf, np.inf]).all()


def test_weighted_coverage_holds_and_ignores_the_scale(model):
    X, y = draw_linear(12, seed=1)
    weight = np.tile([1.0, 3.0], 6)
    y = y + (weight > 1)  # The heavy rows fit worst.
    assert 0.7 <= compute_leave_one_out_coverage(model, X, y, 0.7, sample_weight=weight) < 0.9
    expected = model.calibrate_intervals(X, y, weight).predict_interval(X, 0.7)
    model.calibrate_intervals(np.r_[X, X[:1]], np.r_[y, np.nan], np.r_[weight * 1e-9, 0])
    assert_allclose(model.predict_interval(X, 0.7), expected)


def test_a_group_counts_as_one_row(model):
    X, y = draw_linear(9, seed=1)
    expected = [model.calibrate_intervals(X, y).predict_interval(X, c) for c in (0.8, 0.95)]
    rows = np.arange(9).repeat(20)
    model.calibrate_intervals(X[rows], y[rows], groups=rows)
    assert_allclose([model.predict_interval(X, c) for c in (0.8, 0.95)], expected)


def test_censored_calibration_covers_the_true_times():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (3000, 1))
    time, end = rng.exponential(np.exp(2 * X[:, 0])), rng.uniform(0, 12, 3000)
    y, event = np.minimum(time, end), time <= end
    model = fit_small_model(X[:300], y[:300], [1], steps=20, event=event[:300])
    assert np.isfinite(model.predict_interval([[1e6]])[0, 0])
    with pytest.raises(ValueError, match="got no event"):
        model.calibrate_intervals(X, y)
    model.calibrate_intervals(X[300:], y[300:], event=event[300:])
    assert 0.9 < is_covered(model, X, time, 0.9).mean() < 0.98
    assert (model.predict_interval(X)[:, 0] > 0).all()
    assert 0.3 < is_covered(model, X, time, 0.3).mean() < 0.5


def test_pickle_keeps_the_calibration_and_fit_discards_it(model):
    X, y = draw_linear(50, seed=1)
    means = model.predict(X)
    expected = model.calibrate_intervals(X, 3 * y).predict_interval(X)
    assert_array_equal(model.predict(X), means)
    stored = pickle.dumps(model)
    assert stored.count(b"cmtp2_ext") == 1
    assert_array_equal(pickle.loads(stored).predict_interval(X), expected)
    with pytest.raises(ValueError, match="y must be finite"):
        model.fit(X, y * np.nan)
    assert_array_equal(model.predict_interval(X), expected)
    model.set_params(steps=2).fit(X, y)
    assert_allclose(model.predict_interval(X), model.predict_quantiles(X, [0.05, 0.95]))


def test_stored_calibration_keeps_its_meaning(model):
    fields = {
        "scores": np.array([[-18.0, 0.5]]),
        "coverages": np.array([[1 / 3, 2 / 3]]),
        "bounds": (-np.inf, 100.0),
    }
    model.__setstate__(model.__getstate__() | {"_interval_calibration": fields})
    X, _ = draw_linear(5)
    assert_allclose(model.predict_interval(X, 0.3), model.predict_quantiles(X, expit([-2, 2])))
    expected = model.predict_quantiles(X, expit([-20, 20])) + np.array([-0.5, 0.5])
    assert_allclose(model.predict_interval(X, 0.6), expected)
    assert (model.predict_interval(X, 0.7) == [-np.inf, 100]).all()


def test_bad_input_keeps_the_calibration(model):
    X, y = draw_linear(50, seed=1)
    expected = model.calibrate_intervals(X, y).predict_interval(X)
    for targets, message in [(y[1:], "one value for each"), (y * np.nan, "y must be finite")]:
        with pytest.raises(ValueError, match=message):
            model.calibrate_intervals(X, targets)
    with pytest.raises(ValueError, match="y must lie within bounds"):
        model.set_params(bounds=(5, None)).calibrate_intervals(X, y)
    for coverage in (0, 1, 90, np.nan, "0.9", [0.5, 0.9]):
        with pytest.raises(ValueError, match="coverage must be a number between 0 and 1"):
            model.predict_interval(X, coverage)
    assert_array_equal(model.predict_interval(X), expected)
    with pytest.raises(NotFittedError):
        MonotoneRegressor().calibrate_intervals(X, y)
