"""From the repair stage's results to the tables of summary.md. Fractions are in percent."""

import pandas as pd

from bench.accuracy.repair.jobs import UNSEEN


def build_sections(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    cases = results[["model", "dataset", "constrained", "evaluations", "seconds"]].assign(
        datasets=["unseen" if name in UNSEEN else "tuned on" for name in results.dataset],
        affected_before=100 * results.affected_before,
        affected_after=100 * results.affected_after,
        pinball_change=100 * (results.pinball_after / results.pinball_before - 1),
        retraining_change=100 * (results.retraining_ratio - 1),
    )
    summary = cases.groupby(["datasets", "model"], as_index=False).agg(
        cases=("dataset", "size"),
        affected_before=("affected_before", "mean"),
        affected_after=("affected_after", "mean"),
        mean_pinball_change=("pinball_change", "mean"),
        max_pinball_change=("pinball_change", "max"),
    )
    return {"Repair: tuned-on and unseen datasets": summary, "Repair: by dataset": cases}
