"""One job of the study: fit one arm on one split, and score it."""

import copy
import math
import time
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from sklearn.tree import DecisionTreeRegressor
from torch import Tensor, nn

from bench.accuracy import data
from bench.accuracy.networks import ARCHITECTURES
from bench.accuracy.penalties import PENALTIES
from bench.accuracy.scores import score
from cmtp2_ext import CumulativeSoftmaxHead, NormalHead, balance_losses

BATCH, LEARNING_RATE, CHECK_EVERY = 128, 0.01, 25


@dataclass(frozen=True)
class Job:
    data: str
    rows: int
    seed: int
    arm: str  # baseline, ngboost, or a key of PENALTIES, which may follow "balanced "
    setting: tuple[float, float]  # weight decay and roughness; for NGBoost, depth and leaf size
    strength: float  # λ or the ratio; the baseline's factor on roughness; NGBoost's learning rate
    steps: int
    part: str  # the rows that are scored: validation or test
    head: str = "softmax"
    architecture: str = "mlp"

    def run(self) -> dict[str, object]:
        torch.set_num_threads(1)
        torch.manual_seed(self.seed)
        split = data.split(self.data, self.rows, self.seed)
        model, seconds = (_train_ngboost if self.arm == "ngboost" else train_network)(self, split)
        return asdict(self) | score(model, split, self.part) | {"step_ms": 1e3 * seconds}


def train_network(job: Job, split: data.Split) -> tuple[nn.Module, float]:
    """The model at its best validation NLL, and the seconds that a step took."""
    head = (CumulativeSoftmaxHead if job.head == "softmax" else NormalHead)(split.grid)
    network = ARCHITECTURES[job.architecture](len(split.directions), head.in_features)
    model = nn.Sequential(network, head)
    decay, roughness = job.setting
    penalty_name = job.arm.removeprefix("balanced ")
    penalty = None if job.arm == "baseline" else PENALTIES[penalty_name](split)
    roughness *= job.strength if penalty is None else 1
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=decay, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, job.steps)
    # Drawn first, so that every arm sees the same batches.
    batches = torch.randint(len(split.y["train"]), (job.steps, BATCH))

    best, kept, start = math.inf, model.state_dict(), time.process_time()
    for step, rows in enumerate(batches, 1):
        x = split.x["train"][rows]
        output = network(x)
        loss = head.nll(output, split.y["train"][rows])
        if job.head == "softmax":
            loss = loss + roughness * head.roughness(output)
        if penalty and penalty_name != job.arm:
            loss = balance_losses(loss, penalty(model, x), model.parameters(), job.strength)
        elif penalty:
            loss = loss + job.strength * penalty(model, x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % CHECK_EVERY == 0 or step == job.steps:
            with torch.no_grad():
                nll = float(head.nll(network.eval()(split.x["validation"]), split.y["validation"]))
            network.train()
            if nll < best:
                best, kept = nll, copy.deepcopy(model.state_dict())
    seconds = (time.process_time() - start) / job.steps
    model.load_state_dict(kept)
    return model.eval(), seconds


class _Boosted(nn.Module):
    def __init__(self, booster: Any) -> None:
        super().__init__()
        self.booster = booster

    def forward(self, x: Tensor) -> Tensor:
        law = self.booster.pred_dist(x.numpy(), max_iter=self.booster.best_val_loss_itr + 1)
        return torch.tensor(np.stack([law.loc, np.log(law.scale)], 1), dtype=torch.float32)


def _train_ngboost(job: Job, split: data.Split) -> tuple[nn.Module, float]:
    # NGBoost has no release for Python 3.15, and only these jobs need it.
    from ngboost import NGBRegressor

    depth, leaf = map(int, job.setting)
    tree = DecisionTreeRegressor(max_depth=depth, min_samples_leaf=leaf, random_state=job.seed)
    booster = NGBRegressor(
        Base=tree,
        n_estimators=job.steps,
        learning_rate=job.strength,
        random_state=job.seed,
        verbose=False,
    )
    arrays = [
        side[part].double().numpy()
        for part in ("train", "validation")
        for side in (split.x, split.y)
    ]
    start = time.process_time()
    booster.fit(*arrays, early_stopping_rounds=20)
    seconds = (time.process_time() - start) / len(booster.base_models)
    return nn.Sequential(_Boosted(booster), NormalHead(split.grid)), seconds
