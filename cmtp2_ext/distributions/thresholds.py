"""Reading a grid from the training targets.

The targets are sorted once. Everything else is a search in them, or reads a few of them. A *cut*
is the index of the first target above a threshold.
"""

import math

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._dtypes import get_widest_float_dtype, to_compute_dtype
from cmtp2_ext._validation import check_min_integer, check_real_tensor
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.sorted_targets import Run, SortedTargets
from cmtp2_ext.distributions.validation import validate_event, validate_weight

MIN_TAIL_ROWS = 8  # an open bin with fewer targets pools this many for its scale
BLOCK_SIZE = 2**16
UNBOUNDED = (-math.inf, math.inf)


def tail_dense_thresholds(
    y: Tensor, size: int = 32, *, event: Tensor | None = None, weight: Tensor | None = None
) -> Grid:
    """Return a grid at quantiles of the training targets, which are denser in both tails.

    It has ``size`` bins, unless ``y`` has fewer distinct values, and none is empty. It records
    whether the targets are integers or never negative, their point masses, and their tails,
    on which isolated outliers have no effect.

    Args:
        y: The training targets, ``[N]``.
        size: The maximum number of bins. Size the network's output by ``head.in_features``.
        event: False where a time is censored, ``[N]``. The bins then follow the events, and the
            last one holds all time after the last event.
        weight: The weight of each row, ``[N]``.

    Returns:
        A :class:`Grid` on the device of ``y``.

    Raises:
        ValueError: If ``y`` is constant or not finite, or every row is censored.

    Example:
        >>> tail_dense_thresholds(torch.tensor([0, 0, 0, 1, 1, 2])).thresholds
        tensor([0.5000, 1.5000,    inf])
    """
    check_real_tensor("y", y)
    check_min_integer("size", size, 2)
    if y.dim() > 1 and y.shape[1:] != (1,):
        raise ValueError(f"y must have shape [N], got {list(y.shape)}; make one grid an outcome")
    return build_grid(y.detach().flatten(), size, event, weight)


def build_grid(
    y: Tensor,
    size: int,
    event: Tensor | None,
    weight: Tensor | None,
    bounds: tuple[float, float] = UNBOUNDED,
) -> Grid:
    """Return :func:`tail_dense_thresholds`, with its open bins cut off at finite ``bounds``."""
    targets, is_censored = _sort_targets(y, event, weight)
    values = targets.values
    if values[0] == values[-1] and not is_censored:
        raise ValueError(f"y must have at least two distinct values, got only {values[0]}")
    is_integer, (floor, ceiling) = _are_integers(values), bounds
    if floor == -math.inf and values[0] >= 0:
        floor = 0
    if is_integer:
        floor, ceiling = np.ceil(floor), np.floor(ceiling)
    targets = _trim_outliers(targets, size, is_censored)
    values, bin_count = targets.values, size - is_censored

    runs = _find_first_runs(targets, bin_count + 1)
    are_ratings = len(runs) <= bin_count and (len(runs) == 1 or all(b - a > 1 for a, b in runs))
    point_masses = _select_point_masses(targets, size, bin_count)
    cuts = (
        [start for start, _ in runs[1:]]
        if len(runs) <= bin_count
        else _choose_cuts(targets, bin_count, point_masses)
    )
    starts, stops = np.array([0, *cuts]), np.array([*cuts, len(values)])
    is_point_mass = np.isin(starts, [start for start, _ in point_masses])
    is_single_value = is_point_mass | are_ratings

    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)
    if values.dtype.kind != "f" and values[0] > -(2**23) and values[-1] < 2**23:
        dtype = np.dtype(np.float32)
    minima, maxima = values[starts].astype(dtype), values[stops - 1].astype(dtype)
    thresholds = _place_thresholds(maxima[:-1], minima[1:], is_single_value, is_integer)
    low = np.where(
        is_single_value,
        minima,
        np.r_[minima[:1], np.floor(thresholds) + 1 if is_integer else thresholds],
    )
    high = np.where(
        is_single_value,
        maxima,
        np.r_[np.floor(thresholds) if is_integer else thresholds, maxima[-1:]],
    )

    # Whole numbers continue beyond an end that is one value, unless it is a rating in common use.
    is_closed = is_point_mass & are_ratings if is_integer else is_single_value
    scales = [0.0, 0.0]
    if not is_closed[0]:
        low[0] = floor
    if not is_single_value[0]:
        scale = _fit_tail_scale(targets, stops[0], high[0], is_integer, upper=False)
        scales[0] = _correct_for_truncation(scale, float(high[0]) - floor, is_integer)
    if is_censored:
        thresholds = np.r_[thresholds, high[-1] + 0.5 * is_integer]
        low, high = np.r_[low, math.inf], np.r_[high, math.inf]
    elif not is_closed[-1]:
        high[-1] = ceiling
        if not is_single_value[-1]:
            scale = _fit_tail_scale(
                targets, len(values) - starts[-1], low[-1], is_integer, upper=True
            )
            scales[1] = _correct_for_truncation(scale, ceiling - float(low[-1]), is_integer)
    state = np.r_[thresholds, math.inf], [low, high], scales, is_integer
    return Grid(*[torch.from_numpy(np.array(part, dtype)) for part in state]).to(y.device)


def _sort_targets(
    y: Tensor, event: Tensor | None, weight: Tensor | None
) -> tuple[SortedTargets, bool]:
    """Return the uncensored targets of positive weight, and whether any target is censored."""
    y = to_compute_dtype("y", y) if y.is_floating_point() else y.long()
    event_observed = None if event is None else validate_event(event, y.shape, y.device)
    if weight is not None:
        weight = validate_weight(
            weight, torch.empty_like(y, dtype=get_widest_float_dtype(y.device)), "mean"
        ).detach()
        mask = weight > 0
        y, weight, event_observed = (
            y[mask],
            weight[mask],
            None if event_observed is None else event_observed[mask],
        )
    row_count = len(y)
    if event_observed is not None:
        if not (y[~event_observed] > -math.inf).all():
            raise ValueError("y must be finite, but a censored row has NaN or -inf")
        if not event_observed.any():
            raise ValueError("event must be true in at least one row, but every row is censored")
        y, weight = y[event_observed], None if weight is None else weight[event_observed]
    targets = SortedTargets.sort(y.cpu().numpy(), None if weight is None else weight.cpu().numpy())
    if not len(y) or not np.isfinite(targets.values[[0, -1]]).all():  # NaN sorts last.
        raise ValueError("y must be finite and not empty; drop the rows whose target is missing")
    return targets, len(y) < row_count


def _trim_outliers(targets: SortedTargets, size: int, is_censored: bool) -> SortedTargets:
    """Return the targets without the outliers that an open bin of other values can hold."""
    count, (low_count, high_count) = len(targets.values), targets.count_outliers()
    if not low_count + high_count:
        return targets
    inliers = targets.slice(low_count, count - high_count)
    if len(_find_first_runs(inliers, size + 1)) <= size:
        return targets
    cuts = {cut for run in inliers.find_point_masses(size) for cut in run}
    start = 0 if 0 in cuts else low_count
    return targets.slice(
        start, count - (0 if is_censored or len(inliers.values) in cuts else high_count)
    )


def _are_integers(targets: np.ndarray) -> bool:
    blocks = (targets[i : i + BLOCK_SIZE] for i in range(0, len(targets), BLOCK_SIZE))
    return targets.dtype.kind != "f" or all((block == np.rint(block)).all() for block in blocks)


def _find_first_runs(targets: SortedTargets, max_count: int) -> list[Run]:
    runs = [targets.find_run(0)]
    while len(runs) < max_count and runs[-1][1] < len(targets.values):
        runs.append(targets.find_run(runs[-1][1]))
    return runs


def _select_point_masses(targets: SortedTargets, size: int, bin_count: int) -> list[Run]:
    """Return the point masses in ascending order: the heaviest, if there are too few bins."""
    point_masses = targets.find_point_masses(size)
    while len(_list_cuts_around(point_masses, len(targets.values))) >= bin_count:
        point_masses.pop()
    return sorted(point_masses)


def _list_cuts_around(point_masses: list[Run], row_count: int) -> set[int]:
    return {end for run in point_masses for end in run} - {0, row_count}


def _choose_cuts(targets: SortedTargets, bin_count: int, point_masses: list[Run]) -> list[int]:
    """Return cuts around the point masses, and the rest at cosine levels of the other targets."""
    row_count = len(targets.values)
    fixed = _list_cuts_around(point_masses, row_count)
    free = bin_count - 1 - len(fixed)
    others = targets.total_weight - sum(targets.sum_weights(*run) for run in point_masses)
    ranks = others * (1 - np.cos(np.pi * np.arange(1, free + 1) / (free + 1))) / 2
    for start, stop in point_masses:
        ranks[ranks >= targets.sum_weights(0, start)] += targets.sum_weights(start, stop)

    # Each takes the nearest gap between values. One that finds it taken moves up, and those that
    # reach the top move down.
    cuts, cut = set(fixed), 0
    for rank, index in zip(ranks, targets.find_indices(ranks), strict=True):
        start, stop = targets.find_run(index)
        is_lower = 2 * rank <= targets.sum_weights(0, start) + targets.sum_weights(0, stop)
        cut = max(cut, start if is_lower else stop)
        while cut < row_count and (cut == 0 or cut in cuts):
            cut = targets.find_run(cut)[1]
        if cut < row_count:
            cuts.add(cut)
    cut = row_count
    while len(cuts) < bin_count - 1:
        cut = targets.find_run(cut - 1)[0]
        cuts.add(cut)
    return sorted(cuts)


def _place_thresholds(
    below: np.ndarray, above: np.ndarray, is_single_value: np.ndarray, is_integer: bool
) -> np.ndarray:
    """Return a threshold in each gap: at its middle, or adjacent to a point mass."""
    middle = below / 2 + above / 2
    under = np.where(above == 0, -np.finfo(above.dtype).tiny, np.nextafter(above, -np.inf))
    middle = np.where(
        is_single_value[:-1] == is_single_value[1:],
        middle,
        np.where(is_single_value[1:], under, below),
    )
    if is_integer:
        middle = np.floor(middle) + 0.5
    return np.where((below <= middle) & (middle < above), middle, below)


def _fit_tail_scale(
    targets: SortedTargets, row_count: int, end: float, is_integer: bool, upper: bool
) -> float:
    """Return the scale of the open bin of the outermost targets, from their mean excess."""
    count = len(targets.values)

    def compute_mean_excess(row_count: int, end: float) -> float:
        return targets.compute_mean_distance(
            *((count - row_count, count) if upper else (0, row_count)), end
        )

    mean = compute_mean_excess(row_count, end)
    if row_count < MIN_TAIL_ROWS or (mean == 0 and not is_integer):
        pooled = min(max(MIN_TAIL_ROWS, row_count), count - 1)
        mean = max(mean, compute_mean_excess(pooled, targets.values[~pooled if upper else pooled]))
    return 1 / math.log1p(1 / max(mean, 1 / (row_count + 1))) if is_integer else mean


def _correct_for_truncation(scale: float, truncation_point: float, is_integer: bool) -> float:
    """Return the scale that keeps about the same mean when the tail is truncated."""
    mean = 1 / math.expm1(1 / scale) + 0.5 if is_integer else scale
    tilt = max(1 - 2 * mean / (truncation_point + is_integer), 0.05) if truncation_point > 0 else 1
    return scale * (1 + tilt) / (tilt * (3 - tilt**2))  # Cohen's inverse of Langevin's function
