"""The repair stage's jobs. Each fits a model with no constraints, repairs it, and scores both.

For scale, ``retraining_ratio`` is what the constraints cost LightGBM's own squared-error model, in
mean absolute error, when it is trained with them. Its quantile objective does not take them.
"""

import contextlib
import functools
import io
import itertools
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

import lightgbm
import numpy as np
import pandas as pd
import torch

from bench.accuracy import training
from bench.accuracy.comparison import datasets as comparison_datasets
from bench.accuracy.comparison.jobs import WEIGHT_DECAY
from bench.accuracy.comparison.network import Network
from bench.accuracy.protocol import FULL, Run, Scale
from bench.accuracy.robustness import datasets as robustness_datasets
from cmtp2_ext import audit, make_monotone

LIGHTGBM, MLP = "five quantile LightGBM models", "MLP"
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
MAX_TRAINING_ROWS, MAX_TEST_ROWS, AUDITED_ROWS, SWEEP_SIZE = 2000, 500, 8, 8
MLP_STEPS, MLP_ROUGHNESS = 500, 10
TOLERANCE = 1e-5  # of the prediction. A float32 network rounds differently in each batch.

# make_monotone's method and defaults were chosen on TUNING, and never on UNSEEN.
TUNING = ["concrete", "ames", "Auto", "Hitters", "College", "Carseats"]
UNSEEN = ["Computers", "HousePrices", "Credit", "NMES1988", *robustness_datasets.UNSEEN]

Predict = Callable[[pd.DataFrame], np.ndarray]


@dataclass(frozen=True)
class RepairJob:
    dataset: str
    model: str
    fold: int = 0
    steps: int = MLP_STEPS

    def run(self) -> dict[str, object]:
        torch.set_num_threads(1)
        directions, x, y, test_x, test_y = load_split(self.dataset, self.fold)
        predict = self.fit_model(directions, x, y)
        with contextlib.redirect_stderr(io.StringIO()):  # Progress bars would break the study's.
            start = time.process_time()
            monotone = make_monotone(predict, x, directions)
            result = {"seconds": time.process_time() - start, "retraining_ratio": np.nan}
            for stage, function in (("before", predict), ("after", monotone)):
                report = audit(
                    function,
                    test_x[:AUDITED_ROWS],
                    directions,
                    values=SWEEP_SIZE,
                    tolerance=TOLERANCE,
                )
                result[f"affected_{stage}"] = report.rows_affected
                result[f"pinball_{stage}"] = compute_pinball_loss(function(test_x), test_y)
        result |= {"constrained": len(monotone.knots), "evaluations": monotone.evaluations}
        if self.model == LIGHTGBM:
            errors = [
                abs(fit_booster(x, y, monotone_constraints=signs).predict(test_x) - test_y).mean()
                for signs in ([0] * len(directions), list(directions.values()))
            ]
            result["retraining_ratio"] = errors[1] / errors[0]
        return asdict(self) | result

    def fit_model(self, directions: dict[str, int], x: pd.DataFrame, y: np.ndarray) -> Predict:
        if self.model == MLP:
            setting = WEIGHT_DECAY, MLP_ROUGHNESS
            job = training.Job("", 0, self.fold, "baseline", setting, 1, self.steps, "")
            return functools.partial(
                Network(directions, job).fit(x, y).predict_quantiles, levels=LEVELS
            )
        boosters = [fit_booster(x, y, objective="quantile", alpha=level) for level in LEVELS]
        return lambda rows: np.stack([b.predict(rows, num_threads=1) for b in boosters], 1)


def fit_booster(x: pd.DataFrame, y: np.ndarray, **options: object) -> lightgbm.Booster:
    return lightgbm.train({"num_threads": 1, "verbose": -1, **options}, lightgbm.Dataset(x, y))


def load_split(
    name: str, fold: int
) -> tuple[dict[str, int], pd.DataFrame, np.ndarray, pd.DataFrame, np.ndarray]:
    """Return the directions, then the training and the test rows, with text as categories."""
    source = robustness_datasets if name in robustness_datasets.DATASETS else comparison_datasets
    train, test = source.split_rows(name, fold)
    dtypes = {
        column: pd.CategoricalDtype(pd.concat([train.x, test.x])[column].dropna().unique())
        for column in train.x.select_dtypes(exclude=["number", "bool"])
    }
    return (
        source.DATASETS[name].directions,
        train.x[:MAX_TRAINING_ROWS].astype(dtypes),
        train.y[:MAX_TRAINING_ROWS],
        test.x[:MAX_TEST_ROWS].astype(dtypes),
        test.y[:MAX_TEST_ROWS],
    )


def compute_pinball_loss(quantiles: np.ndarray, y: np.ndarray) -> float:
    errors = y[:, None] - quantiles
    return float((errors * (LEVELS - (errors < 0))).mean())


def run_repair(run: Run, scale: Scale) -> pd.DataFrame:
    if scale != FULL:
        return run("repair", [RepairJob("Auto", MLP, steps=scale.steps)])
    pairs = itertools.product(TUNING + UNSEEN, (LIGHTGBM, MLP))
    return run("repair", [RepairJob(*pair) for pair in pairs])
