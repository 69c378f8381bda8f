"""Tables and a plot from the benchmark's CSV."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from bench.speed.baselines import OURS

OVERHEAD_MS = {"cpu": 0.2, "cuda": 1}  # For a peer below this, the cost of a call rules.


def _format_markdown(frame: pd.DataFrame, index: bool = True) -> str:
    def format_cell(value: object) -> str:
        if not isinstance(value, float):
            return str(value)
        return "" if np.isnan(value) else f"{value:.0f}" if value >= 1000 else f"{value:.3g}"

    return frame.map(format_cell).to_markdown(index=index, disable_numparse=True)


def _pivot_by_case(rows: pd.DataFrame, values: str) -> pd.DataFrame:
    return rows.pivot_table(values, "case", "method", sort=False, dropna=False)


def _compare_with_fastest(rows: pd.DataFrame) -> pd.DataFrame:
    ms = _pivot_by_case(rows, "ms")
    others = ms.drop(columns=OURS)
    frame = pd.DataFrame(
        {"ms": ms[OURS], "fastest peer": others.idxmin(axis=1), "its ms": others.min(axis=1)}
    )
    return frame.assign(ratio=frame["its ms"] / frame["ms"])


def _format_headline(rows: pd.DataFrame) -> list[str]:
    times = _pivot_by_case(rows, "ms").assign(
        **{"fastest peer / ours": _compare_with_fastest(rows).ratio}
    )
    if "graph_ms" in rows and rows.graph_ms.notna().any():
        times["ours in a CUDA graph"] = rows.groupby("case").graph_ms.first()
    memory = _pivot_by_case(rows, "peak_mib").assign(inputs=rows.groupby("case").input_mib.first())
    return [
        "## Time, ms",
        _format_markdown(times),
        "## Peak extra memory, MiB",
        _format_markdown(memory),
    ]


def format_one_case(rows: pd.DataFrame) -> str:
    frame = rows.set_index("method")[["ms", "peak_mib"]].sort_values("ms")
    return _format_markdown(frame.assign(**{"its time / ours": frame.ms / frame.ms[OURS]}))


def _format_draws(suite: str, rows: pd.DataFrame, overhead: float) -> list[str]:
    frame = _compare_with_fastest(rows).sort_values("ratio")
    group = pd.Series("without gradient", frame.index).where(
        frame.index.str.contains("no gradient"), "value and gradient"
    )
    group += np.where(frame["its ms"] > overhead, ", peer over", ", peer under")
    summary = frame.ratio.groupby(group + f" {overhead} ms").agg(
        cases="count", worst="min", geometric_mean=lambda r: np.exp(np.log(r).mean()), best="max"
    )
    return [
        f"## Random {suite}",
        "Fastest peer's time over ours:",
        _format_markdown(summary),
        _format_markdown(frame),
    ]


def _format_variations(rows: pd.DataFrame) -> list[str]:
    frame = rows.assign(
        **{
            "over baseline": rows.ms / rows.groupby("case").ms.transform("first"),
            "peak / inputs": rows.peak_mib / rows.input_mib,
        }
    )[["method", "ms", "over baseline", "peak / inputs"]].rename(columns={"method": "input"})
    return [
        "## Variations",
        "Each group starts with its baseline.",
        _format_markdown(frame, index=False),
    ]


def _format_entry_points(rows: pd.DataFrame) -> list[str]:
    frame = rows[rows.method == OURS].set_index("case")[["ms", "peak_mib"]]
    other = rows[rows.method != OURS].set_index("case")
    frame = frame.assign(
        beside=other.method.reindex(frame.index).fillna(""), **{"its ms": other.ms}
    )
    frame["its time / ours"] = frame["its ms"] / frame.ms
    return ["## Entry points", _format_markdown(frame)]


def _format_fit(rows: pd.DataFrame) -> list[str]:
    frame = rows.assign(seconds=rows.ms / 1e3)[["case", "method", "seconds", "test_r2"]]
    return ["## The estimator", _format_markdown(frame, index=False)]


def _format_estimator(rows: pd.DataFrame) -> list[str]:
    frame = _compare_with_fastest(rows)[["ms", "its ms", "ratio"]]
    frame.columns = ["ms", "five LightGBM models, ms", "their time / ours"]
    losses = _pivot_by_case(rows, "pinball_loss")
    frame["their pinball loss / ours"] = losses.drop(columns=OURS).iloc[:, 0] / losses[OURS]
    return ["## MonotoneRegressor beside LightGBM", _format_markdown(frame)]


def _plot_results(results: pd.DataFrame, title: str, path: Path, overhead: float) -> None:
    headline, draws = (
        results[results.suite == "headline"],
        results[results.suite.str.startswith("draws")],
    )
    if headline.empty:
        return
    panels = 1 + (not draws.empty)
    figure, axes = plt.subplots(
        1, panels, figsize=(7 * panels, 4.8), layout="constrained", squeeze=False
    )
    ax = axes[0, 0]
    for (method, rows), marker in zip(
        headline.groupby("method", sort=False), "Dosv^<>Px*", strict=False
    ):
        ax.semilogx(
            rows.ms, rows.case, marker, label=method, color="black" if method == OURS else None
        )
    ax.set(xlabel="value and gradient, ms", title=title)
    ax.invert_yaxis()
    ax.grid(alpha=0.3)
    figure.legend(loc="outside lower left", ncols=5, fontsize=8)
    if not draws.empty:
        ax, frame = axes[0, 1], _compare_with_fastest(draws)
        kind = np.where(
            frame.index.str.contains("no gradient"),
            "no gradient",
            np.where(frame.index.str.startswith("lattice"), "lattice", "chain"),
        )
        for label, rows in frame.groupby(kind):
            ax.loglog(rows["its ms"], rows.ratio, "o", label=label)
        ax.axhline(1, color="black", linewidth=1)
        ax.axhline(2, color="grey", linestyle=":")
        ax.axvline(overhead, color="grey", linestyle=":")
        ax.set(xlabel="fastest peer, ms", ylabel="its time over ours", title="random shapes")
        ax.legend()
    figure.savefig(path, dpi=110)


def write_report(csv: Path, device: str) -> str:
    """Writes the tables and the plot beside the CSV, and returns the tables."""
    results = pd.read_csv(csv)
    parts = [
        f"# Speed on {csv.stem}",
        "Written by `python -m bench.speed`; the method is in `docs/benchmark.md`.",
    ]
    sections = {
        "headline": _format_headline,
        "variations": _format_variations,
        "entry points": _format_entry_points,
        "estimator": _format_estimator,
        "fit": _format_fit,
    }
    for suite, rows in results.groupby("suite", sort=False):
        parts += (
            sections[suite](rows)
            if suite in sections
            else _format_draws(suite, rows, OVERHEAD_MS[device])
        )
    text = "\n\n".join(parts) + "\n"
    csv.with_suffix(".md").write_text(text)
    _plot_results(results, csv.stem, csv.with_suffix(".png"), OVERHEAD_MS[device])
    return text
