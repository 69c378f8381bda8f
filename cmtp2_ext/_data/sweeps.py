"""Sweeps of one feature through every row, for the reports and for ``make_monotone``."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cmtp2_ext._data.adapters import ArrayAdapter
from cmtp2_ext._data.columns import format_kinds
from cmtp2_ext._data.directions import Directions


def get_point_mass_row_count(row_count: int) -> int:
    """Return how many rows a value must hold to be a point mass: 5% of them."""
    return max((row_count + 19) // 20, 2)


class FeatureSweeps:
    """The values at which each row is evaluated, as ranks among the feature's distinct values.

    All rows share some ranks: the extremes, each point mass with its two neighbours, and even
    steps through the span. Of the other ranks, a row gets its own, the two adjacent to that, and
    more at even distances from it. So some row takes each step between adjacent values, and
    nothing depends on a seed or on the order of the rows.

    Attributes:
        distinct: The feature's values in ascending order, as a series of the adapter.
        column: The same values, as the column reader gives them.
        row_ranks: Each row's own rank, or -1 if its value is missing.
        size: Points in a sweep. It is below 2 if there is nothing to compare.
    """

    def __init__(
        self,
        adapter: ArrayAdapter,
        directions: Directions,
        index: int,
        min_size: int,
        span: tuple[float, float] | None,
        span_subdivisions: int = 1,
    ) -> None:
        """Plan the sweeps. ``span_subdivisions`` adds values between the span's shared ranks."""
        self.adapter, self.index = adapter, index
        self.name, self.direction = directions.get_label(index), directions.constrained[index]
        series, row_count = adapter.get_series(index), len(adapter)
        if span is not None:
            step_count = (max(min_size // 2, 2) - 1) * span_subdivisions + 1
            steps = self._get_span_steps(
                directions, span, adapter.get_numpy_dtype(series), step_count
            )
            series = adapter.append(series, steps)
        column = adapter.read(series, self.name)
        if (ranks := column.compute_ranks()) is None:
            kinds = "unordered categories" if column.is_categorical else format_kinds(column.kinds)
            raise TypeError(
                f"{self.name} has a direction, but its values ({kinds}) have no order; make it "
                "numeric or an ordered category, or leave it free"
            )
        self.row_ranks, count = ranks[:row_count], ranks.max(initial=-1) + 1
        example_rows = np.empty(count + 1, np.int64)  # a row of each rank, and then a missing one
        example_rows[ranks] = np.arange(len(ranks))
        self.distinct = adapter.take(series, example_rows[:-1])
        self.column = column._replace(array=column.array[example_rows[:-1]])

        counts = np.bincount(self.row_ranks + 1, minlength=count + 1)[1:]
        present_ranks = np.flatnonzero(counts)
        point_masses = np.flatnonzero(counts[present_ranks] >= get_point_mass_row_count(row_count))
        is_shared = np.zeros(count, bool)
        is_shared[
            present_ranks.take(np.r_[point_masses - 1, point_masses, point_masses + 1], mode="clip")
        ] = True
        is_shared[
            np.r_[present_ranks[:1], present_ranks[-1:], ranks[row_count::span_subdivisions]]
        ] = True
        self._shared_ranks, self._other_ranks = (
            np.flatnonzero(is_shared),
            np.flatnonzero(~is_shared),
        )
        self._start_indices = np.r_[np.cumsum(~is_shared) - 1, 0][self.row_ranks]

        other_count = len(self._other_ranks)
        offset_count = min(
            max(min_size - len(self._shared_ranks), (min_size - 1) // 2), other_count
        )
        # From the third on, the offsets wrap around the other ranks once and end at -1.
        far_offsets = 1 + np.arange(1, offset_count - 1) * (other_count - 2) // max(
            offset_count - 2, 1
        )
        self._offsets = np.r_[0, 1, far_offsets][:offset_count]
        self.size = len(self._shared_ranks) + offset_count

    def _get_span_steps(
        self, directions: Directions, span: tuple[float, float], dtype: Any, count: int
    ) -> np.ndarray:
        if dtype is None or dtype.kind not in "iuf":
            raise TypeError(
                f"span needs a column of numbers, but {self.name} is not numeric; "
                "convert the column, or remove it from span"
            )
        is_integer = dtype.kind != "f"
        bounds = directions.get_span_bounds(
            self.index, span, is_integer, (np.iinfo if is_integer else np.finfo)(dtype)
        )
        steps = np.linspace(*bounds, count)
        return steps.round() if is_integer else steps

    def get_ranks(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the sweeps through these rows, ``[n, size]``, each ascending."""
        ranks = np.empty((len(row_indices), self.size), np.int64)
        shared_count = len(self._shared_ranks)
        ranks[:, :shared_count] = self._shared_ranks
        if self.size > shared_count:
            ranks[:, shared_count:] = self._other_ranks.take(
                self._start_indices[row_indices, None] + self._offsets, mode="wrap"
            )
            ranks.sort()
        return ranks

    def get_dense_ranks(self, size: int) -> np.ndarray:
        """Return the shared ranks, ``size`` evenly spaced ranks, and some evenly spaced values.

        The evenly spaced values sample a long tail, where few ranks cover most of the range.
        """
        parts = [self._shared_ranks, np.linspace(0, len(self.distinct) - 1, size).astype(np.int64)]
        if not (self.column.is_categorical or self.column.has_text):
            numbers = np.nan_to_num(self.column.to_numbers()) / 4
            parts.append(numbers.searchsorted(np.linspace(numbers[0], numbers[-1], size // 8)))
        return np.unique(np.concatenate(parts))

    def build_points(self, row_indices: np.ndarray, ranks: np.ndarray) -> Any:
        """Return the model's input for ranks ``[n, V]``: ``[n * V, d]``, sweep after sweep."""
        series = self.adapter.take(self.distinct, ranks.ravel())
        return self.adapter.replace(row_indices.repeat(ranks.shape[1]), {self.index: series})

    def predict(
        self,
        predict: Callable[[Any], np.ndarray],
        row_indices: np.ndarray,
        ranks: np.ndarray,
        batch_size: int,
    ) -> np.ndarray:
        """Return the curves ``[n, V, Q]``, from several calls if ``ranks`` exceeds the batch."""
        curves = [
            predict(self.build_points(row_indices, part)).reshape(*part.shape, -1)
            for part in np.array_split(ranks, -(-ranks.size // batch_size), axis=1)
        ]
        return curves[0] if len(curves) == 1 else np.concatenate(curves, 1)

    def iter_batches(self, row_indices: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
        """Yield batches of at least one row, under a progress bar."""
        from tqdm import tqdm

        total, step = len(row_indices), max(batch_size, 1)
        with tqdm(total=total, desc=self.name, unit=" rows", delay=2, leave=False) as bar:
            for start in range(0, total, step):
                yield (batch := row_indices[start : start + step])
                bar.update(len(batch))
