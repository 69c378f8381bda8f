"""The suite's jobs. Each fits one method on one perturbed split, and scores it."""

import itertools
import time
import warnings
from dataclasses import asdict, dataclass

import numpy as np
import torch

from bench.accuracy.comparison import peers, scores
from bench.accuracy.comparison.jobs import GUARANTEE, PEER
from bench.accuracy.protocol import FULL, Scale
from bench.accuracy.robustness import datasets
from cmtp2_ext.estimator import MonotoneRegressor


@dataclass(frozen=True)
class RobustnessJob:
    dataset: str
    perturbation: str
    fold: int
    method: str
    steps: int | None = None

    def run(self) -> dict[str, object]:
        torch.set_num_threads(1)
        clean, test = datasets.split_rows(self.dataset, self.fold)
        train = datasets.PERTURBATIONS[self.perturbation](clean)
        directions = datasets.DATASETS[self.dataset].directions
        if self.method == PEER:
            model = peers.ResidualLightGBM(directions, self.fold)
        else:
            options = {"steps": self.steps, "progress": False, "random_state": self.fold}
            model = MonotoneRegressor(directions, **options)
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model.fit(train.x, train.y, sample_weight=train.weight, groups=train.groups)
        seconds = time.process_time() - start

        quantiles = model.predict_quantiles(test.x, scores.LEVELS)
        # The total to reproduce is the one without the corrupted target.
        actual = clean if self.perturbation == "corrupted" else train
        predicted_total = np.dot(model.predict(actual.x), actual.weight)
        return asdict(self) | {
            "crps": scores.compute_crps(quantiles, test.y),
            "coverage": scores.compute_coverage(quantiles, test.y),
            "total_ratio": predicted_total / np.dot(actual.y, actual.weight),
            "seconds": seconds,
        }


def list_jobs(scale: Scale) -> list[RobustnessJob]:
    if scale != FULL:
        return [
            RobustnessJob("Fatalities", "50 rows", 0, m, scale.steps) for m in (GUARANTEE, PEER)
        ]
    axes = datasets.DATASETS, datasets.PERTURBATIONS, range(datasets.FOLD_COUNT), (GUARANTEE, PEER)
    return [RobustnessJob(*arguments) for arguments in itertools.product(*axes)]
