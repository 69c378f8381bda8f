"""MonotoneRegressor, on tables as users hold them."""

import doctest
import inspect
import io
import pickle
import pickletools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers.estimators import (
    HOUSE_DIRECTIONS,
    draw_houses,
    draw_linear,
    fit_small_model,
    load_stored,
)
from helpers.subprocesses import run_python
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from cmtp2_ext import audit, metrics
from cmtp2_ext.estimator import MonotoneClassifier, MonotoneRegressor, _trainer


@pytest.fixture(scope="module")
def house_model():
    return fit_small_model(*draw_houses(), HOUSE_DIRECTIONS, steps=400)


@parametrize_with_checks([MonotoneRegressor(steps=40, width=8)])
def test_scikit_learn_estimator_checks(estimator, check, monkeypatch):
    monkeypatch.setattr(_trainer, "VALIDATION_COUNT", 1)  # for speed
    check(estimator)


def test_every_column_kind_is_learnt(house_model):
    X, y = draw_houses(seed=1)
    low, median, high = house_model.predict_quantiles(X, [0.05, 0.5, 0.95]).T
    assert np.median(np.abs(np.log(median / y))) < 0.1
    assert 0.85 < ((low <= y) & (y <= high)).mean() < 0.97
    assert house_model.score(X, y) > 0.85
    assert list(house_model.feature_names_in_) == list(X)


def test_predictions_are_monotone_on_contradicting_data():
    X, y = draw_houses(200)
    with pytest.warns(UserWarning, match="opposite way"):
        model = fit_small_model(X, 1 / y, HOUSE_DIRECTIONS)
    for predict in (model.predict_distribution, model.predict):
        assert audit(predict, X.dropna()[:30], HOUSE_DIRECTIONS, span={"area": (-1e30, 1e30)}).clean


def test_column_order_and_dtype_do_not_change_predictions(house_model):
    X, _ = draw_houses(20, seed=2)
    expected = house_model.predict(X)
    assert_array_equal(house_model.predict(X[X.columns[::-1]].assign(note="new")), expected)
    other = X.astype({"street": "category", "grade": str, "rooms": float, "garden": int})
    assert_allclose(
        house_model.predict(other.assign(built=X.built.dt.tz_convert("Asia/Tokyo"))), expected
    )
    assert_allclose(house_model.predict(X[3:4]), expected[3:4])
    assert np.isfinite(house_model.predict(X.assign(street="Fir", built=pd.NaT))).all()
    with pytest.raises(ValueError, match=r"lacks the columns \['area'\]"):
        house_model.predict(X.drop(columns="area"))
    with pytest.raises(ValueError, match="'area' held numbers"):
        house_model.predict(X.assign(area="large"))


def test_bad_input_keeps_the_earlier_fit():
    X, y = draw_houses(60)
    model = fit_small_model(X, y, steps=5)
    before, ones = model.predict(X), np.ones(60)
    for directions, arguments, message in [
        ({"aera": 1}, {}, "did you mean 'area'"),
        ({"street": 1}, {}, "'street', whose values have no order"),
        (None, {"y": y.where(y > y.min())}, "y must be finite"),
        (None, {"y": ones}, "y must have at least two distinct values"),
        (None, {"y": y[1:]}, "y must have one value for each"),
        (None, {"sample_weight": -ones}, "sample_weight must be finite and at least 0"),
        (None, {"event": 0 * ones}, "event must be true in at least one row"),
        (None, {"X": X.assign(area=np.inf)}, "'area' holds infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.set_params(directions=directions).fit(**{"X": X, "y": y} | arguments)
        assert_array_equal(model.predict(X), before)
    with pytest.raises(ValueError, match="levels must be"):
        model.predict_quantiles(X, [50])


@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_units_do_not_matter(scale, shift):
    X, y = draw_linear()
    model = fit_small_model(X * scale + shift, y * scale + shift, [1, 0])
    quantiles = model.predict_quantiles(np.full((1, 2), 0.5) * scale + shift, [0.05, 0.5, 0.95])
    assert_allclose((quantiles[0] - shift) / scale, [0.336, 0.5, 0.664], atol=0.05)


def test_extrapolation_is_finite_and_continues_the_trend():
    model = fit_small_model(*draw_linear(), [1, 0], steps=400)
    X = [[x, 0.5] for x in (0.5, 1, 1.5, 3, 1e30, -1e30)]
    low, median, high = model.predict_quantiles(X, [0.05, 0.5, 0.95]).T
    assert np.isfinite([low, high]).all() and (np.diff(median[:5]) > 0.25).all()
    assert (high - low > (high - low)[0] / 2).all() and high[-1] < low[0]


def test_early_stopping_prevents_overfitting():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2100, 10)), rng.normal(size=2100)
    model = fit_small_model(X[:100], y[:100], steps=600)
    assert metrics.nll(model.predict_distribution(X[100:]), torch.tensor(y[100:])) < 1.6


def test_held_out_rows_set_the_spread():
    X, y = draw_linear()
    low, high = fit_small_model(X, y, steps=1).predict_quantiles(X, [0.05, 0.95]).T
    assert 0.85 < ((low <= y) & (y <= high)).mean() < 0.97


def test_twenty_rows_give_a_useful_fit():
    X, y = draw_linear(20)
    model = MonotoneRegressor([1, 0], random_state=0).fit(X, y)
    assert model.score(*draw_linear(seed=1)) > 0.6


def test_weights_scale_or_drop_rows():
    X, y = draw_linear(200)
    weight, invalid = np.arange(200) % 2, np.tile([1e30, 0, np.nan, 0], 50)
    dropped, mask = fit_small_model(X, y + invalid, steps=20, sample_weight=weight), weight > 0
    assert_array_equal(dropped.predict(X), fit_small_model(X[mask], y[mask], steps=20).predict(X))
    model = fit_small_model(X, y + weight, sample_weight=1 + 19 * weight)
    assert abs(np.median(model.predict_quantiles(X, 0.5)[:, 0] - y) - 1) < 0.1


def test_quantiles_keep_integers_and_zeros():
    X, y = draw_linear()
    counts = np.random.default_rng(0).poisson(3 * X[:, 0])
    quantiles = fit_small_model(X, counts, [1, 0]).predict_quantiles(X)
    assert quantiles.min() == 0 and (quantiles == quantiles.round()).all()
    quantiles = fit_small_model(X, (y - 0.5).clip(0), [1, 0]).predict_quantiles(
        [[0.1, 0], [0.9, 0]], 0.5
    )
    assert quantiles[0] == 0 and abs(quantiles[1] - 0.4) < 0.1


def test_censored_fit_recovers_the_cdf():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (1500, 1))
    time, end = rng.exponential(np.exp(3 * X[:, 0])), rng.uniform(0, 5, 1500)
    model = fit_small_model(X, np.minimum(time, end), [1], steps=300, event=time <= end)
    cdf = model.predict_distribution([[0.2], [0.5]]).cdf(torch.tensor(2.0))
    assert_allclose(cdf, stats.expon.cdf(2, scale=np.exp([0.6, 1.5])), atol=0.05)
    assert model.predict_quantiles([[0.9]], 0.9) == np.inf > model.predict([[0.9]])


@pytest.mark.filterwarnings("error")
def test_censored_whole_days_fit_without_a_warning():
    X, y = draw_linear(200)
    model = fit_small_model(X, (100 * y + 50).round(), steps=2, event=X[:, 1] < 0.8)
    assert np.isfinite(model.predict(X)).all()


@pytest.mark.parametrize("estimator", [MonotoneClassifier, MonotoneRegressor])
def test_method_docstring_examples_pass(estimator):
    """doctest.testmod skips them, since the class and its methods name different modules."""
    plt.switch_backend("agg")
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for name, method in vars(estimator).items():
        if inspect.isfunction(method):
            for test in finder.find(method, name, extraglobs={"np": np}):
                runner.run(test)
    plt.close("all")
    assert runner.tries and not runner.failures


def test_seed_is_reproducible_without_global_state():
    X, y = draw_linear(60)
    state = torch.get_rng_state()
    first, same, other = (
        MonotoneRegressor(steps=10, random_state=seed).fit(X, y) for seed in (1, 1, 2)
    )
    assert_array_equal(pickle.loads(pickle.dumps(first)).predict(X), same.predict(X))
    assert (first.predict(X) != other.predict(X)).all() and torch.get_rng_state().equal(state)


@pytest.mark.filterwarnings("ignore:directions is -1")
def test_grid_search_selects_the_true_direction():
    X, y = draw_linear(100)
    steps = StandardScaler().set_output(transform="pandas"), MonotoneRegressor(steps=60, width=8)
    grid = {"monotoneregressor__directions": [{"a": -1}, {"a": 1}]}
    search = GridSearchCV(make_pipeline(*steps), grid, cv=2)
    assert search.fit(pd.DataFrame(X, columns=["a", "b"]), y).best_index_ == 1


def test_a_long_fit_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(_trainer, "PROGRESS_DELAY_SECONDS", 0)
    for progress in (False, True):
        MonotoneRegressor(steps=3, progress=progress).fit(*draw_linear(30))
        assert ("Fitting" in capsys.readouterr().err) == progress


def test_pickle_references_no_private_module(house_model):
    pickletools.dis(pickle.dumps(house_model), listing := io.StringIO())
    assert listing.getvalue().count("cmtp2_ext") == 1 and "torch" not in listing.getvalue()
    with pytest.raises(ValueError, match="format 99"):
        MonotoneRegressor().__setstate__(house_model.__getstate__() | {"format": 99})


def test_format_1_pickle_gives_stored_predictions():
    model, quantiles, means = load_stored("estimator_format_1")
    X, _ = draw_houses(20, seed=3)
    assert_allclose(model.predict_quantiles(X, metrics.LEVELS), quantiles)
    assert_allclose(model.predict(X), means)
    assert model.get_params()["directions"] == HOUSE_DIRECTIONS


def test_format_1_pickle_can_be_stored_again_and_refitted():
    model, _, means = load_stored("estimator_format_1")
    X, y = draw_houses(20, seed=3)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), means)
    assert clone(model).set_params(steps=2).fit(X, y).predict(X).shape == (20,)


def test_format_2_pickle_gives_stored_predictions():
    model, X, quantiles, means = load_stored("estimator_format_2")  # a mixture and a point mass
    assert_allclose(model.predict_quantiles(X, metrics.LEVELS), quantiles)
    assert_allclose(model.predict(X), means)
    assert model.bounds == (0, 30) and quantiles.min() == 0


def test_the_package_needs_neither_pandas_nor_scikit_learn():
    assert (
        run_python("import sys, cmtp2_ext; print({'pandas', 'sklearn'} & set(sys.modules))")
        == "set()"
    )
