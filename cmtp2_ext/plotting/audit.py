"""The panel of one feature in an audit's figure."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from cmtp2_ext.inspection.feature_audit import FeatureAudit
from cmtp2_ext.inspection.formatting import format_value
from cmtp2_ext.plotting.layout import LITERAL_TEXT, set_up_numeric_axis

MAX_LEGEND_ENTRIES = 9
MAX_TICKS = 12
MAX_MARKERS = 64


def plot_feature_audit(feature: FeatureAudit, ax: Axes) -> None:
    """Draw the sweep of the feature's worst row, with its violation in red."""
    ax.set_xlabel(feature.name, **LITERAL_TEXT)
    ax.set_ylabel(f"prediction, which should {feature._verb}")
    if feature._curve is None:
        ax.set(xticks=[], yticks=[])
        ax.set_title("not checked: fewer than two values", fontsize="medium")
        return
    row_index, ranks, curves = feature._curve
    x = _set_up_x_axis(feature, ranks, ax)
    moves, kinds, worst = feature._moves, feature._outputs.kinds, feature.worst

    # A probability has other units, so it is drawn alone, and only if it is the worst move.
    output_indices = np.flatnonzero(kinds != "probability")
    if worst and kinds[output := moves.outputs[moves.severities.argmax()]] == "probability":
        output_indices = np.array([output])
        ax.set_ylabel(f"{worst.output}, which should {feature._verb}", **LITERAL_TEXT)
    band = curves[:, [index for index in output_indices if kinds[index] != "mean"]].T
    for low, high in zip(band[: len(band) // 2], band[::-1], strict=False):
        ax.fill_between(x, low, high, color="C0", alpha=0.3 / len(band), lw=0)
    shades = np.linspace(0.85, 0.1, len(output_indices)) if len(output_indices) > 1 else [0.3]
    lines = []
    for index, shade in zip(output_indices, shades, strict=True):
        style, color = ".-" if len(x) <= MAX_MARKERS else "-", colormaps["viridis"](shade)
        if kinds[index] == "mean":
            style, color = "--", (0, 0, 0, 1)
        lines += ax.plot(x, curves[:, index], style, color=color, ms=3, lw=1)

    title = "NaN in some rows" if len(feature._unchecked_rows) else "no violation"
    if worst:
        bounds = x[np.searchsorted(ranks, moves.ranks[moves.severities.argmax()])]
        ax.axvspan(*bounds, color="C3", alpha=0.12, lw=0)
        ax.plot(bounds, worst.predictions, "o-", color="C3", ms=5, lw=2)
        title = f"violation of {format_value(worst.amount)}"
    label = format_value(feature._get_label(row_index))
    ax.set_title(f"row {label}: {title}", fontsize="medium", **LITERAL_TEXT)
    if 1 < len(output_indices) <= MAX_LEGEND_ENTRIES:
        names = [feature._outputs.names[index] for index in output_indices]
        legend = ax.legend(lines, names, fontsize="x-small", reverse=True, framealpha=0.6)
        for text in legend.get_texts():
            text.set(**LITERAL_TEXT)


def _set_up_x_axis(feature: FeatureAudit, ranks: np.ndarray, ax: Axes) -> np.ndarray:
    """Return the coordinates of these ranks, and label the axis to match."""
    column, values = feature._column, feature._distinct[ranks].tolist()
    if (
        column.is_categorical
        or column.kinds & {"intervals", "times of day"}
        or isinstance(values[0], bool)
    ):
        ticks = np.linspace(0, len(ranks) - 1, min(len(ranks), MAX_TICKS)).round().astype(int)
        labels = [format_value(values[index]) for index in ticks]
        ax.set_xticks(ranks[ticks], labels, rotation=30, ha="right", **LITERAL_TEXT)
        return ranks
    if "dates with a time zone" in column.kinds:
        ax.tick_params("x", labelrotation=30)
        return np.array(values, object)
    return set_up_numeric_axis(feature.name, column.to_numbers()[ranks], column.kinds, ax)
