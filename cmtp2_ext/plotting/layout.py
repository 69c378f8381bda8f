"""The creation of figures and axes."""

from collections.abc import Callable, Collection
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

MAX_COLUMN_COUNT = 3
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # A name may contain "$".
SECONDS_BY_UNIT = {"days": 86400, "hours": 3600, "minutes": 60}


def plot_panels[T](plot_item: Callable[[T, Axes], object], items: Collection[T]) -> Figure:
    """Return a new figure in which ``plot_item`` has drawn each item on its own axes."""
    axes = create_axes(len(items))
    for item, ax in zip(items, axes, strict=True):
        plot_item(item, ax)
    return get_figure(axes[0])


def create_axes(count: int) -> list[Axes]:
    """Return ``count`` axes in the rows of a new figure."""
    column_count = min(count, MAX_COLUMN_COUNT)
    row_count = -(-count // column_count)
    figure = plt.figure(figsize=(4.5 * column_count, 3.4 * row_count), layout="constrained")
    return [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def get_figure(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def set_up_numeric_axis(
    name: str, numbers: np.ndarray, kinds: Collection[str], ax: Axes
) -> np.ndarray:
    """Label the x-axis, and return the coordinates of a column's numbers (seconds, for times)."""
    unit = ""
    if "durations" in kinds or "times of day" in kinds:
        units = (item for item in SECONDS_BY_UNIT.items() if abs(numbers).max() >= 2 * item[1])
        unit, seconds = next(units, ("seconds", 1))
        numbers = numbers / seconds
    elif "numbers" not in kinds:
        unit = "UTC" if "dates with a time zone" in kinds else ""
        numbers = (numbers * 1e6).astype("M8[us]")
        ax.tick_params("x", labelrotation=30)
        plt.setp(ax.get_xticklabels(), ha="right", rotation_mode="anchor")
    ax.set_xlabel(f"{name} ({unit})" if unit else name, **LITERAL_TEXT)
    return numbers
