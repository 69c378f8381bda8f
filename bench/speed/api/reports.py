"""The reports."""

from collections.abc import Iterator

import lightgbm
import numpy as np
import pandas as pd
import torch

import cmtp2_ext
from bench.speed.api import DIRECTIONS, Group, build_mlp
from bench.speed.baselines import OURS


def _iter_diagnosis_groups(row_count: int) -> Iterator[Group]:
    log_cdf, a = (
        cmtp2_ext.log_cumulative_softmax(torch.randn(10 * row_count, 32)),
        torch.randn(10 * row_count),
    )
    yield f"diagnose, {10 * row_count} x 32", {OURS: lambda: cmtp2_ext.diagnose(log_cdf, a)}
    x, model = torch.randn(row_count, 4), build_mlp(128)
    yield (
        f"diagnose_model, {row_count} x 32",
        {OURS: lambda: cmtp2_ext.diagnose_model(model, x, DIRECTIONS)},
    )


def _build_audit_group(row_count: int) -> Group:
    """The audit's own time is that of a run which replays the model's recorded predictions."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(row_count, 8)), columns=list("abcdefgh"))
    X["h"] = pd.Categorical(rng.integers(5, size=row_count))
    y = X.a - X.b + X.c * X.d + rng.normal(size=row_count)
    options = {"num_leaves": 15, "num_threads": 1, "verbose": -1}
    model = lightgbm.train(options, lightgbm.Dataset(X, y), num_boost_round=50)
    directions, batches, predictions = {"a": 1, "b": -1}, [], []

    def record_prediction(batch: pd.DataFrame) -> np.ndarray:
        batches.append(batch)
        predictions.append(model.predict(batch, num_threads=1))
        return predictions[-1]

    def replay_audit() -> cmtp2_ext.AuditReport:
        recorded = iter(predictions)
        return cmtp2_ext.audit(lambda _: next(recorded), X, directions)

    cmtp2_ext.audit(record_prediction, X, directions)
    return f"audit without the model, {row_count} x 8 DataFrame", {
        OURS: replay_audit,
        "LightGBM's predictions for it, 50 trees of 15 leaves": lambda: [
            model.predict(batch, num_threads=1) for batch in batches
        ],
    }


def iter_groups() -> Iterator[Group]:
    for row_count in (1000, 10_000):
        yield from _iter_diagnosis_groups(row_count)
    for row_count in (3000, 30_000):
        yield _build_audit_group(row_count)
