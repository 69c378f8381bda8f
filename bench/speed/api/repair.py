"""``make_monotone``'s own time, beside that of the model that it wraps."""

import itertools
from collections.abc import Callable, Iterator

import lightgbm
import numpy as np
import pandas as pd

import cmtp2_ext
from bench.speed.api import Group
from bench.speed.baselines import OURS

PEER = "LightGBM's predictions for it, 100 trees of 31 leaves"


class _Recorder:
    """Calls a model, or else replays the predictions of a recorded run, which takes no time."""

    def __init__(self, booster: lightgbm.Booster) -> None:
        self.booster = booster
        self.batches: list[pd.DataFrame] = []
        self.replayed: Iterator[np.ndarray] | None = None

    def __call__(self, batch: pd.DataFrame) -> np.ndarray:
        if self.replayed is not None:
            return next(self.replayed)
        self.batches.append(batch)
        return self.booster.predict(batch, num_threads=1)

    def build_steps(self, run: Callable[[], object]) -> dict[str, Callable[[], object]]:
        self.batches, self.replayed = (batches := []), None
        run()

        def predict_batches() -> list[np.ndarray]:
            return [self.booster.predict(batch, num_threads=1) for batch in batches]

        self.replayed = itertools.cycle(predict_batches())
        return {OURS: run, PEER: predict_batches}


def iter_groups() -> Iterator[Group]:
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(3000, 8)), columns=list("abcdefgh"))
    X["h"] = pd.Categorical(rng.integers(5, size=len(X)))
    y = X.a - X.b + X.c + X.d + np.maximum(X.e, X.f * X.g) + rng.normal(size=len(X))
    booster = lightgbm.train({"num_threads": 1, "verbose": -1}, lightgbm.Dataset(X, y))
    for directions in ({"a": 1, "b": -1}, {"a": 1, "b": -1, "c": 1, "d": 1, "e": 1}):
        yield from _iter_direction_groups(_Recorder(booster), X, directions)


def _iter_direction_groups(
    recorder: _Recorder, X: pd.DataFrame, directions: dict[str, int]
) -> Iterator[Group]:
    suffix = f"x 8 DataFrame, {len(directions)} constrained"
    monotone = cmtp2_ext.make_monotone(recorder, X, directions)
    yield (
        f"make_monotone without the model, {len(X)} {suffix}",
        recorder.build_steps(lambda: cmtp2_ext.make_monotone(recorder, X, directions)),
    )
    for rows in (X[:1], X[:300], X):
        yield (
            f"MonotonePredictor without the model, {len(rows)} {suffix}",
            recorder.build_steps(lambda rows=rows: monotone(rows)),
        )
