"""What Stage 3 runs."""

import itertools

import pandas as pd

from bench.accuracy.comparison import datasets
from bench.accuracy.comparison.jobs import (
    BALANCED_RATIOS,
    COX,
    FREE,
    GUARANTEE,
    PEER,
    QUANTILE,
    ForecasterJob,
    Job,
)
from bench.accuracy.protocol import FULL, Run, Scale
from examples import demand

TINY_DATASETS = ["Auto", "Credit", "rotterdam"]
SHARED_FOLDS = 3  # Every method runs on these. The estimator and its peer run on all five.
TIMED = [("ames", 2000), ("diamonds", 2000), ("CPS1988", 2000), ("flights", 200_000)]
ROUGHNESS = (1, 10, 100)
LAMBDAS = (30, 300, 3000, 10_000)
FIXED_WEIGHTS = (300, 10_000)  # the λ that are compared with balance_losses
PENALTIES = [("axis", strength) for strength in LAMBDAS]
PENALTIES += [("axis with span", 300), ("minors", 300), ("hinge", 1000), ("balanced axis", 1)]


def _list_splits(scale: Scale) -> tuple[list[str], range]:
    """Return the datasets' names, and the folds."""
    if scale == FULL:
        return [*datasets.STUDY, *datasets.UNSEEN], range(datasets.FOLD_COUNT)
    return TINY_DATASETS, range(1)


def run_baselines(run: Run, scale: Scale) -> pd.DataFrame:
    """The MLP with no penalty, at the roughness of its best validation NLL on each split."""
    names, folds = _list_splits(scale)
    uncensored = [name for name in names if not datasets.DATASETS[name].event]
    splits = itertools.product(uncensored, folds[:SHARED_FOLDS])
    trials = [
        Job(*split, "baseline", steps=scale.steps, roughness=roughness)
        for split, roughness in itertools.product(splits, ROUGHNESS[: scale.trials])
    ]
    candidates = run("roughness", trials)
    return candidates.loc[candidates.groupby(["table", "fold"]).validation_nll.idxmin()]


def run_methods(run: Run, scale: Scale) -> pd.DataFrame:
    full, (names, folds) = scale == FULL, _list_splits(scale)
    steps = None if full else scale.steps
    censored = [name for name in names if datasets.DATASETS[name].event]
    baseline_results = run_baselines(run, scale)
    timed = itertools.product(TIMED[::-1] * full, folds[:SHARED_FOLDS], (PEER, GUARANTEE))
    jobs = [Job(name, fold, method, rows) for (name, rows), fold, method in timed]
    for name, fold in itertools.product(names, folds):
        others = [COX] if name in censored else [PEER, *[FREE, QUANTILE] * (fold < SHARED_FOLDS)]
        jobs += [Job(name, fold, method, steps=steps) for method in (GUARANTEE, *others)]
    for best, (arm, strength) in itertools.product(baseline_results.itertuples(), PENALTIES):
        jobs.append(Job(best.table, best.fold, arm, None, scale.steps, strength, best.roughness))
    return pd.concat([baseline_results, run("methods", jobs)], ignore_index=True)


def run_forecaster(run: Run, scale: Scale) -> pd.DataFrame:
    seeds, steps = range(scale.synthetic_seeds), min(scale.steps, demand.STEPS)
    pairs = itertools.product(seeds, (0, *FIXED_WEIGHTS[: scale.trials], *BALANCED_RATIOS))
    return run("forecaster", [ForecasterJob(*pair, steps) for pair in pairs])
