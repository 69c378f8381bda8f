"""The stage's jobs. Each fits one method on one split, and scores it."""

import itertools
import time
import warnings
from dataclasses import asdict, dataclass

import pandas as pd
import torch
from sklearn.metrics import log_loss

from bench.accuracy.classification import datasets, peers
from bench.accuracy.protocol import FULL, Run, Scale
from cmtp2_ext.estimator import MonotoneClassifier

CLASSIFIER, PEER = "MonotoneClassifier", "monotone LightGBM"


@dataclass(frozen=True)
class ClassificationJob:
    dataset: str
    fold: int
    method: str
    steps: int | None = None

    def run(self) -> dict[str, object]:
        torch.set_num_threads(1)
        train, test = datasets.split_rows(self.dataset, self.fold)
        directions = datasets.DATASETS[self.dataset].directions
        if self.method == PEER:
            model = peers.TunedLightGBM(directions, self.fold)
        else:
            options = {"steps": self.steps, "progress": False, "random_state": self.fold}
            model = MonotoneClassifier(directions, **options)
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model.fit(train.x, train.y)
        seconds = time.process_time() - start
        return asdict(self) | {
            "trained_on": len(train.y),
            "class_count": train.y.max() + 1,
            "positive_fraction": (train.y == train.y.max()).mean(),
            "log_loss": log_loss(test.y, model.predict_proba(test.x)),
            "seconds": seconds,
        }


def run_classification(run: Run, scale: Scale) -> pd.DataFrame:
    if scale == FULL:
        axes = datasets.DATASETS, range(datasets.FOLD_COUNT), (CLASSIFIER, PEER)
    else:
        axes = ["HMDA"], [0], (CLASSIFIER, PEER), [scale.steps]
    return run("classification", itertools.starmap(ClassificationJob, itertools.product(*axes)))
