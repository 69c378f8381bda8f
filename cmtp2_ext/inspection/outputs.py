"""The numbers that an audit follows for each row, and how far rounding may move them."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext import metrics
from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions import functional
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.parameters import iter_leaves, widen_parameters

MAX_POINT_MASSES, MAX_CANDIDATES = 16, 64
PROBE_LEVELS = (1e-6, 1e-4, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99, 1 - 1e-4, 1 - 1e-6)
SPREAD_RTOL = 2.0**-15  # what float32 can move a quantile by, relative to the gap to the next one
MIN_PROBABILITY_ATOL = 2.0**-30
PROBABILITY_PRIORITY = 2.0**-500  # Any move in the target's units ranks above a probability's.


@dataclass(frozen=True, eq=False)
class Outputs:
    """The ``Q`` outputs of a row, in flat order.

    Attributes:
        names: Their names in a report.
        kinds: ``[Q]``, each "value", "quantile", "mean" or "probability".
        rtol: How far rounding may move an output, relative to its size.
        atols: ``[Q]``, how much further it may move one that is a sum of rounded terms.
        group_size: The outputs of one distribution, if ``predict`` gives distributions.
    """

    names: list[str]
    kinds: np.ndarray
    rtol: float = 0.0
    atols: np.ndarray | float = 0.0
    group_size: int = 1

    @functools.cached_property
    def priorities(self) -> np.ndarray:
        """The factors that make moves of different outputs comparable, ``[Q]``."""
        return np.where(self.kinds == "probability", PROBABILITY_PRIORITY, 1)

    @np.errstate(invalid="ignore")  # from one infinite quantile to another
    def compute_tolerance(self, values: np.ndarray) -> np.ndarray:
        """Return how far rounding may have moved each of ``values``, ``[..., Q]``.

        A quantile or a mean near 0 is no more exact than the distribution that it comes from.
        """
        atol = np.multiply(abs(values), self.rtol, order="C") + self.atols
        kinds = self.kinds[: self.group_size]
        if self.rtol and (count := int((kinds == "quantile").sum())) > 1:
            quantiles = values.reshape(-1, self.group_size)[:, :count]
            gaps = abs(np.diff(quantiles, prepend=np.inf, append=np.inf))
            gap_atol = np.nan_to_num(np.fmin(gaps[:, 1:], gaps[:, :-1]), posinf=0) * SPREAD_RTOL
            groups = atol.reshape(-1, self.group_size)
            groups[:, :count] += gap_atol
            groups[:, kinds == "mean"] += gap_atol.mean(1, keepdims=True)
        return np.nan_to_num(atol, posinf=0)


class DistributionSummary:
    """Reduces a distribution to its quantiles, mean, and survival at its point masses.

    All increase with the stochastic order. The quantiles alone miss a rare event, since they
    stay on one point mass. The first distribution fixes which point masses are followed.
    """

    def __init__(self, distribution: Distribution, levels: Sequence[float]) -> None:
        self.levels = levels
        self.has_mean = False
        with contextlib.suppress(NotImplementedError):
            self.has_mean = distribution.mean is not None
        self.point_masses = _find_point_masses(widen_parameters(distribution))
        # Among integers, P(y >= k) is P(y > k - 1).
        self.comparisons = (">",) if functional.is_integer_valued(distribution) else (">=", ">")
        grids = [
            leaf.grid for leaf in iter_leaves(distribution) if isinstance(leaf, GridDistribution)
        ]
        self.grid_range = sum(float(grid.means[-1] - grid.means[0]) for grid in grids)

    def compute_outputs(self, distribution: Distribution) -> Tensor:
        """Return the quantiles, the mean and the probabilities, ``[..., group_size]``."""
        distribution = widen_parameters(distribution)
        parts = [metrics.quantiles(distribution, self.levels)]
        if self.has_mean:
            parts.append(to_widest_float(distribution.mean)[..., None])
        if len(self.point_masses):
            y = self.point_masses.view(-1, *[1] * len(distribution.batch_shape))
            compute_cdfs = (
                functional.compute_cdf_jump if len(self.comparisons) > 1 else _compute_cdf_right
            )
            parts += [1 - cdf.movedim(0, -1) for cdf in compute_cdfs(distribution, y)]
        return torch.cat(parts, -1)

    def describe_outputs(self, prefixes: list[str], rtol: float, dtype_rtol: float) -> Outputs:
        """Return the outputs of one distribution for each of ``prefixes``."""
        columns = [(f"{100 * float(level):g}% quantile", "quantile", 0.0) for level in self.levels]
        if self.has_mean:  # It sums rounded probabilities over the whole grid.
            columns.append(("mean", "mean", dtype_rtol * self.grid_range))
        atol = max(8 * dtype_rtol, MIN_PROBABILITY_ATOL)
        columns += [
            (f"P(y {comparison} {y:.10g})", "probability", atol)
            for comparison in self.comparisons
            for y in self.point_masses.tolist()
        ]
        names = [prefix + name for prefix in prefixes for name, _, _ in columns]
        _, kinds, atols = map(np.array, zip(*columns * len(prefixes), strict=True))
        return Outputs(names, kinds, rtol, atols * bool(rtol), len(columns))


def _compute_cdf_right(distribution: Distribution, y: Tensor) -> tuple[Tensor]:
    return (functional.compute_cdf(distribution, y),)


def _find_point_masses(distribution: Distribution) -> Tensor:
    """Return the largest point masses, among a grid's and the quantiles that recur, ascending."""
    if not functional.may_have_point_masses(distribution):
        return torch.empty(0)
    values, counts = metrics.quantiles(distribution, PROBE_LEVELS).unique(return_counts=True)
    candidates = [values[counts.argsort(descending=True, stable=True)[:MAX_CANDIDATES]]]
    for leaf in iter_leaves(distribution):
        if isinstance(leaf, GridDistribution):
            low, high = to_widest_float(leaf.grid.bounds)
            candidates.append(low[low == high])
    y = torch.cat(candidates).unique()
    y = y[y.isfinite()]
    left, right = functional.compute_cdf_jump(
        distribution, y.view(-1, *[1] * len(distribution.batch_shape))
    )
    masses = (right - left).flatten(1).nansum(1)
    order = masses.argsort(descending=True, stable=True)[:MAX_POINT_MASSES]
    return y[order[masses[order] > 0]].sort().values
