"""The estimator's predictions for the same data in different forms."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cmtp2_ext import audit, metrics
from cmtp2_ext.estimator import MonotoneRegressor

GRADES = ["low", "mid", "high"]
DIRECTIONS = {"area": 1, "grade": 1}


def fit(X, y, **arguments):
    return MonotoneRegressor(DIRECTIONS, steps=30, width=8, random_state=0).fit(X, y, **arguments)


@pytest.fixture(scope="module")
def houses():
    rng = np.random.default_rng(0)
    area, grades, colours = rng.uniform(1, 9, 90).round(2), *rng.integers(3, size=(2, 90))
    frame = pd.DataFrame(
        {
            "area": area,
            "grade": pd.Categorical.from_codes(grades, GRADES, ordered=True),
            "colour": np.array(["red", "green", None])[colours],
            "sold": pd.date_range("2020-01-01", periods=90),
            "rate": rng.choice([0.3, 0.1 + 0.2], 90),
        }
    )
    y, weight = area + grades + 2 * colours + rng.normal(size=90), np.arange(90) % 3
    return frame, y, weight, fit(frame, y, sample_weight=weight)


@pytest.mark.parametrize("convert", [lambda X: X, pl.DataFrame.to_arrow])
def test_a_csv_read_by_polars_gives_the_model_of_pandas(houses, convert):
    frame, y, weight, expected = houses
    csv = io.StringIO(frame.to_csv(index=False))
    X = convert(pl.read_csv(csv, try_parse_dates=True, schema_overrides={"grade": pl.Enum(GRADES)}))
    model = fit(X, pl.Series(y), sample_weight=pl.Series(weight))
    assert_array_equal(model.predict(X), expected.predict(frame))
    assert list(model.feature_names_in_) == list(frame)
    score = metrics.crps(model.predict_distribution(X), pl.Series(y))
    assert score == metrics.crps(expected.predict_distribution(frame), y)
    assert audit(model.predict_distribution, X[:10], DIRECTIONS).clean
    assert audit(model.predict, X[:10], {"grade": -1}).rows_affected == 1


def test_case_spaces_and_rounding_change_no_prediction(houses):
    frame, _, _, model = houses
    other = frame.assign(
        colour=" " + frame.colour.str.title(), grade=frame.grade.str.upper(), rate=0.29
    )
    assert_allclose(model.predict(other), model.predict(frame), rtol=1e-12)
    assert abs(model.predict(frame.assign(colour="blue")) - model.predict(frame)).max() > 0.01
