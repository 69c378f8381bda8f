"""The monotone network, and the estimator's predictions. The study times its fit."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

import cmtp2_ext
from bench.speed.api import DIRECTIONS, Group
from bench.speed.baselines import OURS
from cmtp2_ext import metrics
from cmtp2_ext.estimator import MonotoneRegressor


def _build_network_group(row_count: int) -> Group:
    x, y = torch.randn(row_count, 4), torch.randn(row_count)
    net = cmtp2_ext.MonotoneNetwork(DIRECTIONS, cmtp2_ext.tail_dense_thresholds(y), x=x)
    return f"MonotoneNetwork.nll, {row_count} x 4", {OURS: lambda: net.nll(x, y).backward()}


def _iter_prediction_groups(
    model: MonotoneRegressor, X: pd.DataFrame, y: np.ndarray
) -> Iterator[Group]:
    predicted, targets = model.predict_distribution(X), torch.tensor(y)
    for name, step in {
        "MonotoneRegressor.predict": lambda: model.predict(X),
        "MonotoneRegressor.predict_quantiles": lambda: model.predict_quantiles(X),
        "metrics.crps of its distribution": lambda: metrics.crps(predicted, targets),
    }.items():
        yield f"{name}, {len(X)} x 8 DataFrame", {OURS: step}


def iter_groups() -> Iterator[Group]:
    for row_count in (256, 2560):
        yield _build_network_group(row_count)
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(100_000, 7)), columns=list("abcdefg"))
    X["h"] = rng.choice(list("vwxyz"), len(X))
    y = np.exp(X.a - X.b + rng.normal(size=len(X))).to_numpy()
    model = MonotoneRegressor({"a": 1, "b": -1}, random_state=0).fit(X[:2000], y[:2000])
    for row_count in (1, 10_000, 100_000):
        yield from _iter_prediction_groups(model, X[:row_count], y[:row_count])
