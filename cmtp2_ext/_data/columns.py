"""The conversion of a column from any library to one representation."""

import datetime
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import torch
from torch import Tensor

# These strings appear in error messages and in the estimator's pickle.
Kind = Literal[
    "numbers",
    "text",
    "intervals",
    "durations",
    "times of day",
    "dates without a time zone",
    "dates with a time zone",
]
Scalar = float | int | str | None  # None is a missing value

EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
MAX_EXACT_INTEGER = 2**53  # in float64


class Column(NamedTuple):
    """A column in a form that does not depend on its library. Times are in seconds.

    Attributes:
        label: The column's name in an error.
        kinds: The kinds of the values that are not missing.
        array: ``[N]``. The numbers, with NaN for a missing one, or else indices into ``levels``.
        levels: The distinct values, or ``None`` if ``array`` holds the numbers. Ordered categories,
            which include the unused ones, and intervals are in ascending order.
        is_categorical: Whether the dtype is categorical.
        is_ordered: Whether the dtype is an ordered categorical.
    """

    label: str
    kinds: frozenset[Kind]
    array: np.ndarray
    levels: list[Scalar] | None = None
    is_categorical: bool = False
    is_ordered: bool = False

    @property
    def has_text(self) -> bool:
        return not self.kinds.isdisjoint(("text", "intervals"))

    def to_numbers(self) -> np.ndarray:
        """Return the values as float64, with NaN for a missing one."""
        if self.levels is None:
            return np.ascontiguousarray(self.array, float)
        return np.array(self.levels, float)[self.array]

    def compute_ranks(self) -> np.ndarray | None:
        """Return each row's rank among the distinct values, or -1 if it is missing.

        It is ``None`` if the values have no order.
        """
        if self.is_ordered or (self.kinds == {"intervals"} and not self.is_categorical):
            keys = self.array
            is_present = np.array([level is not None for level in self.levels or ()])[keys]
        elif self.is_categorical or self.has_text or len(self.kinds) > 1:
            return None
        else:
            keys = self.array if self.levels is None else self.to_numbers()
            is_present = keys == keys
        ranks = np.full(len(keys), -1)
        ranks[is_present] = np.unique(keys[is_present], return_inverse=True)[1]
        return ranks

    def factorize(self) -> tuple[list[Scalar], np.ndarray]:
        """Return the distinct values, and each row's index among them."""
        if self.levels is not None:
            return self.levels, self.array
        numbers, indices = np.unique(self.array, return_inverse=True)
        return [_to_scalar(number, self.label)[0] for number in numbers.tolist()], indices


def read_column(values: Any, label: str) -> Column:
    """Read a one-dimensional NumPy array, or a pandas, polars or Arrow column."""
    if isinstance(getattr(values, "dtype", None), np.dtype):  # narwhals would add 30 µs.
        return _read_array(np.asanyarray(values), label)
    values = nw.from_native(values, series_only=True)
    dtype = values.dtype
    if isinstance(dtype, nw.Categorical | nw.Enum):
        if hasattr(native := values.to_native(), "array") and native.dtype != "category":
            # narwhals fails on a pandas column of Arrow dictionaries, but reads the Arrow array.
            values = nw.from_native(native.array.__arrow_array__(), series_only=True)
        is_ordered = nw.is_ordered_categorical(values)
        categories = values.cat.get_categories().to_list() if is_ordered else ()
        column = _read_objects(values.to_list(), label, categories)
        return column._replace(is_categorical=True, is_ordered=is_ordered)
    if not (dtype.is_numeric() or dtype.is_temporal() or isinstance(dtype, nw.Boolean)):
        return _read_objects(values.to_list(), label)
    array = values.to_numpy()
    if dtype.is_integer() and array.dtype.kind == "f" and (abs(array) >= MAX_EXACT_INTEGER).any():
        return _read_objects(values.to_list(), label)  # A null made to_numpy round the others.
    return _read_array(array, label, has_time_zone=bool(getattr(dtype, "time_zone", None)))


def to_array(tensor: Tensor) -> np.ndarray:
    """Return a tensor on any device as an array, with bfloat16 as float32."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def format_kinds(kinds: Iterable[str]) -> str:
    return " and ".join(sorted(kinds))


def _read_array(array: np.ndarray, label: str, has_time_zone: bool = False) -> Column:
    kind: Kind = "numbers"
    if array.dtype.kind == "m":
        kind, array = "durations", _to_seconds(array)
    elif array.dtype.kind == "M":
        kind = "dates with a time zone" if has_time_zone else "dates without a time zone"
        array = _to_seconds(array)
    elif array.dtype.kind not in "biuf":
        return _read_objects(array.tolist(), label)  # tolist gives None for a masked entry.
    if isinstance(array, np.ma.MaskedArray):
        array = np.where(array.mask, math.nan, array.data) if array.mask.any() else array.data
    is_all_missing = not len(array) or (math.isnan(array[0]) and np.isnan(array).all())
    return Column(label, frozenset(() if is_all_missing else (kind,)), array)


def _read_objects(items: list[Any], label: str, categories: Iterable[Any] = ()) -> Column:
    try:
        distinct = list(dict.fromkeys([*categories, *items]))
    except TypeError as error:  # A list or a dict has no hash.
        raise TypeError(
            f"{label} must hold numbers, dates or text, but has an entry of {error}; each "
            "argument must be a single string or number"
        ) from None
    if not categories and all(hasattr(x, "closed") or _is_missing(x) for x in distinct):
        distinct.sort(key=lambda item: () if _is_missing(item) else (item,))  # pandas Intervals
    levels: dict[Scalar, int] = {}
    indices, kinds = {}, set()
    for item in distinct:
        level, kind = _to_scalar(item, label)
        indices[item] = levels.setdefault(level, len(levels))
        kinds.add(kind)
    array = np.fromiter(map(indices.get, items), np.int64)
    return Column(label, frozenset(filter(None, kinds)), array, list(levels))


def _is_missing(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _to_seconds(times: Any) -> Any:
    if np.datetime_data(times.dtype)[0] in ("Y", "M", "generic"):  # These have no fixed length.
        times = times.astype(f"{times.dtype.kind}8[s]")
    return (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")


def _to_scalar(value: Any, label: str) -> tuple[Scalar, Kind | None]:
    if isinstance(value, str):
        return str(value), "text"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace"), "text"
    if _is_missing(value):
        return None, None
    if hasattr(value, "closed"):  # a pandas Interval, from cut or qcut
        return str(value), "intervals"
    if hasattr(value, "start_time"):  # a pandas Period
        value = value.start_time
    kind: Kind = "numbers"
    if isinstance(value, datetime.date):
        if not isinstance(value, datetime.datetime):
            value = datetime.datetime.combine(value, datetime.time())
        kind = "dates with a time zone" if value.tzinfo else "dates without a time zone"
        value = (value.replace(tzinfo=value.tzinfo or datetime.UTC) - EPOCH).total_seconds()
    elif isinstance(value, datetime.time):
        moment = datetime.datetime.combine(EPOCH, value, datetime.UTC)
        kind, value = "times of day", (moment - EPOCH).total_seconds()
    elif isinstance(value, datetime.timedelta):
        kind, value = "durations", value.total_seconds()
    elif isinstance(value, np.datetime64 | np.timedelta64):
        kind = "durations" if value.dtype.kind == "m" else "dates without a time zone"
        value = _to_seconds(value)
    elif isinstance(value, int | np.integer):  # An ID can be too long for a float.
        return int(value), kind
    try:
        number = float(value)
    except TypeError as error:
        raise TypeError(f"{label} must hold numbers, dates or text: {error}") from None
    return (None, None) if math.isnan(number) else (number, kind)
