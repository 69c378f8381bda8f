"""The encoding of one column as the numbers or the codes that a network takes."""

import math
from typing import NamedTuple

import numpy as np

from cmtp2_ext._data.columns import Column, Scalar, format_kinds
from cmtp2_ext._data.levels import find_ambiguous, match_levels
from cmtp2_ext._data.text import check_text_is_categorical, get_text_example

MAX_LEVELS = 256
MIN_LEVEL_COUNT = 1.5  # A level with one row, such as a name or an ID, cannot be estimated.
MAX_NUMBER = 1e30  # finite in float32
FLOAT64_RTOL = 2.0**-44  # 256 times epsilon, for the rounding of a long sum
FLOAT32_RTOL = 2.0**-21  # 4 times epsilon


class ColumnEncoder(NamedTuple):
    """A fitted column. Every field is plain data and a stored key of the estimator's pickle.

    Attributes:
        label: The column's name in an error.
        levels: A category's levels, whose indices are the codes, or ``None`` for numbers.
        ordered: Whether the encoding keeps an order of the values.
        centre: The median of the numbers.
        unit: Their median distance from it. It is inf for a constant column, which encodes as 0.
        tolerance: A number this close to ``centre`` differs from it only by rounding.
        kinds: The kinds of the values in fit; empty if all were missing. Format 1 has ``None``.
    """

    label: str
    levels: list[Scalar] | None = None
    ordered: bool = True
    centre: float = 0.0
    unit: float = 1.0
    tolerance: float = 0.0
    kinds: list[str] | None = None

    def encode(self, column: Column) -> np.ndarray:
        """Return scaled numbers or codes, ``[N]``. NaN is a missing value or an unknown level."""
        if self.kinds == []:
            return np.full(len(column.array), math.nan)
        self._check_kinds(column)
        if self.levels is not None:
            return self._encode_levels(column, self.levels)
        with np.errstate(over="ignore"):
            offsets = _to_finite_numbers(column) - self.centre
            offsets[abs(offsets) <= self.tolerance] = 0
            return np.maximum(np.minimum(offsets / self.unit, MAX_NUMBER), -MAX_NUMBER)

    def _check_kinds(self, column: Column) -> None:
        if self.kinds is None:  # Format 1 tells only text from the rest.
            had_text = {isinstance(x, str) for x in self.levels or [0] if x is not None}
            expected = "text" if True in had_text else "numbers or dates"
            is_valid = column.has_text in had_text or self.levels == [] or not had_text
        else:
            expected, actual = format_kinds(self.kinds), set(column.kinds)
            if self.levels is None:
                is_valid = actual.issubset(self.kinds)
            else:  # An interval is matched by its text.
                had_text = {kind in ("text", "intervals") for kind in self.kinds}
                is_valid = not actual.isdisjoint(self.kinds) or (
                    column.has_text and True in had_text
                )
        if column.kinds and not is_valid:
            example = f", such as {get_text_example(column)!r}" if column.has_text else ""
            raise ValueError(
                f"{self.label} held {expected} in fit, but now holds "
                f"{format_kinds(column.kinds)}{example}; convert it"
            )

    def _encode_levels(self, column: Column, levels: list[Scalar]) -> np.ndarray:
        values, indices = column.factorize()
        codes, keys, dtype = np.full(len(values), math.nan), levels, column.array.dtype
        if dtype in (np.float16, np.float32):  # Such a column holds the levels rounded.
            keys = [float(dtype.type(x)) if isinstance(x, int | float) else x for x in levels]
        for index, match in match_levels(values, keys).items():
            if len(match) == 1:
                codes[index] = match[0]
            elif index in indices:
                raise ValueError(
                    f"{self.label} holds {values[index]!r}, which matches several levels of fit, "
                    f"{[levels[code] for code in match]}; use one of them exactly"
                )
        for index in np.flatnonzero(np.isnan(codes)).tolist() if self.ordered else ():
            if values[index] is not None and index in indices:
                raise ValueError(
                    f"{self.label} holds {values[index]!r}, which has no rank among the ordered "
                    f"levels of fit, {levels[:20]}; list it among the categories in fit"
                )
        return codes[indices]


def fit_column_encoder(column: Column, counts: np.ndarray | None = None) -> ColumnEncoder:
    """Fit the encoding of a column, in which row ``i`` stands for ``counts[i]`` rows."""
    encoder = ColumnEncoder(column.label, kinds=sorted(column.kinds))
    if column.is_ordered:
        return encoder._replace(levels=[x for x in column.levels or () if x is not None])
    if not column.kinds:
        return encoder
    if column.is_categorical or column.has_text:
        if not column.is_categorical:
            check_text_is_categorical(column)
        return encoder._replace(levels=_select_levels(column, counts), ordered=False)
    if len(column.kinds) > 1:
        raise ValueError(f"{column.label} mixes {format_kinds(column.kinds)}; convert it to one")
    numbers = _to_finite_numbers(column)
    is_present = ~np.isnan(numbers)
    numbers, counts = numbers[is_present], None if counts is None else counts[is_present]
    centre = _compute_median(numbers, counts)
    distances, tolerance = abs(numbers - centre), _compute_tolerance(numbers, centre)
    differs = distances > tolerance
    unit = math.inf
    if differs.any():
        unit = _compute_median(distances[differs], None if counts is None else counts[differs])
    return encoder._replace(centre=centre, unit=unit, tolerance=tolerance)


def _select_levels(column: Column, counts: np.ndarray | None) -> list[Scalar]:
    """Return the most frequent values, in an order that does not depend on that of the rows."""
    values, indices = column.factorize()
    totals = np.bincount(indices, counts, len(values))
    repeated = np.flatnonzero(totals > MIN_LEVEL_COUNT).tolist()
    repeated.sort(key=lambda index: (-totals[index], repr(values[index])))
    levels = [values[index] for index in repeated[:MAX_LEVELS]]
    # A rare value that resembles several levels becomes one, so that the rows of fit encode.
    return levels + sorted(find_ambiguous(values, levels), key=repr)


def _compute_median(numbers: np.ndarray, counts: np.ndarray | None) -> float:
    """Return the median of ``numbers.repeat(counts)``, for counts that need not be integers."""
    if counts is None:
        # np.median selects several ranks at once, which is five times slower than one.
        index = len(numbers) // 2
        parted = np.partition(numbers, index)
        return float(
            parted[index] if len(numbers) % 2 else (parted[:index].max() + parted[index]) / 2
        )
    order = numbers.argsort()
    cumulative = counts[order].cumsum()
    middle = cumulative.searchsorted(cumulative[-1] / 2 * np.array([1 - 1e-10, 1 + 1e-10]))
    return float(numbers[order[middle]].mean())


def _compute_tolerance(numbers: np.ndarray, centre: float) -> float:
    """Return how far rounding may have moved a number from ``centre``.

    The precision is read from the values, since a cast to float64 hides the dtype.
    """
    nearby = np.unique(numbers[abs(numbers - centre) <= FLOAT32_RTOL * abs(centre)])
    if (nearby == nearby.round()).all() or abs(centre) > MAX_NUMBER:
        return 0.0
    is_float32 = nearby.astype(np.float32) == nearby
    was_float32 = is_float32.any() and (~is_float32).sum() <= 1 and abs(centre) < 2**16
    return (FLOAT32_RTOL if was_float32 else FLOAT64_RTOL) * abs(centre)


def _to_finite_numbers(column: Column) -> np.ndarray:
    numbers = column.to_numbers()
    if np.isinf(numbers).any():
        raise ValueError(f"{column.label} holds infinity; give a finite number, or NaN for missing")
    return numbers
