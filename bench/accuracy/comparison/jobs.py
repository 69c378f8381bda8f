"""The jobs of Stage 3. Each fits one method on one split, and scores it."""

import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.accuracy import training
from bench.accuracy.comparison import datasets, peers, scores
from bench.accuracy.comparison.network import Network
from cmtp2_ext import balance_losses, metrics
from cmtp2_ext.estimator import MonotoneRegressor
from examples import demand

GUARANTEE, FREE = "MonotoneRegressor", "MonotoneRegressor, all free"
PEER, QUANTILE, COX = "monotone LightGBM", "quantile LightGBM", "Cox"
WEIGHT_DECAY = 0.3
BALANCED_RATIOS = {"balanced": 1, "balanced, ratio 3": 3}


@dataclass(frozen=True)
class Job:
    table: str
    fold: int
    method: str  # one of those above, or an arm of Stage 2
    rows: int | None = None  # to train on, where the fit's time is the question
    steps: int | None = None
    strength: float = 1
    roughness: float = 0
    architecture: str = "mlp"

    def run(self) -> dict[str, object]:
        torch.set_num_threads(1)
        train, test = datasets.split_rows(self.table, self.fold, self.rows)
        model, events = self._build_model(), {} if train.event is None else {"event": train.event}
        start = time.process_time()
        model.fit(train.x, train.y, **events)
        result = {"seconds": time.process_time() - start, "trained_on": len(train.y)}
        result["validation_nll"] = getattr(model, "validation_nll", np.nan)
        return (
            asdict(self)
            | result
            | (self._compute_brier if events else self._compute_scores)(model, train, test)
        )

    def _build_model(self) -> Any:
        directions = datasets.DATASETS[self.table].directions
        if self.method in (GUARANTEE, FREE):
            given_directions = directions if self.method == GUARANTEE else None
            options = {"steps": self.steps, "progress": False, "random_state": self.fold}
            return MonotoneRegressor(given_directions, **options)
        if self.method in (PEER, QUANTILE):
            kind = peers.ResidualLightGBM if self.method == PEER else peers.QuantileLightGBM
            return kind(directions, self.fold)
        if self.method == COX:
            return peers.Cox()
        setting = WEIGHT_DECAY, self.roughness
        arm = training.Job("", 0, self.fold, self.method, setting, self.strength, self.steps, "")
        return Network(directions, replace(arm, architecture=self.architecture))

    def _compute_scores(
        self, model: Any, train: datasets.Rows, test: datasets.Rows
    ) -> dict[str, float]:
        directions, predict = datasets.DATASETS[self.table].directions, model.predict_quantiles
        quantiles = predict(test.x, scores.LEVELS)
        result = {
            "crps": scores.compute_crps(quantiles, test.y),
            "coverage": scores.compute_coverage(quantiles, test.y),
        }
        for where, span in (("inside", None), ("beyond", scores.extend_spans(train.x, directions))):
            moves = scores.measure_violations(predict, test.x, directions, span, train.y.std())
            result |= {f"{name}_{where}": value for name, value in moves.items()}
        return result

    def _compute_brier(
        self, model: Any, train: datasets.Rows, test: datasets.Rows
    ) -> dict[str, float]:
        times = np.quantile(train.y[train.event], np.arange(1, 10) / 10)
        is_cox = self.method == COX
        predicted = model.at(test.x, times) if is_cox else model.predict_distribution(test.x)
        y, event = torch.tensor(test.y), torch.tensor(test.event)
        return {"brier": metrics.brier(predicted, y, times, event=event).mean().item()}


@dataclass(frozen=True)
class ForecasterJob:
    """The recurrent forecaster of the examples, which the guarantee cannot serve."""

    seed: int
    strength: float | str  # λ, or a key of BALANCED_RATIOS
    steps: int

    def run(self) -> dict[str, object]:
        torch.set_num_threads(1)
        torch.manual_seed(self.seed)
        past, (price, history, sales) = demand.simulate_sales(4000), demand.simulate_sales(500)
        start = time.process_time()
        model = demand.train_model(
            *past, self._combine_losses if self.strength != 0 else None, self.steps
        )
        seconds, report = time.process_time() - start, demand.audit_model(model, price, history)
        return asdict(self) | {
            "nll": -model.distribution(price, history).log_prob(sales).mean().item(),
            "affected": report.rows_affected,
            "worst": report.worst.amount if report.worst else 0.0,
            "seconds": seconds,
        }

    def _combine_losses(self, nll: Tensor, penalty: Tensor, parameters: Iterable[Tensor]) -> Tensor:
        if self.strength in BALANCED_RATIOS:
            return balance_losses(nll, penalty, parameters, BALANCED_RATIOS[self.strength])
        return nll + self.strength * penalty
