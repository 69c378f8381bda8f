"""What users would pick instead: LightGBM in two forms, and a Cox model."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple, Self

import lightgbm
import numpy as np
import pandas as pd
import torch
from scipy import interpolate, stats
from sklearn.model_selection import GroupKFold, KFold
from statsmodels.duration.hazard_regression import PHReg

from bench.accuracy.comparison.scores import LEVELS, compute_crps
from bench.accuracy.lightgbm_setup import BASE_PARAMETERS, infer_categories
from cmtp2_ext import Binned

MANY_ROWS = 50_000
FITTED_LEVELS = (0.02, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.98)


class _Fit(NamedTuple):
    boosters: list[lightgbm.Booster]
    rounds: int
    out_of_fold: np.ndarray

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        options = {"num_iteration": self.rounds, "num_threads": 1}
        return np.mean([booster.predict(x, **options) for booster in self.boosters], 0)


class _LightGBM:
    """Fold models, averaged. Early stopping on all the folds together chooses the rounds.

    Quantiles are floored at 0 if no training target is negative, and rounded if all are whole
    numbers. A subclass chooses the leaves, and whether to take the target's logarithm.
    """

    folds = 5
    weight: np.ndarray | None = None
    groups: np.ndarray | None = None

    def __init__(self, directions: Mapping[str, int], random_state: int = 0) -> None:
        self.directions, self.random_state = directions, random_state

    def _choices(self, x: pd.DataFrame, y: np.ndarray) -> list[tuple[int, bool]]:
        self.categories = infer_categories(x)
        self.floor = 0 if y.min() >= 0 else -np.inf
        self.is_integer = bool((y == y.round()).all())
        self.shift = float(y.min() == 0)
        leaves = (4, 8, 16, 32) if len(y) < MANY_ROWS else (32, 128)
        return list(itertools.product(leaves, (False, True) if y.min() >= 0 else (False,)))

    def _target(self, y: np.ndarray, log: bool) -> np.ndarray:
        return np.log(y + self.shift) if log else y

    def _in_units(self, values: np.ndarray, log: bool) -> np.ndarray:
        values = np.maximum(np.exp(values) - self.shift if log else values, self.floor)
        return values.round() if self.is_integer else values

    def _cross_validate(self, x: pd.DataFrame, target: np.ndarray, **options: object) -> _Fit:
        x, few = x.astype(self.categories), len(target) < MANY_ROWS
        splitter = KFold if self.groups is None else GroupKFold
        splitter = splitter(self.folds, shuffle=True, random_state=self.random_state)
        folds = list(splitter.split(x, groups=self.groups))
        result = lightgbm.cv(
            {
                "learning_rate": 0.05 if few else 0.1,
                "seed": self.random_state,
                **BASE_PARAMETERS,
                **options,
            },
            lightgbm.Dataset(x, target, weight=self.weight),
            num_boost_round=2000 if few else 1000,
            folds=folds,
            callbacks=[lightgbm.early_stopping(50, verbose=False)],
            return_cvbooster=True,
        )
        boosters, out_of_fold = result["cvbooster"].boosters, np.empty(len(target))
        rounds = len(result[f"valid {options['objective']}-mean"])
        for booster, (_, rows) in zip(boosters, folds, strict=True):
            out_of_fold[rows] = _Fit([booster], rounds, out_of_fold).predict(x.iloc[rows])
        return _Fit(boosters, rounds, out_of_fold)


class ResidualLightGBM(_LightGBM):
    """A monotone centre, plus the quantiles of its out-of-fold residuals. Their CRPS tunes it."""

    def fit(
        self,
        x: pd.DataFrame,
        y: np.ndarray,
        sample_weight: np.ndarray | None = None,
        groups: np.ndarray | None = None,
    ) -> Self:
        """``sample_weight`` holds counts, and each of ``groups`` stays within one fold."""
        self.weight, self.groups, candidates = sample_weight, groups, []
        counts = 1 if sample_weight is None else sample_weight.astype(int)
        expanded = np.arange(len(y)).repeat(counts)
        for leaves, log in self._choices(x, y):
            fit = self._cross_validate(
                x,
                target := self._target(y, log),
                objective="l2",
                num_leaves=leaves,
                monotone_constraints=[self.directions.get(c, 0) for c in x],
                monotone_constraints_method="intermediate",
            )
            residuals = (target - fit.out_of_fold)[expanded]
            quantiles = fit.out_of_fold[expanded, None] + np.quantile(residuals, LEVELS)
            candidates.append(
                (compute_crps(self._in_units(quantiles, log), y[expanded]), fit, log, residuals)
            )
        _, self.centre, self.log, self.residuals = min(candidates, key=lambda scored: scored[0])
        return self

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        """Return the mean, by Duan's smearing estimate if the target was logged."""
        centre = self.centre.predict(x.astype(self.categories))
        if self.log:
            return np.exp(centre) * np.exp(self.residuals).mean() - self.shift
        return centre + self.residuals.mean()

    def predict_quantiles(self, x: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
        centre = self.centre.predict(x.astype(self.categories))
        return self._in_units(centre[:, None] + np.quantile(self.residuals, levels), self.log)


class QuantileLightGBM(_LightGBM):
    """A model for each of nine levels, which LightGBM cannot constrain.

    The median's error tunes it. The nine are sorted, and joined by straight lines in the normal
    score of the level.
    """

    folds = 3

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> Self:
        def at(level: float, leaves: int, log: bool) -> _Fit:
            options = {"objective": "quantile", "alpha": level, "num_leaves": leaves}
            return self._cross_validate(x, self._target(y, log), **options)

        def error(choice: tuple[int, bool]) -> float:
            return np.abs(self._in_units(at(0.5, *choice).out_of_fold, choice[1]) - y).mean()

        leaves, self.log = min((c for c in self._choices(x, y) if c[0] in (4, 16)), key=error)
        self.fits = [at(level, leaves, self.log) for level in FITTED_LEVELS]
        return self

    def predict_quantiles(self, x: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
        x = x.astype(self.categories)
        fitted = np.sort([fit.predict(x) for fit in self.fits], 0)
        lines = interpolate.make_interp_spline(stats.norm.ppf(FITTED_LEVELS), fitted, 1)
        return self._in_units(lines(stats.norm.ppf(levels)).T, self.log)


class Cox:
    """Proportional hazards, with positive columns as they are or as logarithms, by likelihood."""

    def fit(self, x: pd.DataFrame, y: np.ndarray, event: np.ndarray) -> Self:
        numbers = pd.get_dummies(x, drop_first=True).astype(float)
        self.medians, candidates = numbers.median(), []
        for self.logged in ([], list(numbers.columns[numbers.min() > 0])):
            model = PHReg(y, self._features(x), event, ties="efron")
            # Newton's method, the default, has no line search and diverges on raw columns.
            candidates.append((model.fit(method="bfgs", maxiter=500, gtol=1e-7), self.logged))
        self.model, self.logged = max(candidates, key=lambda pair: pair[0].llf)
        # Breslow's estimate of the cumulative baseline hazard, with the events at each time.
        rows = pd.DataFrame({"risk": self._compute_risk(x), "event": np.asarray(event, float)})
        totals = rows.groupby(np.asarray(y)).sum()
        self.cumulative_hazard = (totals.event / totals.risk[::-1].cumsum()[::-1]).cumsum()
        return self

    def at(self, x: pd.DataFrame, times: np.ndarray) -> Binned:
        baseline = np.interp(times, self.cumulative_hazard.index, self.cumulative_hazard)
        survival = np.exp(-np.outer(self._compute_risk(x), baseline))
        return Binned(torch.tensor(np.pad(np.log1p(-survival), [(0, 0), (0, 1)])), times)

    def _compute_risk(self, x: pd.DataFrame) -> np.ndarray:
        return np.exp(self._features(x).to_numpy() @ self.model.params)

    def _features(self, x: pd.DataFrame) -> pd.DataFrame:
        numbers = pd.get_dummies(x).reindex(columns=self.medians.index, fill_value=0)
        numbers = numbers.astype(float).fillna(self.medians)
        return numbers.assign(**np.log(numbers[self.logged]))
