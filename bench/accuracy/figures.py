"""The study's figures."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from bench.accuracy.analysis import compute_differences
from bench.accuracy.comparison.jobs import GUARANTEE
from bench.accuracy.protocol import FEWER_VIOLATIONS, MAX_NLL_COST, RATE_FLOOR, TABLE

_PANELS = {
    "violation_rate": "violation rate, axes",
    "cdf_rise": "largest rise of H in a",
    "lower_tail_rise": "largest rise of P(Y ≤ b | A ≤ a)",
    "excess_nll": "NLL above the truth's",
}


def plot_mechanism(results: pd.DataFrame, path: Path) -> None:
    families = list(results.groupby("data", sort=False))
    figure, axes = plt.subplots(
        len(_PANELS),
        len(families),
        figsize=(3.1 * len(families) + 1, 9.5),
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    colours = {("softmax", "axis"): "C0", ("normal", "axis"): "C1", ("softmax", "lattice"): "C2"}
    handles = {}
    for (family, rows), column in zip(families, axes.T, strict=True):
        for (metric, label), ax in zip(_PANELS.items(), column, strict=True):
            means = rows.groupby(["head", "arm", "strength"])[metric].mean()
            if metric != "excess_nll":
                means = means.clip(lower=RATE_FLOOR)
                ax.set_yscale("log")
            for (head, arm), colour in colours.items():
                if (head, arm) in means.index:
                    (handles[f"{head} head, {arm} loss"],) = ax.semilogx(
                        means[head, arm], "o-", color=colour
                    )
                if arm == "axis":
                    handles[f"{head} head, no penalty"] = ax.axhline(
                        means[head, "baseline"].item(), color=colour, linestyle=":"
                    )
            ax.set_ylabel(label if family == families[0][0] else "")
        column[0].set_title(family)
        column[-1].set_xlabel("λ")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def plot_trade_off(results: pd.DataFrame, path: Path) -> None:
    figure, ax = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    arms = results.dropna(subset="nll").arm
    for arm, marker in zip(arms[arms != "baseline"].unique(), "os^Dv", strict=True):
        cost, fewer = (
            compute_differences(results, metric, arm, "baseline").groupby(TABLE).mean()
            for metric in ("nll", "violation_rate")
        )
        ax.semilogy(cost, np.exp(-fewer), marker, label=arm, alpha=0.8)
    ax.axhline(FEWER_VIOLATIONS, color="grey", linestyle=":")
    ax.axvline(MAX_NLL_COST, color="grey", linestyle=":")
    ax.set(xlabel="test NLL above the tuned baseline's", ylabel="times fewer violations along axes")
    ax.set_title("One point for each dataset and size; the target is the top left corner")
    ax.legend()
    figure.savefig(path, dpi=100)


def plot_strengths(methods: pd.DataFrame, path: Path) -> None:
    """Stage 3's penalty as λ grows, with the regressor as a line."""
    means = methods[methods.tables == "tuned on"].set_index(["method", "strength"]).sort_index()
    panels = {
        "affected_inside": "rows with a violation, %",
        "worst_sd_inside": "worst violation, in target sd",
        "crps": "CRPS above monotone LightGBM's, %",
    }
    line_styles = {
        "baseline": {"color": "0.4", "ls": ":", "label": "no penalty"},
        "balanced axis": {"color": "C1", "label": "balance_losses"},
        GUARANTEE: {"color": "C2", "label": GUARANTEE},
    }
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    for ax, (column, label) in zip(axes, panels.items(), strict=True):
        ax.semilogx(means.loc["axis", column], "o-", label="AxisTP2Loss")
        for (method, _), value in means[column].items():
            if method in line_styles:
                ax.axhline(value, **line_styles[method])
        ax.set(xlabel="λ", title=label)
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=100)
