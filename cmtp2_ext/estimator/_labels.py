"""A classifier's ``y``: labels of any type, their order, and the classes among them."""

from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from torch import Tensor

from cmtp2_ext._data.columns import Column, format_kinds, to_array
from cmtp2_ext._data.targets import Targets
from cmtp2_ext._data.vectors import read_vector

MAX_CLASSES = 256


class Labels(NamedTuple):
    values: np.ndarray  # [N], in the user's type
    ranks: np.ndarray  # in the shape of y, NaN if missing. Unordered labels rank as they sort.
    has_order: bool  # false for text, unless it is an ordered category
    is_ordered_category: bool

    def select_classes(self, targets: Targets) -> tuple[np.ndarray, np.ndarray]:
        """Return the classes of the rows in ``targets`` by rank, and each row's class index."""
        _, first_rows, indices = np.unique(
            targets.y.numpy(), return_index=True, return_inverse=True
        )
        classes = self.values[np.flatnonzero(targets.full_weight.numpy())[first_rows]]
        if len(classes) < 2:
            raise ValueError(
                f"y must have at least two classes, got one class, {classes.tolist()[0]!r}, in "
                "the rows with weight"
            )
        if len(classes) > MAX_CLASSES:
            raise ValueError(
                f"y has {len(classes)} classes, past the limit of {MAX_CLASSES}; merge classes, "
                "or use MonotoneRegressor for a count or an amount"
            )
        return classes, indices


def read_labels(y: Any) -> Labels:
    """Read the labels of a Series, an array, a tensor or a list."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    values = _to_values(y)
    if np.iscomplexobj(values):
        raise ValueError(f"Complex data not supported: y has dtype {values.dtype}")
    column, shape = read_vector("y", y)
    if len(column.kinds) > 1:
        raise ValueError(f"y mixes {format_kinds(column.kinds)}; convert its labels to one type")
    if column.kinds == {"numbers"} and not column.is_categorical:
        _check_discrete(column.to_numbers())
    ranks = column.compute_ranks()
    if ranks is None:
        ranks = _rank_sorted_labels(column, values)
    ranks = np.where(ranks < 0, np.nan, ranks).reshape(shape)
    return Labels(values, ranks, column.is_ordered or "text" not in column.kinds, column.is_ordered)


def _check_discrete(numbers: np.ndarray) -> None:
    is_invalid = np.isinf(numbers) | (numbers > np.floor(numbers))
    if is_invalid.any():
        raise ValueError(
            f"Unknown label type: y is continuous, with {numbers[is_invalid][0]} among its labels; "
            "convert them to integers or an ordered category, or use MonotoneRegressor"
        )


def _to_values(y: Any) -> np.ndarray:
    y = nw.from_native(y, allow_series=True, eager_only=True, pass_through=True)
    if isinstance(y, nw.Series | nw.DataFrame):
        y = y.to_numpy()
    return np.asarray(to_array(y) if isinstance(y, Tensor) else y).reshape(-1)


def _rank_sorted_labels(column: Column, values: np.ndarray) -> np.ndarray:
    """Return each row's rank among the sorted labels, or -1 if its label is missing."""
    levels, indices = column.factorize()
    used, first_rows = np.unique(indices, return_index=True)
    is_present = np.array([levels[index] is not None for index in used.tolist()], bool)
    ranks = np.full(len(levels), -1)
    ranks[used[is_present]] = values[first_rows[is_present]].argsort().argsort()
    return ranks[indices]
