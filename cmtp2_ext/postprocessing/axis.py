"""One constrained feature of a monotone predictor: its knots, and each value's position."""

from typing import Any, NamedTuple

import numpy as np

from cmtp2_ext._data.adapters import ArrayAdapter
from cmtp2_ext._data.columns import Column, Kind, Scalar, format_kinds
from cmtp2_ext._data.levels import match_levels
from cmtp2_ext.postprocessing.bisection import MISSING


class Axis(NamedTuple):
    """The fields are plain data, and their names are part of the stored format.

    Attributes:
        column_index: The feature's column.
        name: Its name in an error.
        kinds: The kinds of its values.
        levels: Its categories or intervals in ascending order, or ``None`` for numbers and times.
        grid: ``[M]``, strictly ascending: numbers, seconds, or indices into ``levels``.
        positions: ``[M]``, the position of each of ``grid``. It descends if the direction is -1.
        knots: The values at which the model is evaluated, in order of position.
        depths: Each knot's depth in the binary search tree, 0 at its root.
    """

    column_index: int
    name: str
    kinds: frozenset[Kind]
    levels: list[Scalar] | None
    grid: np.ndarray
    positions: np.ndarray
    knots: np.ndarray
    depths: tuple[int, ...]

    def compute_positions(self, column: Column) -> np.ndarray:
        """Return each row's position, which is linear between the grid's values and flat beyond."""
        numbers = self._encode(column)
        is_missing = np.isnan(numbers)
        numbers = np.minimum(np.fmax(numbers, self.grid[0]), self.grid[-1])
        lower = self.grid.searchsorted(numbers, "right") - 1
        upper = np.minimum(lower + 1, len(self.grid) - 1)
        # np.interp can overshoot a grid point by rounding. fmin maps 0 / 0 and inf / inf to 1.
        with np.errstate(invalid="ignore", over="ignore"):
            offsets, widths = numbers - self.grid[lower], self.grid[upper] - self.grid[lower]
            fractions = np.fmin(offsets / widths, 1)
        steps = np.rint(fractions * (self.positions[upper] - self.positions[lower]))
        return np.where(is_missing, MISSING, self.positions[lower] + steps.astype(np.int64))

    def build_series(
        self, adapter: ArrayAdapter, row_indices: np.ndarray, knot_indices: np.ndarray
    ) -> Any:
        """Return these knots, with the row's own entry where the knot index is ``MISSING``.

        The dtype is that of the column, promoted if it is numeric and cannot hold the knots.
        """
        series, is_missing = adapter.get_series(self.column_index), knot_indices == MISSING
        if not is_missing.all():  # An all-missing column can have any dtype.
            series = self._append_knots(adapter, series)
        return adapter.take(series, np.where(is_missing, row_indices, len(adapter) + knot_indices))

    def _append_knots(self, adapter: ArrayAdapter, series: Any) -> Any:
        dtype = adapter.get_numpy_dtype(series)
        if dtype is not None and dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                if (self.knots.astype(dtype) != self.knots).any():
                    series = adapter.promote(series, self.knots.dtype)
        try:
            return adapter.append(series, self.knots)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{self.name} must have the dtype that it had in make_monotone, with the same "
                f"categories, but its dtype {series.dtype} cannot hold the knots: {error}"
            ) from error

    def _encode(self, column: Column) -> np.ndarray:
        """Return the values in the units of ``grid``, with NaN for a missing one."""
        if self.levels is None:
            if not column.kinds <= self.kinds:
                raise TypeError(
                    f"{self.name} must hold {format_kinds(self.kinds)}, as in make_monotone, got "
                    f"{format_kinds(column.kinds)}"
                )
            return column.to_numbers()
        values, indices = column.factorize()
        codes = np.full(len(values), np.nan)
        for index, matches in match_levels(values, self.levels).items():
            if len(matches) == 1 and values[index] is not None:
                codes[index] = matches[0]
        for index in np.unique(indices[np.isnan(codes)[indices]]):
            if values[index] is not None:
                raise ValueError(
                    f"{self.name} has the value {values[index]!r}, which has no rank among the "
                    f"categories that it had in make_monotone; they begin {self.levels[:10]}"
                )
        return codes[indices]
