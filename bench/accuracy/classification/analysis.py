"""From the stage's per-fold results to the tables of summary.md."""

import pandas as pd

from bench.accuracy.classification import datasets
from bench.accuracy.classification.jobs import CLASSIFIER, PEER


def build_sections(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the means over folds and over datasets. Log loss is in percent above the peer's."""
    ours, peer = (
        results[results.method == method].groupby("dataset", sort=False).mean(numeric_only=True)
        for method in (CLASSIFIER, PEER)
    )
    by_dataset = pd.DataFrame(
        {
            "datasets": ["unseen" if n in datasets.UNSEEN else "tuned on" for n in ours.index],
            "trained_on": ours.trained_on.round(),
            "classes": ours.class_count,
            "percent_positive": 100 * ours.positive_fraction,
            "log_loss": 100 * (ours.log_loss / peer.log_loss - 1),
            "peer_log_loss": peer.log_loss,
            "seconds": ours.seconds,
            "peer_seconds": peer.seconds,
        }
    ).reset_index()
    means = by_dataset.groupby("datasets", as_index=False).agg(
        count=("log_loss", "size"),
        wins=("log_loss", lambda change: (change < 0).sum()),
        log_loss=("log_loss", "mean"),
        standard_error=("log_loss", "sem"),
        median_log_loss=("log_loss", "median"),
        seconds=("seconds", "mean"),
        peer_seconds=("peer_seconds", "mean"),
    )
    return {"Classification: means over datasets": means, "Classification: by dataset": by_dataset}
