"""An estimator's ``X``: reading it, matching its columns with those of fit, and encoding it.

Only the estimators import this module, since it needs scikit-learn.
"""

import difflib
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import torch
from sklearn.utils import check_array
from torch import Tensor

from cmtp2_ext._data.columns import Column, read_column, to_array
from cmtp2_ext._data.directions import Directions
from cmtp2_ext._data.encoding import ColumnEncoder, fit_column_encoder
from cmtp2_ext._data.frames import to_frame


class Features:
    """A DataFrame of any library, or anything that scikit-learn takes as an array ``[N, d]``.

    Attributes:
        shape: ``(N, d)``.
        columns: A DataFrame's column names, or else ``None``.
    """

    def __init__(self, X: Any) -> None:
        self._data: Any
        self.columns: tuple[Hashable, ...] | None = None
        if nw.dependencies.is_pandas_dataframe(X) and len(X) == 1 and X.columns.is_unique:
            self._data = _split_row(X)
            self.columns, self.shape = tuple(self._data), (1, len(self._data))
        elif (frame := to_frame(X)) is not None:
            self._data, self.columns, self.shape = frame, tuple(frame.columns), frame.shape
        else:
            self._data = _to_checked_array(X)
            self.shape = self._data.shape
        if not all(self.shape):
            raise ValueError(f"X must have at least one row and one column, got shape {self.shape}")

    def read_column(self, key: Any, label: str, row_indices: np.ndarray | None = None) -> Column:
        """Read the column that a name identifies in a DataFrame, and an index in an array."""
        if self.columns is None:
            values = self._data[slice(None) if row_indices is None else row_indices, key]
        elif isinstance(self._data, dict):
            values = self._data[key]
        elif row_indices is None:
            values = self._data.to_native()[key]
        else:
            values = self._data.get_column(key)[row_indices].to_native()
        return read_column(values, label)


class FeatureEncoder(NamedTuple):
    """The fitted encoding of every column, and their names if ``X`` was a DataFrame."""

    columns: list[ColumnEncoder]
    names: tuple[Hashable, ...] | None

    @classmethod
    def fit_encode(
        cls, features: Features, directions: Directions, weight: Tensor
    ) -> tuple[Self, Tensor]:
        """Fit on the rows of positive ``weight``, ``[N]``, and return them encoded in float32."""
        weights = to_array(weight)
        row_indices = None if weights.all() else np.flatnonzero(weights)
        weights = weights[weights > 0]
        counts = _to_counts(weights)
        x, encoders = np.empty((len(weights), features.shape[1]), np.float32), []
        for index, key in enumerate(features.columns or range(features.shape[1])):
            column = features.read_column(
                key, f"column {directions.get_label(index)!r}", row_indices
            )
            encoders.append(encoder := fit_column_encoder(column, counts))
            if index in directions.constrained and not encoder.ordered:
                raise ValueError(
                    f"directions constrains {column.label}, whose values have no order; make it "
                    "numbers or an ordered category, as with pd.Categorical(values, levels, "
                    "ordered=True) or pl.Enum(levels)"
                )
            x[:, index] = encoder.encode(column)
        return cls(encoders, features.columns), torch.from_numpy(x)

    def encode(self, X: Any, estimator_name: str) -> Tensor:
        """Return ``X`` encoded in float64, ``[N, d]``. A DataFrame's columns match by name."""
        features = Features(X)
        x = np.empty((features.shape[0], len(self.columns)))
        for index, key in enumerate(self._match_columns(features, estimator_name)):
            encoder = self.columns[index]
            x[:, index] = encoder.encode(features.read_column(key, encoder.label))
        return torch.from_numpy(x)

    @property
    def categories(self) -> dict[int, int]:
        """The number of levels of each column that has no order, by index."""
        return {j: len(c.levels or ()) for j, c in enumerate(self.columns) if not c.ordered}

    @property
    def feature_names(self) -> np.ndarray | None:
        """scikit-learn's ``feature_names_in_``, or ``None`` unless every name is a string."""
        return np.array(self.names, object) if _are_strings(self.names) else None

    def to_state(self) -> dict[str, Any]:
        """Return plain data, under the keys that it has in the estimator's pickle."""
        return {"_columns": [column._asdict() for column in self.columns], "_names": self.names}

    @classmethod
    def pop_state(cls, state: dict[str, Any]) -> Self:
        """Remove the keys of :meth:`to_state` from a pickle's state, and return their encoder."""
        columns = [ColumnEncoder(**column) for column in state.pop("_columns")]
        return cls(columns, state.pop("_names"))

    def _match_columns(self, features: Features, estimator_name: str) -> Sequence[Hashable]:
        if self.names is not None and features.columns is not None:
            present = set(features.columns)
            if missing := [name for name in self.names if name not in present]:
                unused = {str(name).casefold(): name for name in present.difference(self.names)}
                close = difflib.get_close_matches(str(missing[0]).casefold(), unused, 1)
                hint = f"; is {missing[0]!r} now {unused[close[0]]!r}?" if close else ""
                raise ValueError(f"X lacks the columns {missing}, which it had in fit{hint}")
            return self.names
        if features.shape[1] != len(self.columns):
            raise ValueError(
                f"X has {features.shape[1]} features, but {estimator_name} is expecting "
                f"{len(self.columns)} features as input"
            )
        # Users filter these two warnings by scikit-learn's wording.
        if _are_strings(self.names):
            warnings.warn(
                f"X does not have valid feature names, but {estimator_name} was fitted with "
                "feature names",
                stacklevel=5,
            )
        elif _are_strings(features.columns):
            warnings.warn(
                f"X has feature names, but {estimator_name} was fitted without feature names",
                stacklevel=5,
            )
        return features.columns or range(features.shape[1])


def _are_strings(names: tuple[Hashable, ...] | None) -> bool:
    return names is not None and all(isinstance(name, str) for name in names)


def _split_row(X: Any) -> dict[Hashable, np.ndarray]:
    """Return the columns of a one-row pandas frame, several times faster than by its Series.

    They lose a categorical dtype, which only a fit needs, and a fit has at least two rows.
    """
    columns = zip(X.columns.tolist(), X.to_numpy(object).T, X.dtypes.tolist(), strict=True)
    return {
        name: values.astype(dtype) if isinstance(dtype, np.dtype) and dtype.kind == "f" else values
        for name, values, dtype in columns
    }


def _to_checked_array(X: Any) -> np.ndarray:
    if isinstance(X, list | tuple):  # NumPy would turn the numbers beside a string into text.
        X = np.array(X, object)
    elif isinstance(X, Tensor):
        X = to_array(X)
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    return X if isinstance(X, np.ma.MaskedArray) else array


def _to_counts(weights: np.ndarray) -> np.ndarray | None:
    """Return weights as row counts, or ``None`` if each is 1.

    Small weights, such as those that sum to 1, are scaled up to Kish's effective sample size.
    """
    relative = weights / weights.max()
    counts = np.maximum(weights, relative * (relative.sum() / (relative @ relative)))
    return None if (counts == 1).all() else counts
