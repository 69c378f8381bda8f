"""From the per-split results of Stage 3 to the tables of summary.md. Shares are in percent."""

import pandas as pd

from bench.accuracy.comparison import datasets
from bench.accuracy.comparison.jobs import GUARANTEE, PEER
from bench.accuracy.comparison.protocol import SHARED_FOLDS

FRACTIONS = ["affected_inside", "affected_beyond", "large_inside", "large_beyond", "coverage"]
WORST = ["worst_sd_inside", "worst_sd_beyond", "worst_inside", "worst_beyond"]


def _average_by_dataset(results: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Means over the folds, but the greatest of their worst moves. CRPS is above the peer's."""
    ways = dict.fromkeys([*FRACTIONS, "crps", "seconds"], "mean") | dict.fromkeys(WORST, "max")
    table = results.groupby([*keys, "method", "strength"], sort=False).agg(ways).reset_index()
    peer = table[keys].merge(table[table.method == PEER], how="left")
    table[FRACTIONS] *= 100
    return table.assign(crps=100 * (table.crps / peer.crps - 1), peer_crps=peer.crps).assign(
        tables=["unseen" if name in datasets.UNSEEN else "tuned on" for name in table.table]
    )


def _select_scored(results: pd.DataFrame) -> pd.DataFrame:
    return results[results.rows.isna() & results.brier.isna()]


def _average_shared_folds(results: pd.DataFrame) -> pd.DataFrame:
    return _average_by_dataset(_select_scored(results[results.fold < SHARED_FOLDS]), ["table"])


def average_by_method(results: pd.DataFrame) -> pd.DataFrame:
    """Each of these is a mean over tables."""
    groups = _average_shared_folds(results).groupby(["tables", "method", "strength"])
    return groups[[*FRACTIONS, *WORST[:2], "crps", "seconds"]].mean().reset_index()


def build_sections(results: pd.DataFrame, forecaster: pd.DataFrame) -> dict[str, pd.DataFrame]:
    pair = results[results.method.isin([GUARANTEE, PEER])]
    headline = _average_by_dataset(_select_scored(pair), ["table"]).sort_values(
        ["method", "tables"]
    )
    brief = ["method", "crps", "peer_crps", "coverage", "affected_beyond", "seconds"]
    timed = _average_by_dataset(pair[pair.rows.notna()], ["table", "rows"])
    censored = results.pivot_table("brier", ["table", "method"], "fold")
    return {
        "Stage 3: means over tables": average_by_method(results),
        "Stage 3: the estimator and its peer, on five folds": headline[["tables", "table", *brief]],
        "Stage 3: time to fit": timed[["table", "rows", *brief]],
        "Stage 3: Brier score by fold": censored.assign(mean=censored.mean(axis=1)).reset_index(),
        "Stage 3: the forecaster": forecaster.assign(affected=100 * forecaster.affected)
        .groupby("strength", as_index=False, sort=False)
        .agg({"nll": "mean", "affected": "mean", "worst": "max", "seconds": "mean"}),
        "Stage 3: by table": _average_shared_folds(results)
        .drop(columns="peer_crps")
        .sort_values("table"),
    }
