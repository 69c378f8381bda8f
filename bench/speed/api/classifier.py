"""The classifier's fit and predictions, beside one monotone LightGBM at its default settings."""

import functools
from collections.abc import Iterator

import lightgbm
import numpy as np
import pandas as pd

from bench.speed.api import Group
from bench.speed.baselines import OURS
from cmtp2_ext.estimator import MonotoneClassifier

PEER = "monotone LGBMClassifier"
DIRECTIONS = [1, -1, 0, 0, 0, 0, 0, 0]


def iter_groups() -> Iterator[Group]:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(100_000, 7)), columns=list("abcdefg"))
    X["h"] = pd.Categorical(rng.choice(list("vwxyz"), len(X)))
    y = X.a - X.b + X.c * X.d + (X.h == "v") + rng.logistic(size=len(X)) > 2
    models = {
        OURS: MonotoneClassifier(DIRECTIONS, progress=False, random_state=0),
        PEER: lightgbm.LGBMClassifier(monotone_constraints=DIRECTIONS, n_jobs=1, verbose=-1),
    }
    for method, row_counts in (("fit", (1000, 20_000)), ("predict_proba", (1, 10_000, 100_000))):
        for row_count in row_counts:
            arguments = (X[:row_count], y[:row_count]) if method == "fit" else (X[:row_count],)
            yield (
                f"MonotoneClassifier.{method}, {row_count} x 8 DataFrame",
                {
                    name: functools.partial(getattr(model, method), *arguments)
                    for name, model in models.items()
                },
            )
