"""From the per-seed results of Stages 1 and 2 to the tables of summary.md."""

import numpy as np
import pandas as pd
from scipy import stats

from bench.accuracy.protocol import PRIMARY, RATE_FLOOR, TABLE

METRICS = [
    "nll",
    "crps",
    "calibration_error",
    "crossing_rate",
    "violation_rate",
    "lattice_violation_rate",
    "coverage_05",
    "coverage_95",
    "tail_error",
    "step_ms",
]


def compute_differences(results: pd.DataFrame, metric: str, arm: str, other: str) -> pd.Series:
    """Paired by table and seed. Rates are compared as logarithms."""
    values = results.set_index(["arm", *TABLE, "seed"])[metric]
    if metric.endswith("_rate"):
        values = np.log(values + RATE_FLOOR)
    return values[arm] - values[other]


def compute_interval(sample: pd.Series) -> tuple[float, float, float]:
    """The mean, and Student's 95% interval for it."""
    half = stats.t.ppf(0.975, len(sample) - 1) * sample.sem()
    return sample.mean(), sample.mean() - half, sample.mean() + half


def _format_effect(sample: pd.Series, metric: str) -> str:
    if sample.isna().all():
        return ""
    if metric.endswith("_rate"):
        mean, high, low = np.exp(-np.array(compute_interval(sample)))
        return f"{mean:.3g}x fewer ({low:.3g} to {high:.3g})"
    return "{:+.4f} ({:+.4f} to {:+.4f})".format(*compute_interval(sample))


def correct_holm(p: pd.Series) -> pd.Series:
    ordered = p.sort_values()
    return (ordered * np.arange(len(p), 0, -1)).cummax().clip(upper=1).reindex(p.index)


def compare_primary(results: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for metric, arm, other in PRIMARY:
        by_seed = compute_differences(results, metric, arm, other).groupby("seed").mean()
        test = stats.permutation_test(
            (by_seed,), np.mean, permutation_type="samples", n_resamples=np.inf
        )
        rows.append(
            {
                "metric": metric,
                "comparison": f"{arm} against {other}",
                "effect (95% interval)": _format_effect(by_seed, metric),
                "mean / sd": by_seed.mean() / by_seed.std() if by_seed.std() else np.nan,
                "p": test.pvalue,
            }
        )
    table = pd.DataFrame(rows)
    return table.assign(**{"p, Holm": correct_holm(table.p)})


def compare_with_baseline(results: pd.DataFrame, arm: str) -> pd.DataFrame:
    """For each table, and then for the mean over tables."""
    columns = {}
    for metric in ("violation_rate", "crossing_rate", "nll"):
        paired = compute_differences(results, metric, arm, "baseline")
        cells = {
            f"{name}, {rows}": _format_effect(group, metric)
            for (name, rows), group in paired.groupby(TABLE)
        }
        columns[metric] = cells | {"all": _format_effect(paired.groupby("seed").mean(), metric)}
    return pd.DataFrame(columns).reset_index(names="table, training rows")


def build_sections(mechanism: pd.DataFrame, results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    def average(frame: pd.DataFrame, keys: list[str], columns: list[str]) -> pd.DataFrame:
        return frame.groupby(keys, sort=False)[columns].mean().reset_index()

    stage_one = [
        "excess_nll",
        "crps",
        "violation_rate",
        "lattice_violation_rate",
        "cdf_rise",
        "lower_tail_rise",
    ]
    return {
        "Stage 2: the tested comparisons": compare_primary(results),
        "Stage 2: means over all tables and seeds": average(results, ["arm", "strength"], METRICS),
        **{
            f"Stage 2: {arm} against the baseline": compare_with_baseline(results, arm)
            for arm in results.arm.unique()
            if arm != "baseline"
        },
        "Stage 2: means by table": average(results, [*TABLE, "arm"], METRICS),
        "Stage 1": average(mechanism, ["data", "head", "arm", "strength"], stage_one),
    }


def format_markdown(tables: dict[str, pd.DataFrame]) -> str:
    parts = [
        "# Results of the study",
        "Written by `python -m bench.accuracy`; the method is in `docs/evidence.md`.",
    ]
    for title, table in tables.items():
        parts += [f"## {title}", table.to_markdown(index=False, floatfmt=".4g")]
    return "\n\n".join(parts) + "\n"
