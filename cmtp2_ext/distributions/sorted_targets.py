"""Weighted targets in ascending order, with their point masses and their outliers."""

from typing import NamedTuple, Self

import numpy as np

Run = tuple[int, int]  # the start and the stop index of one value

MIN_POINT_MASS = 2**-10  # as a fraction of the total weight
MAX_SMALL_POINT_MASSES = 3
NEIGHBOR_COUNT = 4  # distinct values on each side that a small point mass is compared with

MAX_OUTLIERS = 10  # on each side
MAX_OUTLIER_FRACTION = 0.01  # of the total weight, unless the outlier is one row
MIN_OUTLIER_RATIO = 3.0
MAX_HILL_RATIO = 4.0  # A Pareto tail exceeds it in 2% to 4% of samples.
HILL_ROW_COUNT, HILL_PRIOR = 20, 1.0
TAIL_ROW_COUNT = 2**10


class SortedTargets(NamedTuple):
    """``cumulative_weights[i]`` is the weight of ``values[:i]``. ``None`` means unit weights."""

    values: np.ndarray
    cumulative_weights: np.ndarray | None = None

    @classmethod
    def sort(cls, values: np.ndarray, weights: np.ndarray | None = None) -> Self:
        if weights is None or (weights == weights[:1]).all():
            return cls(np.sort(values))
        order = values.argsort()
        return cls(values[order], np.r_[0, weights[order].cumsum()])

    @property
    def total_weight(self) -> float:
        return self.sum_weights(0, len(self.values))

    def sum_weights(self, start: int, stop: int) -> float:
        if self.cumulative_weights is None:
            return stop - start
        return float(self.cumulative_weights[stop] - self.cumulative_weights[start])

    def slice(self, start: int, stop: int) -> "SortedTargets":
        if (cumulative := self.cumulative_weights) is not None:
            cumulative = cumulative[start : stop + 1] - cumulative[start]
        return SortedTargets(self.values[start:stop], cumulative)

    def find_indices(self, ranks: np.ndarray | float) -> np.ndarray:
        """Return the index of the row that holds each rank, from 0 to ``total_weight``."""
        if self.cumulative_weights is not None:
            ranks = self.cumulative_weights.searchsorted(ranks, "right") - 1
        return np.minimum(np.asarray(ranks, np.int64), len(self.values) - 1)

    def find_run(self, index: int | np.ndarray) -> Run:
        value = self.values[index]
        return int(self.values.searchsorted(value)), int(self.values.searchsorted(value, "right"))

    def compute_mean_distance(self, start: int, stop: int, origin: float) -> float:
        cumulative = self.cumulative_weights
        weights = None if cumulative is None else np.diff(cumulative[start : stop + 1])
        distances = np.abs(self.values[start:stop].astype(np.float64) - float(origin))
        return float(np.average(distances, weights=weights if np.any(weights) else None))

    def find_point_masses(self, bin_count: int) -> list[Run]:
        """Return the runs of repeated values that should get a bin each, heaviest first.

        Such a value holds ``1 / bin_count`` of the weight, or far more than the values near it.
        """
        total = self.total_weight
        step = total * min(MIN_POINT_MASS, 1 / bin_count)
        candidates = np.unique(self.values[self.find_indices(np.arange(0, total, step))])
        starts, stops = (self.values.searchsorted(candidates, side) for side in ("left", "right"))
        is_repeated = stops - starts > 1
        runs = list(zip(starts[is_repeated].tolist(), stops[is_repeated].tolist(), strict=True))
        weights = {run: self.sum_weights(*run) for run in runs}
        runs.sort(key=lambda run: -weights[run])
        large = [run for run in runs if weights[run] * bin_count >= total]
        others = [run for run in runs[len(large) :] if weights[run] >= step]
        others = others[:bin_count] + [r for r in others[bin_count:] if self.values[r[0]] == 0]
        small = list(filter(self._is_isolated_mass, others))
        if len(small) > MAX_SMALL_POINT_MASSES:  # So many come from rounding.
            small = [r for r in small if self.values[r[0]] in (0, self.values[0], self.values[-1])]
        return large + small

    def _is_isolated_mass(self, run: Run) -> bool:
        (start, stop), neighbors = run, []
        for _ in range(NEIGHBOR_COUNT):
            if start > 0:
                neighbors.append(self.find_run(start - 1))
                start = neighbors[-1][0]
            if stop < len(self.values):
                neighbors.append(self.find_run(stop))
                stop = neighbors[-1][1]
        weights = [self.sum_weights(*neighbor) for neighbor in neighbors]
        if self.values[run[0]] == 0:  # An exact zero seldom repeats by chance.
            return self.sum_weights(*run) >= 2 * float(np.median(weights))
        return run[1] - run[0] >= 4 and self.sum_weights(*run) >= 4 * max(weights)

    def count_outliers(self) -> tuple[int, int]:
        """Return how many of the lowest and of the highest rows are outliers.

        Outliers are a few rows beyond a gap that even a Pareto tail, fitted to the next values,
        would not leave. So a heavy tail is kept, and a mistyped target is not.
        """
        values, total, count = self.values, self.total_weight, len(self.values)
        median = float(values[self.find_indices(total / 2)])
        sides = []
        for sign in (-1, 1):
            tail = values[::-sign][:TAIL_ROW_COUNT].astype(np.float64)
            result = 0
            for rows in _find_gaps(sign * (tail - median)):
                weight = self.sum_weights(*((0, rows) if sign < 0 else (count - rows, count)))
                if weight <= total * MAX_OUTLIER_FRACTION or (rows == 1 and weight <= total / 8):
                    result = rows
            sides.append(result)
        return sides[0], sides[1]


def _find_gaps(distances: np.ndarray) -> list[int]:
    """Return the number of rows beyond each implausible gap in descending ``distances``.

    In a Pareto tail, the log ratio of the two greatest values is exponential. Hill's estimator
    gives its mean from the following values.
    """
    distances = distances[distances > 0]
    if len(distances) < 2:
        return []
    if np.count_nonzero(steps := -np.diff(distances, append=0)) < len(steps):
        distances = distances + 2 * steps[steps > 0].min()  # Rounding makes small ratios large.
    logs, gaps = np.log(distances), []
    for count in range(1, min(MAX_OUTLIERS + 1, len(logs))):
        following = logs[count:][: 1 + min(HILL_ROW_COUNT, len(logs) // 3)]
        hill = (following.sum() - len(following) * following[-1] + HILL_PRIOR) / len(following)
        if logs[count - 1] - logs[count] > max(MAX_HILL_RATIO * hill, np.log(MIN_OUTLIER_RATIO)):
            gaps.append(count)
    return gaps
