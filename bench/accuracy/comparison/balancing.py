"""``balance_losses`` beside fixed weights and a balanced hinge, each against no penalty.

Its defaults were chosen on ``STUDY`` and ``TUNING``, and never on ``UNSEEN``.
"""

import itertools

import pandas as pd

from bench.accuracy.comparison import datasets
from bench.accuracy.comparison.jobs import Job
from bench.accuracy.comparison.protocol import FIXED_WEIGHTS, run_baselines
from bench.accuracy.protocol import Run, Scale

ARMS = [*(("axis", x) for x in FIXED_WEIGHTS), ("balanced axis", 1), ("balanced hinge", 1)]
# A transformer's step costs several of the MLP's, so it gets fewer steps and splits.
TRANSFORMER_STEPS, TRANSFORMER_FOLDS = 500, 1
GROUP = ["architecture", "tables", "method", "strength"]


def list_jobs(baselines: pd.DataFrame, scale: Scale) -> list[Job]:
    """Both networks take the roughness that the MLP's validation rows chose."""
    jobs, arms = [], [("baseline", 1), *ARMS]
    for best, (arm, strength) in itertools.product(baselines.itertuples(), arms):
        split = best.table, best.fold, arm, None
        is_unseen = best.table in datasets.UNSEEN
        if is_unseen or arm != "balanced hinge":
            jobs.append(Job(*split, scale.steps, strength, best.roughness))
        if is_unseen and best.fold < TRANSFORMER_FOLDS:
            steps = min(scale.steps, TRANSFORMER_STEPS)
            jobs.append(Job(*split, steps, strength, best.roughness, "transformer"))
    return jobs


def run_balancing(run: Run, scale: Scale) -> pd.DataFrame:
    return run("balancing", list_jobs(run_baselines(run, scale), scale))


def build_sections(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Rows affected, and CRPS above that of the same network with no penalty, in percent."""
    keys = ["architecture", "table", "fold"]
    baseline = results[keys].merge(results[results.method == "baseline"], how="left")
    results = results.assign(
        tables=["unseen" if name in datasets.UNSEEN else "tuned on" for name in results.table],
        affected=100 * results.affected_inside,
        crps=100 * (results.crps / baseline.crps - 1),
    )
    means = results.groupby(GROUP).agg(
        fits=("crps", "size"),
        affected=("affected", "mean"),
        crps=("crps", "mean"),
        crps_standard_error=("crps", "sem"),
    )
    balanced = results[results.method == "balanced axis"]
    by_dataset = balanced.groupby([*GROUP[:2], "table"])[["affected", "crps"]].mean()
    return {
        "Balancing: means over datasets": means.reset_index(),
        "Balancing: balance_losses with AxisTP2Loss, by dataset": by_dataset.reset_index(),
    }
