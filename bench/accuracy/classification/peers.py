"""What users would pick instead: monotone LightGBM, tuned by cross-validation."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import lightgbm
import numpy as np
import pandas as pd
from scipy import special

from bench.accuracy.lightgbm_setup import BASE_PARAMETERS, infer_categories

LEAF_COUNTS = (2, 4, 8, 32)
REGULARIZED = {"min_data_in_leaf": 40, "lambda_l2": 10, "cat_smooth": 30, "feature_fraction": 0.5}


class _Fit(NamedTuple):
    loss: float
    leaf_count: int
    boosters: lightgbm.CVBooster

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        options = {"num_iteration": self.boosters.best_iteration, "num_threads": 1}
        return special.expit(np.mean(self.boosters.predict(x, raw_score=True, **options), 0))


class TunedLightGBM:
    """The average of five fold models, for each P(y > k | y ≥ k). Their products are monotone.

    The folds' log loss chooses the rounds, the leaves, and then between two regularizations.
    """

    def __init__(self, directions: Mapping[str, int], random_state: int) -> None:
        self.directions, self.random_state = directions, random_state

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> Self:
        self.categories = infer_categories(x)
        x = x.astype(self.categories)
        self.fits = [self._tune(x[y >= k], y[y >= k] > k) for k in range(y.max())]
        return self

    def predict_proba(self, x: pd.DataFrame) -> np.ndarray:
        x = x.astype(self.categories)
        exceedance = np.cumprod([fit.predict(x) for fit in self.fits], 0).T
        return -np.diff(exceedance, prepend=1, append=0)

    def _tune(self, x: pd.DataFrame, y: np.ndarray) -> _Fit:
        fits = [self._cross_validate(x, y, leaf_count) for leaf_count in LEAF_COUNTS]
        best = min(fits, key=lambda fit: fit.loss)
        regularized = self._cross_validate(x, y, best.leaf_count, **REGULARIZED)
        return min(best, regularized, key=lambda fit: fit.loss)

    def _cross_validate(
        self, x: pd.DataFrame, y: np.ndarray, leaf_count: int, **options: float
    ) -> _Fit:
        result = lightgbm.cv(
            {
                "objective": "binary",
                "monotone_constraints": [self.directions[c] for c in x],
                "monotone_constraints_method": "intermediate",
                "num_leaves": leaf_count,
                "learning_rate": 0.1 if leaf_count == 2 else 0.05,
                "seed": self.random_state,
                **BASE_PARAMETERS,
                **options,
            },
            lightgbm.Dataset(x, y),
            num_boost_round=2000,
            seed=self.random_state,
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
            return_cvbooster=True,
        )
        return _Fit(result["valid binary_logloss-mean"][-1], leaf_count, result["cvbooster"])
