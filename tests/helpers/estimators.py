"""Small datasets and quick fits for the estimators' tests."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd

from cmtp2_ext.estimator import MonotoneRegressor

HOUSE_DIRECTIONS = {"area": 1, "built": 1, "grade": -1}


def load_stored(name):
    return pickle.loads((Path(__file__).parents[1] / "data" / f"{name}.pickle").read_bytes())


def fit_small_model(X, y, directions=None, steps=150, **arguments):
    return MonotoneRegressor(directions, steps=steps, width=16, random_state=0).fit(
        X, y, **arguments
    )


def draw_linear(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(0, 1, (row_count, 2))
    return X, X[:, 0] + rng.normal(0, 0.1, row_count)


def draw_houses(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    days, grade, street = (rng.integers(maximum, size=row_count) for maximum in (9000, 3, 3))
    X = pd.DataFrame(
        {
            "area": rng.lognormal(4, 0.4, row_count),
            "built": pd.Timestamp("1990-01-01", tz="UTC") + pd.to_timedelta(days, "D"),
            "grade": pd.Categorical.from_codes(grade, ["top", "middle", "low"], ordered=True),
            "street": np.array(["Elm", "Oak", "Ash"])[street],
            "rooms": pd.array(rng.integers(1, 6, row_count), "Int64"),
            "garden": rng.random(row_count) < 0.5,
            "town": 1.0,
        },
        index=np.arange(row_count)[::-1],
    )
    y = np.log(X.area) + days / 9000 - grade / 3 + (street == 1) + X.garden / 2
    X.iloc[::9, 4] = pd.NA
    X.iloc[::23, 0] = np.nan
    return X, np.exp(y + rng.normal(0, 0.1, row_count))
