"""An estimator's per-row arguments: ``y``, ``sample_weight``, ``event`` and ``groups``.

Only the estimators import this module, since it needs scikit-learn.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.utils import column_or_1d
from torch import Tensor

from cmtp2_ext._data.vectors import read_numbers, read_vector, to_event_mask


class Targets(NamedTuple):
    """The checked arguments in the ``n`` rows of positive weight."""

    y: Tensor  # [n] float64
    weight: Tensor  # [n] float64
    event: Tensor | None  # [n] bool
    groups: Tensor | None  # [n] int64 codes from 0
    full_weight: Tensor  # [N] float64, with the rows of weight 0


def read_targets(
    row_count: int,
    y: Any,
    sample_weight: Any = None,
    event: Any = None,
    groups: Any = None,
    *,
    allow_single_row: bool = False,
) -> Targets:
    """Read and check the arguments. A row of weight 0 is left out, whatever else it holds."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    targets = read_per_row("y", y, row_count)
    weight = torch.ones_like(targets)
    if sample_weight is not None:
        weight = read_per_row("sample_weight", sample_weight, row_count)
        if not (is_valid := (weight >= 0) & weight.isfinite()).all():
            raise ValueError(
                f"sample_weight must be finite and at least 0, got {weight[~is_valid][0]}"
            )
        if not weight.any():
            raise ValueError("sample_weight must be above zero in some rows, got only zeros")
    mask = weight > 0
    if mask.sum() < 2 and not allow_single_row:
        raise ValueError("X must have at least two rows with weight, got 1 sample")
    if (is_invalid := mask & ~targets.isfinite()).any():
        raise ValueError(
            "y must be finite, but holds NaN or infinity, first in row "
            f"{int(is_invalid.nonzero()[0])}; drop such rows, or give them a sample_weight of 0"
        )
    return Targets(
        targets[mask],
        weight[mask],
        None if event is None else to_event_mask(read_per_row("event", event, row_count)[mask]),
        None if groups is None else _read_groups(groups, mask),
        weight,
    )


def read_per_row(name: str, values: Any, row_count: int) -> Tensor:
    """Return one number for each row, as float64 ``[N]``."""
    array = read_numbers(name, values)
    _check_shape(name, array.shape, row_count)
    return torch.from_numpy(np.array(column_or_1d(array.astype(float), warn=name == "y")))


def _read_groups(groups: Any, mask: Tensor) -> Tensor:
    """Return codes in order of first appearance, so that the labels' type does not matter."""
    column, shape = read_vector("groups", groups)
    _check_shape("groups", shape, len(mask))
    labels, indices = column.factorize()
    if None in labels and (is_missing := mask.numpy() & (indices == labels.index(None))).any():
        raise ValueError(
            f"groups must have a label in every row, but row {is_missing.argmax()} has a missing "
            "value; give such rows a label"
        )
    _, first_rows, codes = np.unique(indices[mask.numpy()], return_index=True, return_inverse=True)
    return torch.from_numpy(first_rows.argsort().argsort()[codes])


def _check_shape(name: str, shape: tuple[int, ...], row_count: int) -> None:
    if shape not in ((row_count,), (row_count, 1)):
        raise ValueError(
            f"{name} must have one value for each of the {row_count} rows of X, got shape {shape}"
        )
