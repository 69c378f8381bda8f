"""Stage 2's network, behind the preprocessing that a raw table needs."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.accuracy import data, training
from bench.accuracy.comparison.scores import extend_spans
from cmtp2_ext import metrics, tail_dense_thresholds

VALIDATION_FRACTION = 0.15


class Network:
    """Text is one-hot, and a number is the ``asinh`` of its standard score, or 0 if missing."""

    def __init__(self, directions: Mapping[str, int], job: training.Job) -> None:
        self.directions, self.job = directions, job

    def fit(self, x: pd.DataFrame, y: np.ndarray) -> Self:
        numbers = pd.get_dummies(x).astype(float)
        self.means, self.deviations = numbers.mean(), numbers.std().replace(0, 1)
        cut, columns = [round(VALIDATION_FRACTION * len(y))], list(numbers)
        features, targets = (
            dict(zip(("validation", "train"), values.tensor_split(cut), strict=True))
            for values in (self._features(x), torch.tensor(y))
        )
        span = extend_spans(x, self.directions)
        ends = self._features(pd.DataFrame(span))
        split = data.Split(
            features,
            targets,
            [self.directions.get(name, 0) for name in columns],
            tail_dense_thresholds(targets["train"], data.BINS),
            span={(j := columns.index(name)): tuple(ends[:, j].tolist()) for name in span},
        )
        torch.manual_seed(self.job.seed)
        (self.network, self.head), _ = training.train_network(self.job, split)
        nll = self.head.nll(self.network(features["validation"]), targets["validation"])
        self.validation_nll = nll.item()
        return self

    @torch.no_grad()
    def predict_quantiles(self, x: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
        predicted = self.head.distribution(self.network(self._features(x)))
        return metrics.quantiles(predicted, levels).numpy()

    def _features(self, x: pd.DataFrame) -> Tensor:
        numbers = pd.get_dummies(x).reindex(columns=self.means.index, fill_value=0).astype(float)
        scores = ((numbers - self.means) / self.deviations).fillna(0)
        return torch.tensor(scores.to_numpy(), dtype=torch.float32).asinh()
