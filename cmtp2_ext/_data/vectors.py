"""Arguments with one value for each row, such as targets, weights and groups."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._compat import is_concrete_tensor
from cmtp2_ext._data.columns import Column, read_column, to_array


def read_vector(name: str, values: Any) -> tuple[Column, tuple[int, ...]]:
    """Return the flattened values of a Series, DataFrame, array, tensor or list, and its shape."""
    # NumPy would drop the order of the categories in these, and narwhals does not read them.
    pd, pa = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pd and isinstance(values, pd.Categorical | pd.CategoricalIndex):
        values = pd.Series(values)
    elif pa and isinstance(values, pa.DictionaryArray):
        values = pa.chunked_array([values])
    values = nw.from_native(values, allow_series=True, eager_only=True, pass_through=True)
    if isinstance(values, nw.DataFrame) and values.shape[1] == 1:
        return read_column(values[:, 0].to_native(), name), values.shape
    if isinstance(values, nw.Series):
        return read_column(values.to_native(), name), values.shape
    if isinstance(values, Tensor):
        values = to_array(values)
    array = np.asanyarray(values, object if isinstance(values, list | tuple) else None)
    return read_column(array.reshape(-1), name), array.shape


def read_numbers(name: str, values: Any) -> np.ndarray:
    """Return a numeric array of the same shape. A missing value is NaN, and times are seconds."""
    column, shape = read_vector(name, values)
    try:
        return (column.array if column.levels is None else column.to_numbers()).reshape(shape)
    except ValueError as error:
        raise ValueError(f"{name} must hold one number for each row: {error}") from None


def to_event_mask(event: Tensor) -> Tensor:
    """Return ``event`` as booleans. A number other than 0 or 1 raises, except in a trace."""
    if event.dtype == torch.bool:
        return event
    if is_concrete_tensor(event) and (is_invalid := (event != 0) & (event != 1)).any():
        raise ValueError(
            "event must be true or 1 where the event was seen, and false or 0 where the time is "
            f"censored, got {event[is_invalid][0].item()}; pass a comparison such as status == 2"
        )
    return event != 0
