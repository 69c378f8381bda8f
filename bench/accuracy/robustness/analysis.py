"""From the suite's per-fold results to the tables of summary.md. Fractions are in percent."""

import pandas as pd

from bench.accuracy.comparison.jobs import PEER
from bench.accuracy.robustness import datasets


def _average_folds(results: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each case and method. CRPS is in percent above the peer's."""
    keys = ["dataset", "perturbation"]
    groups = results.assign(total_error=100 * (results.total_ratio - 1).abs()).groupby(
        [*keys, "method"], sort=False, as_index=False
    )
    cases = groups.agg(
        crps=("crps", "mean"),
        coverage=("coverage", "mean"),
        total_ratio=("total_ratio", "mean"),
        max_total_error=("total_error", "max"),
        seconds=("seconds", "mean"),
    )
    peer = cases[keys].merge(cases[cases.method == PEER], how="left")
    return cases.assign(
        crps=100 * (cases.crps / peer.crps - 1),
        coverage=100 * cases.coverage,
        datasets=["unseen" if name in datasets.UNSEEN else "tuned on" for name in cases.dataset],
    )


def _summarize_cases(cases: pd.DataFrame, key: str) -> pd.DataFrame:
    return cases.groupby(["method", key], as_index=False).agg(
        cases=("crps", "size"),
        median_crps=("crps", "median"),
        covering_85_to_95=("coverage", lambda coverage: coverage.between(85, 95).sum()),
        min_coverage=("coverage", "min"),
        max_coverage=("coverage", "max"),
        totals_within_3=("max_total_error", lambda error: (error <= 3).sum()),
        seconds=("seconds", "mean"),
    )


def build_sections(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    cases = _average_folds(results)
    return {
        "Robustness: tuned-on and unseen datasets": _summarize_cases(cases, "datasets"),
        "Robustness: by perturbation": _summarize_cases(cases, "perturbation"),
        "Robustness: by case": cases,
    }
