"""plot_effects."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers.estimators import draw_houses, draw_linear, fit_small_model, load_stored
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from cmtp2_ext.estimator import MonotoneClassifier, MonotoneRegressor


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def house_model():
    return load_stored("estimator_format_1")[0]


def get_tick_labels(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


def compute_average(model, X, **values):
    X = X.assign(**values)
    return np.c_[model.predict_quantiles(X, [0.1, 0.9]), model.predict(X)].mean(0)


def test_curves_are_average_predictions_in_the_users_units(house_model):
    X, _ = draw_houses(50)
    figure = house_model.plot_effects(X[X.columns[::-1]], levels=[0.9, 0.1])
    area, built, grade, street, _, garden, _ = figure.axes
    assert [ax.get_xlabel() for ax in figure.axes] == ["area", "built (UTC)", *X.columns[2:]]
    assert get_tick_labels(grade) == ["top", "middle", "low"]
    assert get_tick_labels(street) == ["Ash", "Elm", "Oak"]
    assert get_tick_labels(garden) == ["False", "True"]
    assert get_tick_labels(area.child_axes[0]) == ["(missing)"] and not built.child_axes
    for ax, index, values in [
        (area, 9, {"area": area.lines[0].get_xdata()[9]}),
        (area.child_axes[0], 0, {"area": np.nan}),
        (built, 9, {"built": pd.Timestamp(built.lines[0].get_xdata()[9], tz="UTC")}),
        (grade, 6, {"grade": "low"}),
        (street, 3, {"street": "Elm"}),
    ]:
        actual = [line.get_ydata()[index] for line in ax.lines]
        assert_allclose(actual, compute_average(house_model, X, **values), rtol=1e-6)


def test_callers_axes_are_used(house_model):
    X, _ = draw_houses(20)
    figure, axes = plt.subplots(1, 3)
    assert house_model.plot_effects(pl.from_pandas(X), ["rooms", 0], ax=axes[:2]) is figure
    house_model.plot_effects(X.assign(street=["Fir", None] * 10), "street", ax=axes[2])
    assert [ax.get_xlabel() for ax in axes] == ["rooms", "area", "street"]
    assert get_tick_labels(axes[2]) == ["(other)", "(missing)"]
    assert plt.get_fignums() == [figure.number]


def test_names_and_levels_stay_text():
    X, y = draw_linear(60)
    names = [r"$\cost_a_b$", "_wait", "empty"]
    columns = [np.where(X[:, 0] > 0.5, r"$\a$", "_b"), pd.to_timedelta(9 * X[:, 1], "D"), np.nan]
    X = pd.DataFrame(dict(zip(names, columns, strict=True)))
    figure = fit_small_model(X, y, steps=2).plot_effects(X)
    figure.canvas.draw()  # Math text would raise at the unknown symbols.
    assert [ax.get_xlabel() for ax in figure.axes] == [names[0], "_wait (days)", "empty"]
    assert sorted(get_tick_labels(figure.axes[0])) == [r"$\a$", "_b"]


def test_censored_quantiles_and_an_outlier_stay_in_range():
    X, y = draw_linear(200)
    model = fit_small_model(X, y, [1, 0], steps=10, event=y < 0.7)
    X[0, 0] = 1e9
    (ax,) = model.plot_effects(X.tolist(), 0).axes
    assert all(line.get_ydata().max() < 0.7 for line in ax.lines) and ax.get_xlim()[1] < 2


@pytest.mark.parametrize("labels", [["no", r"$\yes$"], ["low", "_middle", "high"]])
def test_classifier_draws_class_probabilities(labels):
    X, y = draw_linear(60)
    y = pd.qcut(pd.Series(y), len(labels), labels)
    model = MonotoneClassifier([1, 0], steps=2, width=8).fit(X, y)
    figure = model.plot_effects(X, 0)
    figure.canvas.draw()
    (ax,), X[:, 0] = figure.axes, figure.axes[0].lines[0].get_xdata()[5]
    expected = dict(zip(model.classes_, model.predict_proba(X).mean(0), strict=True))
    drawn = labels[1:] if len(labels) == 2 else labels
    assert_allclose([line.get_ydata()[5] for line in ax.lines], [expected[k] for k in drawn])
    if len(labels) == 2:
        assert ax.get_ylabel() == f"probability of {labels[1]}"
    else:
        assert [text.get_text() for text in ax.get_legend().get_texts()] == labels[::-1]


def test_bad_arguments_create_no_figure(house_model):
    X, _ = draw_houses(20)
    _, ax = plt.subplots()
    for arguments, message in [
        ({"features": "aera"}, "did you mean 'area'"),
        ({"features": []}, "must select 1 to 100"),
        ({"ax": ax}, "ax has 1 axes, but there are 7 features"),
        ({"levels": [95]}, "levels must be"),
        ({"X": X[["area"]]}, "lacks the columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            house_model.plot_effects(**{"X": X} | arguments)
    with pytest.raises(NotFittedError):
        MonotoneRegressor().plot_effects(X)
    assert len(plt.get_fignums()) == 1
