"""The panels of an estimator's predictions along each feature."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cmtp2_ext.plotting.layout import LITERAL_TEXT, create_axes, get_figure, set_up_numeric_axis

MISSING_LABEL = "(missing)"
MAX_HORIZONTAL_CHARACTERS = 40  # in all of a panel's tick labels
MAX_LEGEND_ENTRIES = 12
BAR_HALF_WIDTH = 0.3


class NumericAxis(NamedTuple):
    """Ascending numbers or times, in seconds, and the deciles of their column."""

    values: np.ndarray
    kinds: Collection[str]
    deciles: np.ndarray


class Effect(NamedTuple):
    """A feature's values, as numbers or labels, and the predictions at each, ``[V, K]``.

    If ``curves`` has one more row than a numeric axis has values, it is for a missing value.
    """

    name: str
    axis: NumericAxis | list[str]
    curves: np.ndarray


class EffectStyle(NamedTuple):
    """The labels of the y-axis and of the K curves.

    The first ``quantile_count`` curves are ascending quantiles, which are drawn as a fan.
    """

    y_label: str
    curve_labels: Sequence[str]
    quantile_count: int = 0


def read_axes(ax: Any, count: int) -> list[Axes] | None:
    """Return the caller's axes as a list, with one for each of ``count`` features."""
    if ax is None:
        return None
    axes = np.ravel(np.array(ax, object)).tolist()
    if not all(isinstance(item, Axes) for item in axes):
        raise TypeError(f"ax must be matplotlib Axes or an array of them, got {type(ax).__name__}")
    if len(axes) != count:
        raise ValueError(
            f"ax has {len(axes)} axes, but there are {count} features to draw; pass one for each, "
            "or select columns with features"
        )
    return axes


def plot_effects(effects: Sequence[Effect], style: EffectStyle, axes: list[Axes] | None) -> Figure:
    """Draw each effect on its axes. New axes share their y-axis, so that effects compare."""
    if axes is None:
        axes = create_axes(len(effects))
        for ax in axes[1:]:
            ax.sharey(axes[0])
    for effect, ax in zip(effects, axes, strict=True):
        ax.set_ylabel(style.y_label, **LITERAL_TEXT)
        if isinstance(effect.axis, NumericAxis):
            _plot_numeric_effect(effect.name, effect.axis, effect.curves, style, ax)
        else:
            ax.set_xlabel(effect.name, **LITERAL_TEXT)
            _plot_levels(effect.axis, effect.curves, style, ax)
    if 1 < len(style.curve_labels) <= MAX_LEGEND_ENTRIES:
        lines = [line for line in axes[0].lines if line.get_gid() == "effect"]
        legend = axes[0].legend(
            lines[-len(style.curve_labels) :],
            style.curve_labels,
            fontsize="x-small",
            reverse=True,
            framealpha=0.6,
        )
        for text in legend.get_texts():
            text.set(**LITERAL_TEXT)
    return get_figure(axes[0])


def _plot_numeric_effect(
    name: str, axis: NumericAxis, curves: np.ndarray, style: EffectStyle, ax: Axes
) -> None:
    count = len(axis.values)
    coordinates = set_up_numeric_axis(name, np.r_[axis.values, axis.deciles], axis.kinds, ax)
    _plot_curves(coordinates[:count], curves[:count], style, ax)
    ax.vlines(coordinates[count:], 0, 0.03, "k", lw=0.8, transform=ax.get_xaxis_transform())
    if "numbers" in axis.kinds:
        is_integer = bool((axis.values == axis.values.round()).all())
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=is_integer, steps=[1, 2, 2.5, 5, 10]))
    if len(curves) > count:
        inset = ax.inset_axes((1.02, 0, 0.07, 1), sharey=ax)
        inset.tick_params("y", left=False, labelleft=False)
        inset.yaxis.get_offset_text().set_visible(False)
        _plot_levels([MISSING_LABEL], curves[count:], style, inset)
        inset.tick_params("x", labelrotation=90, labelsize="small")


def _plot_levels(labels: list[str], curves: np.ndarray, style: EffectStyle, ax: Axes) -> None:
    """Draw each level as a bar. A NaN between two bars breaks the curves."""
    positions = np.arange(len(labels))
    x = (positions[:, None] + [-BAR_HALF_WIDTH, BAR_HALF_WIDTH, np.nan]).ravel()
    _plot_curves(x, curves.repeat(3, 0), style, ax)
    is_crowded = max(map(len, labels)) * len(labels) > MAX_HORIZONTAL_CHARACTERS
    layout: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    layout |= {"fontsize": "small" if len(labels) <= 12 else "x-small"}
    ax.set_xticks(positions, labels, **(layout if is_crowded else {}), **LITERAL_TEXT)
    ax.set_xlim(-0.5, len(labels) - 0.5)


def _plot_curves(x: np.ndarray, curves: np.ndarray, style: EffectStyle, ax: Axes) -> None:
    count, curve_count = style.quantile_count, curves.shape[1]
    for index in range(count // 2):
        low, high = curves[:, index], curves[:, count - 1 - index]
        ax.fill_between(x, low, high, color="C0", alpha=0.3 / (count // 2), lw=0)
    shades = np.linspace(0.85, 0.1, count or curve_count) if curve_count > 1 else np.array([0.3])
    for index, curve in enumerate(curves.T):
        is_mean = 0 < count <= index
        color = "k" if is_mean else colormaps["viridis"](shades[index])
        ax.plot(x, curve, "--" if is_mean else "-", color=color, lw=1.3, gid="effect")
