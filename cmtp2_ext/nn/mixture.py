"""The estimator's model: a monotone network with a learnt link and a point mass.

It keeps the stochastic order for any weights, but not the likelihood ratio order.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtp2_ext._data.directions import DirectionsLike
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.mixture import Link, PointMass, TransformedMixture
from cmtp2_ext.distributions.transformed import Transformation
from cmtp2_ext.nn.monotone import SHARPNESS_LR_MULTIPLIER, MonotoneBackbone
from cmtp2_ext.nn.transformation import TRANSFORMATION_SPAN, TransformationHead

LOGIT_LR_MULTIPLIER = 2.0
MIN_PROBABILITY = 1e-24  # in the loss, whose gradient must be finite in float32


class MixtureHead(TransformationHead):
    """From (f, -log s), or (f, -log s, logit p), to a :class:`TransformedMixture`.

    Args:
        grid: The bins of the target.
        component_count: The number of logistic components in the link.
        point_mass_bin: The bin whose single value has the extra probability p, or ``None``.

    Attributes:
        slope_factors: ``[K]``, positive factors on the slopes of T, set by calibration.
        log_spread: The logarithm of a factor on every component's width, set by calibration.
    """

    slope_factors: Tensor
    log_spread: Tensor
    bin_ranges: Tensor

    def __init__(self, grid: Grid, component_count: int, point_mass_bin: int | None) -> None:
        super().__init__(grid)
        self.component_count, self.point_mass_bin = component_count, point_mass_bin
        self.register_buffer("slope_factors", torch.ones_like(self.spikes))
        self.register_buffer("log_spread", self.spikes.new_zeros(()))
        # Each bin's first position, and the least and greatest fraction of it below a position.
        ranges = self.spikes.new_zeros(3, len(self.spikes))
        ranges[0], ranges[2] = torch.arange(len(self.spikes)) - 1, 1
        ranges[1, 0], ranges[2, -1] = -math.inf, math.inf
        self.register_buffer("bin_ranges", ranges, persistent=False)
        link = self.spikes.new_zeros(3, component_count)  # logits, offsets and log sharpness
        link[1] = torch.arange(component_count) - (component_count - 1) / 2
        self.link = nn.Parameter(link)
        self.log_sharpness = nn.Parameter(self.spikes.new_zeros(()))

    @property
    def in_features(self) -> int:
        return 2 if self.point_mass_bin is None else 3

    @property
    def point_mass_position(self) -> float:
        return math.inf if self.point_mass_bin is None else self.point_mass_bin - 0.5

    def transformation(self) -> Transformation:
        slopes = self.compute_slopes() * self.slope_factors
        return Transformation(slopes.cumsum(0) - TRANSFORMATION_SPAN / 2, slopes)

    def forward(self, output: Tensor) -> Tensor:
        distribution = self.distribution(output[..., None, :])
        positions = torch.arange(self.spikes.shape[0] - 1).to(distribution.location)
        return F.pad(distribution._log_cdf_at(positions).to(output.dtype), (0, 1))

    def distribution(self, output: Tensor) -> TransformedMixture:  # type: ignore[override]
        self.grid.check_scale()
        point_mass = None
        if self.point_mass_bin is not None:
            point_mass = PointMass(output[..., 2], output.new_full((), self.point_mass_position))
        logits, offsets, sharpness = self._compute_link(self.log_spread)
        link = Link(logits.log_softmax(0), offsets, sharpness)
        f, s = self._split_output(output)
        return TransformedMixture(f, s, self.transformation(), link, point_mass, self.grid)

    def interval_nll(
        self, output: Tensor, positions: Tensor, log_spread: Tensor | None = None
    ) -> Tensor:
        """Return minus the log-probability between two positions ``[2, ...]``, for each row.

        ``log_spread`` replaces the attribute, and broadcasts against the rows.
        """
        location, sharpness = self._split_output(output)
        slopes = self.compute_slopes() * self.slope_factors
        # T is linear in its slopes, and a product is faster than indexing in backward.
        starts, minimum, maximum = self.bin_ranges
        lower, upper = (positions[..., None] - starts).clamp(
            minimum, maximum
        ) @ slopes - TRANSFORMATION_SPAN / 2
        log_spread = self.log_spread if log_spread is None else log_spread
        rank = max(location.dim(), log_spread.dim())
        logits, offsets, factors = self._compute_link(log_spread, rank)
        centers, sharpness = torch.addcdiv(location, offsets, sharpness), sharpness * factors
        # σ(b) - σ(a) = σ(b) σ(-a) 2h / (1 + h), with h = tanh((b - a) / 2), does not cancel. On a
        # CPU, sigmoid and tanh are several times faster than softplus and expm1.
        h = ((upper - lower) / 2 * sharpness).tanh()
        masses = ((upper - centers) * sharpness).sigmoid() * (
            (centers - lower) * sharpness
        ).sigmoid()
        probability = (masses * (h / (1 + h)) * (2 * logits.softmax(0))).sum(0)
        if self.point_mass_bin is not None:
            has_mass = self.contains_point_mass(positions).to(probability.dtype)
            probability = probability.lerp(has_mass, output[..., 2].sigmoid())
        return -(probability + MIN_PROBABILITY).log()

    def contains_point_mass(self, positions: Tensor) -> Tensor:
        """Return whether each interval ``[2, ...]`` of positions holds the point mass."""
        position = self.point_mass_position
        return (positions[0] < position) & (position < positions[1])

    def _compute_link(self, log_spread: Tensor, rank: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, offsets and sharpness, ``[C]`` and then ``rank`` unit axes."""
        logits, offsets, log_sharpness = self.link.view(3, -1, *[1] * rank)
        common = SHARPNESS_LR_MULTIPLIER * self.log_sharpness - log_spread
        return LOGIT_LR_MULTIPLIER * logits, offsets, (common + log_sharpness).exp()


class MixtureNetwork(MonotoneBackbone):
    """A :class:`MonotoneBackbone` under a :class:`MixtureHead`, whose arguments it takes.

    Along the directions, p falls if its value is the least and rises if it is the greatest.
    Anywhere else, p depends only on the free features.
    """

    head: MixtureHead

    def __init__(
        self,
        directions: DirectionsLike,
        grid: Grid,
        *,
        component_count: int = 1,
        point_mass_bin: int | None = None,
        **options: Any,
    ) -> None:
        signs = []
        if point_mass_bin is not None:
            signs = [{0: -1, len(grid.thresholds) - 1: 1}.get(point_mass_bin, 0)]
        head = MixtureHead(grid, component_count, point_mass_bin)
        super().__init__(directions, head, signs, **options)
        self.log_sharpness.requires_grad_(False)  # The head's own leaves the link's offsets alone.
