"""The parsing of each feature's direction, which users give by index or by name."""

import difflib
import math
import numbers
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

DirectionsLike = Sequence[int] | Mapping[Any, int] | Tensor | None
Span = Mapping[Any, tuple[float, float]]

_VALID_SIGNS = "1 (the outcome rises), -1 (it falls) or 0 (free)"


class Directions:
    """The validated directions and names of the feature columns.

    Args:
        directions: A list with 1, -1 or 0 for each column, or a mapping from column index or
            name, which leaves the other columns free. ``None`` means ``[1]``.
        names: One for each column. If some are integers, an integer key is a name.
        data: The rows ``[N, d]``, if available. A DataFrame gives the names.
        all_free: Whether it is legal to constrain nothing. ``None`` then means that.

    Attributes:
        constrained: The direction, 1 or -1, of each constrained column, by ascending index.
        names: The names, or ``None``.
        column_count: Their number. ``None`` if only a mapping from indices was given.

    Example:
        >>> parsed = Directions({"age": -1}, ["area", "age"])
        >>> parsed.constrained, parsed.get_signs(2), parsed.get_label(1)
        ({1: -1}, (0, -1), 'age')
    """

    def __init__(
        self,
        directions: DirectionsLike,
        names: Iterable[Hashable] | None = None,
        *,
        data: Any = None,
        all_free: bool = False,
    ) -> None:
        self.names = _validate_names(names, getattr(data, "columns", None))
        self.column_count = None if self.names is None else len(self.names)
        self._width_source = f"names has {self.column_count} entries; give one for each"
        given: Any = directions
        if given is None:
            given = {} if all_free else [1]
        if hasattr(given, "items"):  # A pandas Series is no Mapping, but means one.
            signs = self.resolve_keys("directions", given)
        else:
            signs = dict(enumerate(_to_list(given)))
            description = "was not given" if directions is None else f"has {len(signs)} entries"
            self._width_source = f"directions {description}; give 1, -1 or 0 for each"
            if self.column_count not in (None, len(signs)):
                raise ValueError(
                    f"there are {self.column_count} feature names, but {self._width_source}"
                )
            self.column_count = len(signs)
        for index, sign in signs.items():
            if not _is_sign(sign):
                raise ValueError(
                    f"directions must give {_VALID_SIGNS}, got {sign!r} for {self.get_label(index)}"
                )
        self.constrained = {index: int(sign) for index, sign in signs.items() if sign}
        if not self.constrained and not all_free:
            raise ValueError(f"directions must constrain some feature, got {directions!r}")
        if data is not None:
            if len(data.shape) != 2:
                raise ValueError(f"x must have shape [N, d], got {list(data.shape)}")
            self.column_count = len(self.get_signs(data.shape[1]))

    def __repr__(self) -> str:
        keys = self.names or range(max(self.constrained, default=0) + 1)
        return repr({keys[index]: sign for index, sign in self.constrained.items()})

    def get_signs(self, column_count: int) -> tuple[int, ...]:
        """Return the direction of every column. Raise if ``column_count`` does not match."""
        self.check_width(column_count)
        return tuple(self.constrained.get(index, 0) for index in range(column_count))

    def check_width(self, column_count: int) -> None:
        if self.column_count is not None and column_count != self.column_count:
            raise ValueError(f"x has {column_count} features, but {self._width_source}")
        for index in self.constrained:
            if index >= column_count:
                raise ValueError(
                    f"x has {column_count} features, but directions names column {index}; "
                    "count from 0"
                )

    def get_label(self, index: int) -> str:
        """Return the column's name in a report or an error."""
        return f"x[{index}]" if self.names is None else str(self.names[index])

    def resolve_keys(self, argument: str, mapping: Mapping[Any, Any]) -> dict[int, Any]:
        """Convert the keys of ``mapping`` from names or indices to ascending indices."""
        by_index = {}
        for key, value in mapping.items():
            index = self._resolve_key(argument, key)
            if index in by_index:
                raise ValueError(f"{argument} names {self.get_label(index)} twice; keep one entry")
            by_index[index] = value
        return dict(sorted(by_index.items()))

    def validate_spans(self, span: Span | None) -> dict[int, tuple[float, float]]:
        """Return the validated ``span``, keyed by column index."""
        if span is not None and not hasattr(span, "items"):
            raise TypeError(f"span must map features to (low, high), got {span!r}")
        spans = self.resolve_keys("span", {} if span is None else span)
        for index, bounds in spans.items():
            name = self.get_label(index)
            if index not in self.constrained:
                raise ValueError(f"span names {name}, which is free; give it a direction")
            try:
                low, high = spans[index] = tuple(map(float, bounds))
            except (TypeError, ValueError):
                low = high = math.nan
            if not -math.inf < low < high < math.inf:
                raise ValueError(
                    f"span must give two finite numbers, low < high, got {bounds!r} for {name}"
                )
        return spans

    def get_span_bounds(
        self, index: int, bounds: tuple[float, float], is_integer: bool, limits: Any
    ) -> tuple[float, float]:
        """Return the bounds as the column's dtype holds them, given its ``iinfo`` or ``finfo``."""
        low, high = (math.ceil(bounds[0]), math.floor(bounds[1])) if is_integer else bounds
        if not limits.min <= low <= high <= limits.max:
            raise ValueError(
                f"span is {bounds} for {self.get_label(index)}, which its dtype {limits.dtype} "
                "cannot hold; convert the column to a wide enough float"
            )
        return low, high

    def _resolve_key(self, argument: str, key: Any) -> int:
        names = self.names or ()
        if key in names:
            return names.index(key)
        if _is_integer(key) and not any(map(_is_integer, names)):
            if key < 0 or (self.column_count is not None and key >= self.column_count):
                last = "" if self.column_count is None else f" to {self.column_count - 1}"
                raise ValueError(f"{argument} names column {key}, but columns count from 0{last}")
            return int(key)
        if self.names is None:
            raise ValueError(
                f"{argument} names {key!r}, but the columns have no names; give names or a "
                "DataFrame, or use the column's index"
            )
        suggestions = difflib.get_close_matches(str(key), list(map(str, names)), 1)
        hint = (
            f"did you mean {suggestions[0]!r}?" if suggestions else f"they begin {list(names[:10])}"
        )
        raise ValueError(f"{argument} names {key!r}, which is none of the columns; {hint}")


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _is_sign(value: object) -> bool:
    try:
        return not getattr(value, "shape", ()) and value in (1, -1, 0)
    except TypeError:  # pandas.NA has no truth value
        return False


def _to_list(directions: Any) -> list[Any]:
    values = directions.tolist() if hasattr(directions, "tolist") else directions
    if not isinstance(values, Iterable) or isinstance(values, str | set | frozenset):
        raise ValueError(
            f"directions must list {_VALID_SIGNS} for each feature, or map names or indices to "
            f"these, got {directions!r}"
        )
    return list(values)


def _validate_names(names_argument: Any, frame_names: Any) -> tuple[Hashable, ...] | None:
    names = frame_names if names_argument is None else names_argument
    if names is None:
        return None
    if not isinstance(names, Iterable) or isinstance(names, str | set | frozenset):
        raise ValueError(f"names must list one name for each column, in order, got {names!r}")
    names = tuple(names.tolist() if hasattr(names, "tolist") else names)
    if frame_names is not None and names != tuple(frame_names):
        raise ValueError(
            f"names is {list(names)}, but the DataFrame's columns are {list(frame_names)}; "
            "leave names out"
        )
    for name, count in Counter(map(str, names)).items():
        if count > 1:
            raise ValueError(f"names must be distinct, but {count} columns are called {name!r}")
    return names
