"""The conversion of a model's predictions to float64, and back to the form that it gives."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext import metrics
from cmtp2_ext._data.adapters import ArrayAdapter, PandasAdapter, create_adapter
from cmtp2_ext._data.frames import to_frame
from cmtp2_ext.distributions.parameters import get_dtype, widen_parameters
from cmtp2_ext.inspection.predictions import read_predictions


class OutputFormat(NamedTuple):
    """The fields are plain data, and their names are part of the stored format.

    Attributes:
        library: "numpy", "torch", or the module of a DataFrame.
        dtype: The name of a floating-point dtype in NumPy, or else in torch.
        shape: The shape of one row's prediction.
        columns: A DataFrame's column names, or else ``None``.
        levels: The quantile levels that represent a distribution.
    """

    library: str
    dtype: str
    shape: tuple[int, ...]
    columns: tuple[Hashable, ...] | None
    levels: tuple[float, ...]

    @classmethod
    def infer(cls, result: Any, row_count: int, levels: Sequence[float]) -> Self:
        """Return the format of ``result``, which ``predict`` gave for ``row_count`` rows."""
        array, _ = read_predictions(_to_quantiles(result, levels), row_count)
        library, columns = "numpy", None
        dtype = array.dtype.name if array.dtype.kind == "f" else "float64"
        if isinstance(result, Tensor | Distribution):
            library = "torch"
            torch_dtype = result.dtype if isinstance(result, Tensor) else get_dtype(result)
            if torch_dtype.is_floating_point:
                dtype = str(torch_dtype).removeprefix("torch.")
        elif (frame := to_frame(result)) is not None:
            library, columns = str(frame.implementation), create_adapter(result).columns
        return cls(library, dtype, array.shape[1:], columns, tuple(map(float, levels)))

    def read(self, result: Any, row_count: int) -> np.ndarray:
        """Return the predictions as float64 ``[N, Q]``."""
        _, values = read_predictions(_to_quantiles(result, self.levels), row_count)
        if values.shape[1:] != self.shape:
            raise ValueError(
                f"predict must give the same shape for every row, but gave {list(self.shape)} "
                f"and then {list(values.shape[1:])}"
            )
        return values.reshape(row_count, -1)

    def restore(self, values: np.ndarray, adapter: ArrayAdapter) -> Any:
        """Return float64 ``[N, Q]`` in this format, for the rows of ``adapter``."""
        values = values.reshape(len(values), *self.shape)
        if self.library == "torch":
            device = adapter.X.device if isinstance(adapter.X, Tensor) else "cpu"
            return torch.from_numpy(values).to(getattr(torch, self.dtype)).to(device)
        values = values.astype(self.dtype, copy=False)
        if self.columns is None:
            return values
        if self.library == "pandas":
            import pandas as pd

            index = adapter.get_row_labels() if isinstance(adapter, PandasAdapter) else None
            return pd.DataFrame(values, index, list(self.columns))
        backend: Any = self.library
        return nw.from_numpy(values, list(map(str, self.columns)), backend=backend).to_native()


def _to_quantiles(result: Any, levels: Sequence[float]) -> Any:
    if isinstance(result, Distribution):
        return metrics.quantiles(widen_parameters(result), levels)
    return result
