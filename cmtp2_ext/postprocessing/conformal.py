"""Split conformal intervals from a predicted distribution (Chernozhukov, Wüthrich and Zhu 2021).

The intervals form a nested family with one parameter, the *score*. For a score s <= 0, the ends are
the quantiles at the levels σ(∓(MAX_LOGIT + s)). For s > 0, they are those of s = 0, moved outwards
by s in the target's units, so the family also reaches targets to which the model gives no
probability. Every row gets the same levels and margins, so monotone quantiles give monotone ends.
"""

import math
import numbers
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.thresholds import UNBOUNDED

MAX_LOGIT = 20.0  # The level is then 2e-9 from 1, which float64 still resolves to seven digits.
BISECTION_STEP_COUNT = 20
MARGIN_RTOL = 1e-9  # so that rounding cannot exclude a target that ties with a calibration row
COVERAGE_RTOL = 1e-12  # so that 9 rows are enough for a coverage of 0.9, in floating point


class IntervalCalibration(NamedTuple):
    """The calibration rows' scores. Every field is plain data and a stored key of the pickle.

    Attributes:
        scores: Ascending. ``[1, N]`` if both ends share a score, and else ``[2, N]``.
        coverages: The coverage that each of the scores guarantees, in the same shape.
        bounds: The least and the greatest possible target.
    """

    scores: np.ndarray
    coverages: np.ndarray
    bounds: tuple[float, float]


class IntervalRule(NamedTuple):
    """Maps two quantiles to an interval's lower and upper end."""

    levels: tuple[float, float]
    margins: tuple[float, float] = (0.0, 0.0)
    bounds: tuple[float, float] = UNBOUNDED

    def compute_ends(self, quantiles: Tensor, horizon: Tensor) -> Tensor:
        """Return the intervals ``[N, 2]`` for the quantiles ``[N, 2]`` at ``levels``.

        A quantile past ``horizon``, the last event of a censored fit, is inf. A lower end there is
        known only to exceed ``horizon``.
        """
        # These are tensors, since the ONNX exporter rounds a scalar bound to float32.
        margins, bounds = horizon.new_tensor([self.margins, self.bounds], dtype=quantiles.dtype)
        lower, upper = quantiles.unbind(-1)
        ends = torch.stack([lower.minimum(horizon) - margins[0], upper + margins[1]], -1)
        return ends.maximum(bounds[0]).minimum(bounds[1])


def fit_interval_calibration(
    distribution: GridDistribution,
    y: Tensor,
    weight: Tensor,
    event: Tensor | None,
    groups: Tensor | None,
    bounds: tuple[float, float],
) -> IntervalCalibration:
    """Score the calibration rows, ``[N]`` each, whose weights are positive.

    A censored target may be anywhere above ``y``, so it is scored as ``y`` at the lower end and as
    inf at the upper end. Each end is then calibrated separately, so that an infinite upper end does
    not move the lower one.
    """
    targets = torch.stack([y, y if event is None else y.where(event, math.inf)])
    scores = _compute_scores(distribution, targets).numpy()
    if event is None:
        scores = scores.max(0, keepdims=True)
    order, weights = scores.argsort(1), (weight / weight.max()).numpy()
    # The new row, or its group, is unseen. It counts as uncovered, with the greatest weight.
    new_weight = 1.0 if groups is None else np.bincount(groups.numpy(), weights).max()
    coverages = weights[order].cumsum(1) / (weights.sum() + new_weight)
    return IntervalCalibration(np.take_along_axis(scores, order, 1), coverages, bounds)


def select_interval_rule(coverage: float, calibration: IntervalCalibration | None) -> IntervalRule:
    """Return the least interval that guarantees ``coverage``, or the model's own central one."""
    if not isinstance(coverage, numbers.Real) or not 0 < coverage < 1:
        raise ValueError(
            f"coverage must be a number between 0 and 1, such as 0.9, got {coverage!r}"
        )
    coverage = float(coverage)
    if calibration is None:
        return IntervalRule(((1 - coverage) / 2, (1 + coverage) / 2))
    required = (1 - (1 - coverage) / len(calibration.scores)) * (1 - COVERAGE_RTOL)
    selected = []
    for scores, coverages in zip(calibration.scores, calibration.coverages, strict=True):
        index = coverages.searchsorted(required)
        selected.append(float(scores[index]) if index < len(scores) else math.inf)
    lower, upper = selected[0], selected[-1]
    lower_tail, upper_tail = (1 / (1 + math.exp(MAX_LOGIT + min(s, 0))) for s in (lower, upper))
    margins = max(lower, 0.0), max(upper, 0.0)
    return IntervalRule((lower_tail, 1 - upper_tail), margins, calibration.bounds)


def _compute_scores(distribution: GridDistribution, targets: Tensor) -> Tensor:
    """Return the least score at which each end covers its target, ``[2, N]``, rounded up.

    It bisects the quantile function that the intervals use. The CDF would give the level directly,
    but at a point mass any rounding between the two would exclude every target on it.
    """
    signs = targets.new_tensor([[-1.0], [1.0]])

    def compute_excess(scores: Tensor) -> Tensor:
        ends = distribution.icdf((signs * (MAX_LOGIT + scores)).sigmoid())
        ends[0].clamp_(max=distribution.grid.horizon)
        return torch.where(ends == targets, 0, signs * (targets - ends))

    scores, step = torch.zeros_like(targets), MAX_LOGIT
    excess = compute_excess(scores)
    for _ in range(BISECTION_STEP_COUNT):
        step /= 2
        scores = torch.where(compute_excess(scores - step) <= 0, scores - step, scores)
    return torch.where(excess > 0, excess * (1 + MARGIN_RTOL), (scores + step).clamp_max(0))
