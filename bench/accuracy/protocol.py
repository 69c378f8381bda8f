"""What the study runs, how it tunes, and which comparisons it tests."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from bench.accuracy.data import DATASETS, FAMILIES
from bench.accuracy.training import Job

# The primary comparisons: (metric, arm, other arm). Each seed gives one difference, the mean over
# all tables and sizes, with rates on a log scale. Holm's correction covers the six. Every other
# figure is descriptive.
PRIMARY = [
    ("violation_rate", "axis", "baseline"),
    ("crossing_rate", "axis", "baseline"),
    ("nll", "axis", "baseline"),
    ("tail_error", "axis", "baseline"),
    ("violation_rate", "axis", "minors"),
    ("violation_rate", "axis", "hinge"),
]
RATE_FLOOR = 1e-6  # added before a logarithm, since a rate can be 0
FEWER_VIOLATIONS, MAX_NLL_COST = 20, 0.01  # the product's target

# Every arm has 14 trials for each table's setting, which the networks share, and then 4 for a
# strength that all tables share.
NETWORK_SETTINGS = list(itertools.product([0.01, 0.3], [0.1, 0.3, 1, 3, 10, 30, 100]))
NGBOOST_SETTINGS = list(itertools.product([2, 4], [1, 3, 5, 10, 20, 40, 80]))
STRENGTHS = {
    "baseline": [1, 0.5, 1.5, 2],
    "axis": [30, 100, 300, 1000],
    "lattice": [0.1, 1, 10, 100],
    "sampled": [0.01, 0.1, 1, 10],
    "minors": [30, 100, 300, 1000],
    "hinge": [10, 100, 1000, 10000],
    "ngboost": [0.1, 0.02, 0.05, 0.2],
}
LAMBDAS = [0.01, 0.1, 1, 10, 100, 1000]
TUNING_SEED = 100
TABLE = ["data", "rows"]

Run = Callable[[str, Iterable[Any]], pd.DataFrame]  # from a label and jobs to their results


@dataclass(frozen=True)
class Scale:
    tables: tuple[tuple[str, int], ...]
    families: tuple[str, ...]
    seeds: int
    synthetic_seeds: int
    steps: int
    trials: int | None  # keeps only the first few of each list of candidates


FULL = Scale(
    tuple((name, rows) for name, table in DATASETS.items() for rows in table.train_rows),
    tuple(FAMILIES),
    seeds=8,
    synthetic_seeds=4,
    steps=1500,
    trials=None,
)
TINY = Scale((("Auto", 200),), ("widening",), seeds=2, synthetic_seeds=1, steps=3, trials=1)


def run_mechanism(run: Run, scale: Scale) -> pd.DataFrame:
    """Stage 1: λ swept on synthetic data, with no tuning."""
    jobs = []
    for family, head, seed in itertools.product(
        scale.families, ("softmax", "normal"), range(scale.synthetic_seeds)
    ):
        penalised = ["axis"] + ["lattice"] * (FAMILIES[family][0] > 1 and head == "softmax")
        arms = [("baseline", 1), *itertools.product(penalised, LAMBDAS[: scale.trials])]
        jobs += [
            Job(family, 300, seed, arm, (0.01, 3), strength, scale.steps * 2 // 3, "test", head)
            for arm, strength in arms
        ]
    return run("mechanism", jobs)


def _choose_strength(trials: pd.DataFrame, baseline: pd.DataFrame) -> float:
    """Among the λ that cost little NLL, the least that reaches the target on every table.

    Failing that, the one that comes nearest; and if all cost too much, the cheapest.
    """
    paired = trials.merge(baseline, on=TABLE, suffixes=("", "_baseline"))
    cost = (paired.nll - paired.nll_baseline).groupby(paired.strength).mean()
    fewer = (paired.violation_rate_baseline + RATE_FLOOR) / (paired.violation_rate + RATE_FLOOR)
    reached = (
        fewer.groupby(paired.strength).min().clip(upper=FEWER_VIOLATIONS)[cost <= MAX_NLL_COST]
    )
    return float(cost.idxmin() if reached.empty else reached.idxmax())


def run_datasets(run: Run, scale: Scale) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Stage 2: the tuning trials, on validation rows and one seed, and the test results."""
    first = run(
        "settings",
        [
            Job(*table, TUNING_SEED, arm, setting, STRENGTHS[arm][0], scale.steps, "validation")
            for table in scale.tables
            for arm, settings in (("baseline", NETWORK_SETTINGS), ("ngboost", NGBOOST_SETTINGS))
            for setting in settings[: scale.trials]
        ],
    )
    best = first.loc[first.groupby([*TABLE, "arm"]).nll.idxmin()].set_index([*TABLE, "arm"]).setting

    def list_jobs(strengths: dict[str, list[float]], seeds: Iterable[int], part: str) -> list[Job]:
        return [
            Job(
                *table,
                seed,
                arm,
                best[*table, arm if arm == "ngboost" else "baseline"],
                strength,
                scale.steps,
                part,
            )
            for seed, table, arm in itertools.product(seeds, scale.tables, strengths)
            for strength in strengths[arm][: scale.trials]
        ]

    second = run("strengths", list_jobs(STRENGTHS, [TUNING_SEED], "validation"))
    by_arm = dict(list(second.groupby("arm")))
    chosen = {
        arm: float(by_arm[arm].groupby("strength").nll.mean().idxmin())
        for arm in ("baseline", "ngboost")
    }
    baseline = by_arm["baseline"][by_arm["baseline"].strength == chosen["baseline"]]
    strengths = {
        arm: [chosen.get(arm) or _choose_strength(by_arm[arm], baseline)] for arm in STRENGTHS
    }
    results = run("test", list_jobs(strengths, range(scale.seeds), "test"))
    # A normal puts almost no mass on a spike's narrow bin, so its NLL compares only with its own.
    return pd.concat([first, second]), results.assign(
        nll=results.nll.where(results.arm != "ngboost")
    )
