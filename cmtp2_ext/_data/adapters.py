"""Copies of a user's rows with some columns replaced, in the same library and dtypes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._data.columns import Column, read_column, to_array
from cmtp2_ext._data.frames import to_frame

MAX_CELLS_PER_BATCH = 2**23


class ArrayAdapter:
    """An array ``[N, d]``. In every adapter, a *series* is a column in the library's own type.

    Attributes:
        columns: A DataFrame's column names, or else ``None``.
    """

    columns: tuple[Hashable, ...] | None = None

    def __init__(self, X: Any) -> None:
        self.X, self.shape = X, tuple(X.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def limit_batch_size(self, batch_size: int) -> int:
        """Return ``batch_size``, reduced so that copies of wide rows stay in bounded memory."""
        return min(batch_size, max(MAX_CELLS_PER_BATCH // self.shape[1], 1))

    def get_row_labels(self) -> Any:
        return np.arange(len(self))

    def select_rows(self, indices: np.ndarray) -> "ArrayAdapter":
        return create_adapter(self.replace(indices, {}))

    def select_columns(self, indices: Sequence[int]) -> "ArrayAdapter":
        return type(self)(self.X[:, indices])

    def get_series(self, index: int) -> Any:
        return self.X[:, index]

    def get_numpy_dtype(self, series: Any) -> np.dtype | None:
        return series.dtype

    def read(self, series: Any, label: str) -> Column:
        return read_column(series, label)

    def append(self, series: Any, values: np.ndarray) -> Any:
        """Return ``series`` and then ``values``, in the dtype of ``series``."""
        concatenate = np.ma.concatenate if np.ma.isMaskedArray(series) else np.concatenate
        return concatenate([series, values.astype(series.dtype)])

    def promote(self, series: Any, dtype: np.dtype) -> Any:
        """Return a numeric ``series`` in a dtype that also holds the values of ``dtype``."""
        return series.astype(np.result_type(self.get_numpy_dtype(series), dtype))

    def take(self, series: Any, indices: np.ndarray) -> Any:
        return series[indices]

    def to_display_array(self, series: Any) -> Any:
        """Return a NumPy or pandas array, whose ``tolist`` gives the values for a report."""
        if series.dtype.kind in "mM" and np.datetime_data(series.dtype)[0] == "ns":
            return series.astype(f"{series.dtype.kind}8[us]")  # tolist would give integers.
        return np.asarray(series)

    def to_plain_array(self, series: Any) -> np.ndarray:
        """Return a series with no missing value as a NumPy array that ``append`` accepts."""
        values = self.to_display_array(series)
        if isinstance(values, np.ndarray):
            return values
        dtype = self.get_numpy_dtype(series)
        return np.fromiter(values, dtype if dtype is not None and dtype.kind in "biuf" else object)

    def replace(self, row_indices: np.ndarray, series_by_index: Mapping[int, Any]) -> Any:
        """Return copies of some rows, with each series as their column of that index."""
        X = self.X[row_indices]  # np.take would first copy a whole array that is not contiguous.
        for index, series in series_by_index.items():
            X = X.astype(np.promote_types(X.dtype, series.dtype), copy=False)
            X[:, index] = series
        return X


class TensorAdapter(ArrayAdapter):
    def __init__(self, X: Tensor) -> None:
        super().__init__(X.detach())

    def get_numpy_dtype(self, series: Tensor) -> np.dtype:
        return to_array(series[:0]).dtype

    def read(self, series: Tensor, label: str) -> Column:
        return read_column(to_array(series), label)

    def append(self, series: Tensor, values: np.ndarray) -> Tensor:
        return torch.cat([series, torch.tensor(values, dtype=series.dtype, device=series.device)])

    def promote(self, series: Tensor, dtype: np.dtype) -> Tensor:
        return series.to(torch.promote_types(series.dtype, getattr(torch, dtype.name)))

    def take(self, series: Tensor, indices: np.ndarray) -> Tensor:
        return series.index_select(0, torch.from_numpy(indices).to(series.device))

    def to_display_array(self, series: Tensor) -> np.ndarray:
        return to_array(series)

    def replace(self, row_indices: np.ndarray, series_by_index: Mapping[int, Tensor]) -> Tensor:
        X = self.take(self.X, row_indices)
        for index, series in series_by_index.items():
            X = X.to(torch.promote_types(X.dtype, series.dtype))
            X[:, index] = series
        return X


class FrameAdapter(ArrayAdapter):
    """A narwhals frame of polars or Arrow."""

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        super().__init__(frame)
        self.columns = tuple(frame.columns)

    def get_numpy_dtype(self, series: Any) -> np.dtype | None:
        return series.head(0).to_numpy().dtype if series.dtype.is_numeric() else None

    def read(self, series: Any, label: str) -> Column:
        return read_column(series.to_native(), label)

    def append(self, series: Any, values: np.ndarray) -> Any:
        # A narwhals dtype omits the index type and the order flag of an Arrow dictionary.
        native, library = series.to_native(), nw.get_native_namespace(series)
        if series.implementation.is_pyarrow():
            new_values = library.array(values.tolist(), native.type)
            native = library.chunked_array([*native.chunks, new_values]).combine_chunks()
            native = library.chunked_array([native])
        else:
            try:
                native = library.concat(
                    [native, library.Series(values.tolist()).cast(native.dtype)]
                )
            except library.exceptions.InvalidOperationError as error:
                raise ValueError(str(error)) from None
        return nw.from_native(native, series_only=True).alias(series.name)

    def promote(self, series: Any, dtype: np.dtype) -> Any:
        return series.cast(nw.Float64 if dtype.kind == "f" else nw.Int64)

    def to_display_array(self, series: Any) -> np.ndarray:
        return (
            series.to_numpy() if series.dtype.is_numeric() else np.array(series.to_list(), object)
        )

    def replace(self, row_indices: np.ndarray, series_by_index: Mapping[int, Any]) -> Any:
        return self.X[row_indices].with_columns(*series_by_index.values()).to_native()


class PandasAdapter(ArrayAdapter):
    """narwhals hides the index, whose labels the copies of a row and the reports keep."""

    def __init__(self, X: Any) -> None:
        super().__init__(X)
        self.columns = tuple(X.columns.tolist())

    def select_columns(self, indices: Sequence[int]) -> ArrayAdapter:
        return PandasAdapter(self.X.iloc[:, indices])

    def get_row_labels(self) -> Any:
        return self.X.index

    def get_series(self, index: int) -> Any:
        return self.X.iloc[:, index]

    def get_numpy_dtype(self, series: Any) -> np.dtype | None:
        dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
        return dtype if isinstance(dtype, np.dtype) else None

    def append(self, series: Any, values: np.ndarray) -> Any:
        import pandas as pd

        if (dtype := self.get_numpy_dtype(series)) is not None and dtype.kind in "biuf":
            values = values.astype(dtype)
            if series.dtype == dtype:  # pd.concat takes four times as long for a few rows.
                return pd.Series(np.concatenate([series.to_numpy(), values]), copy=False)
        elif series.dtype == "category" and (unknown := set(values) - set(series.dtype.categories)):
            raise ValueError(f"{min(unknown)!r} is not among its categories")
        return pd.concat([series, pd.Series(values, dtype=series.dtype)])

    def promote(self, series: Any, dtype: np.dtype) -> Any:
        return super().promote(series, np.dtype(float) if series.hasnans else dtype)

    def take(self, series: Any, indices: np.ndarray) -> Any:
        return type(series)(series.array.take(indices), dtype=series.dtype, copy=False)

    def to_display_array(self, series: Any) -> Any:
        is_numeric = isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM"
        return series.to_numpy() if is_numeric else series.array

    def replace(self, row_indices: np.ndarray, series_by_index: Mapping[int, Any]) -> Any:
        X = self.X.take(row_indices)
        for index, series in series_by_index.items():
            X.isetitem(index, series.set_axis(X.index))
        return X


def create_adapter(X: Any) -> ArrayAdapter:
    if isinstance(X, Tensor):
        return TensorAdapter(X)
    if isinstance(X, np.ndarray):
        return ArrayAdapter(X)
    if (frame := to_frame(X)) is None:
        raise TypeError(
            "X must be a tensor, a NumPy array, a pandas or polars DataFrame or an Arrow Table, "
            f"got {type(X).__module__}.{type(X).__name__}; convert it, and convert it back inside "
            "predict"
        )
    return PandasAdapter(X) if frame.implementation.is_pandas() else FrameAdapter(frame)
