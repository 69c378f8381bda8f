"""What a fit's residuals show: a direction that the data contradict, or several modes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from cmtp2_ext.distributions.mixture import TransformedMixture

MIN_CORRELATION, MIN_T_STATISTIC = 0.1, 4.5
MIN_ROWS_FOR_MODES = 60
MAX_MULTIMODAL_KURTOSIS = 2.2  # less the squared skewness: 1 for two points, and 3 for a normal


class Residuals(NamedTuple):
    """One entry for each of a sample of equally weighted training rows."""

    y: np.ndarray
    mean: np.ndarray
    level: np.ndarray  # of y in its predicted distribution; its expectation if y leaves it open
    is_exact: np.ndarray  # false at a point mass, and where y is censored
    effective_size: float


def compute_residuals(
    distribution: TransformedMixture, y: Tensor, event: Tensor | None, effective_size: float
) -> Residuals:
    lower, upper = distribution.cdf_jump(y)
    low, high = distribution.grid.bounds[:, distribution.grid.bins(y)]
    is_exact = low < high
    if event is not None:
        lower, upper = lower.where(event, upper), upper.where(event, 1.0)
        is_exact &= event
    arrays = (part.numpy() for part in (y, distribution.mean, (lower + upper) / 2, is_exact))
    return Residuals._make([*arrays, min(effective_size, len(y))])


def find_contradicted_columns(
    directions: Sequence[int],
    x: Tensor,
    residuals: Residuals,
    compute_residuals_at: Callable[[Tensor], Residuals],
) -> list[int]:
    """Return the columns of ``x`` along which the targets clearly move against the direction."""
    columns = []
    for column in np.flatnonzero(directions).tolist():
        values = directions[column] * x[:, column].numpy()
        if not has_falling_trend(residuals, values):
            continue
        # A fit that is too steep leaves that trend too, but not with the column held constant.
        constant = x.index_fill(1, torch.tensor(column), x[:, column].nanmedian())
        if has_falling_trend(compute_residuals_at(constant), values):
            columns.append(column)
    return columns


def has_falling_trend(residuals: Residuals, values: np.ndarray) -> bool:
    """Return whether the residuals fall significantly as ``values`` rise. NaN is missing."""
    is_present = ~np.isnan(values)
    size = residuals.effective_size * is_present.mean()
    values, levels = values[is_present], residuals.level[is_present]
    if size < 4 or not np.ptp(values) or not np.ptp(levels):
        return False
    r = -np.corrcoef(stats.rankdata(values), levels)[0, 1]
    return r > MIN_CORRELATION and r**2 * (size - 2) > MIN_T_STATISTIC**2 * (1 - r**2)


def suggests_several_modes(residuals: Residuals) -> bool:
    """Return whether the residuals are flat or multimodal, as levels, differences or ratios."""
    if residuals.effective_size * residuals.is_exact.mean() < MIN_ROWS_FOR_MODES:
        return False
    y, mean, level = (part[residuals.is_exact] for part in residuals[:3])
    scales = [special.ndtri(level.clip(1e-9, 1 - 1e-9)), y - mean]
    if y.min() > 0 and mean.min() > 0:
        scales.append(np.log(y) - np.log(mean))
    for values in scales:
        values = values.clip(*np.quantile(values, [0.005, 0.995]))
        if np.ptp(values):
            values = (values - values.mean()) / np.ptp(values)
            second, third, fourth = (np.mean(values**power) for power in (2, 3, 4))
            if fourth / second**2 - third**2 / second**3 < MAX_MULTIMODAL_KURTOSIS:
                return True
    return False
