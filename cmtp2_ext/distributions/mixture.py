"""The estimator's distribution: T(Y) is a mixture of logistics, beside one point mass."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cmtp2_ext._compat import is_concrete_tensor
from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.log_space import log_sigmoid
from cmtp2_ext.distributions.transformed import (
    BLOCK_SIZE,
    MAX_POSITION,
    Transformation,
    Transformed,
)

KNOT_COUNT = 2048  # for each component, in the table that inverts the link
MAX_LOGIT = 800.0  # of a level in float64


class Link:
    """G(z) = Σ_c w_c σ(a_c (z - m_c)), the CDF of the residual z, which all rows share."""

    def __init__(self, log_weights: Tensor, offsets: Tensor, sharpness: Tensor) -> None:
        self.log_weights, self.offsets = to_widest_float(log_weights), to_widest_float(offsets)
        self.sharpness = to_widest_float(sharpness)

    def compute_log_side(self, z: Tensor, sign: int) -> Tensor:
        """Return log G(z) if ``sign`` is 1, and log(1 - G(z)) if it is -1."""
        terms = log_sigmoid(sign * self._standardize(z))
        return (terms + _to_leading(self.log_weights, z)).logsumexp(0).clamp_max(0.0)

    def compute_log_density(self, z: Tensor) -> Tensor:
        scores, log_factors = self._standardize(z), self.log_weights + self.sharpness.log()
        terms = log_sigmoid(scores) + log_sigmoid(-scores)
        return (terms + _to_leading(log_factors, z)).logsumexp(0)

    def invert(self, logit: Tensor) -> Tensor:
        """Return the z at which G has this logit. Interpolation keeps it nondecreasing."""
        if self.offsets.shape[0] == 1:
            return self.offsets[0] + logit / self.sharpness[0]
        knots, logits = self._table
        upper = torch.bucketize(logit.contiguous(), logits).clamp(1, knots.shape[0] - 1)
        fraction = (logit - logits[upper - 1]) / (logits[upper] - logits[upper - 1])
        z = torch.addcmul(knots[upper - 1], fraction, knots[upper] - knots[upper - 1])
        return torch.where(logit.isinf(), logit, z)

    @functools.cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        limit = self.offsets.new_tensor(MAX_LOGIT).asinh()
        scores = (limit * torch.linspace(-1, 1, KNOT_COUNT, dtype=limit.dtype).to(limit)).sinh()
        knots = (self.offsets[:, None] + scores / self.sharpness[:, None]).flatten().sort().values
        logits = self.compute_log_side(knots, 1) - self.compute_log_side(knots, -1)
        return knots, logits.cummax(0).values

    def _standardize(self, z: Tensor) -> Tensor:
        return (z - _to_leading(self.offsets, z)) * _to_leading(self.sharpness, z)


class PointMass(NamedTuple):
    logit: Tensor  # of its probability in each row
    position: Tensor  # [], inside the bin of its value


class TransformedMixture(GridDistribution):
    """P(Y <= b) = p [b >= v] + (1 - p) G(s (T(b) - f)), with f, s and p for each row.

    ``location`` is f, ``sharpness`` is s, and ``point_mass`` gives p and v. Without it, p is 0.
    """

    def __init__(
        self,
        location: Tensor,
        sharpness: Tensor,
        transformation: Transformation,
        link: Link,
        point_mass: PointMass | None,
        grid: Grid,
    ) -> None:
        self.location, self.sharpness = to_widest_float(location), to_widest_float(sharpness)
        self.transformation, self.link = Transformation(*map(to_widest_float, transformation)), link
        self.point_mass = point_mass and PointMass(*map(to_widest_float, point_mass))
        super().__init__(grid, location.shape, location.dtype)

    def __repr__(self) -> str:
        return f"TransformedMixture(location: {list(self.batch_shape)}, {self.grid})"

    def expand(
        self, batch_shape: tuple[int, ...] | list[int], _instance: None = None
    ) -> "TransformedMixture":
        return self._replace_rows(*(row.to(self.dtype).expand(batch_shape) for row in self._rows))

    def quantiles(self, levels: Tensor) -> Tensor:
        size = max(BLOCK_SIZE // max(levels.shape[0], 1), 1)
        if not is_concrete_tensor(self.location) or self.location.numel() <= size:
            return super().quantiles(levels).contiguous()
        blocks = zip(*(row.reshape(-1).split(size) for row in self._rows), strict=True)
        results = [
            GridDistribution.quantiles(self._replace_rows(*block), levels) for block in blocks
        ]
        return torch.cat(results).reshape(*self.batch_shape, levels.shape[0])

    @property
    def mean(self) -> Tensor:
        """Return the mean. With censoring, it is that of the time cut off at the last event."""
        link, f, s = self.link, self.location, self.sharpness
        components = Transformed(
            f + _to_leading(link.offsets, f) / s,
            s * _to_leading(link.sharpness, f),
            self.transformation,
            self.grid,
        )
        mean = (components.mean * _to_leading(link.log_weights.exp(), f)).sum(0)
        if self.point_mass:
            value = self.grid.values(self.point_mass.position)
            mean = value + (mean - value) * (-self.point_mass.logit).sigmoid()
        low, high = to_widest_float(self.grid.bounds).minimum(self.grid.horizon)
        return mean.clamp(low[0], high[-1]).to(self.target_dtype)

    @property
    def _rows(self) -> list[Tensor]:
        """The tensors that have the batch shape."""
        return [self.location, self.sharpness, *(self.point_mass or ())[:1]]

    def _replace_rows(
        self, location: Tensor, sharpness: Tensor, *logit: Tensor
    ) -> "TransformedMixture":
        point_mass = self.point_mass and self.point_mass._replace(logit=logit[0])
        parts = self.transformation, self.link, point_mass, self.grid
        return TransformedMixture(location, sharpness, *parts)

    def _compute_residual(self, t: Tensor) -> Tensor:
        z = self.sharpness * (
            self.transformation.at(t.clamp(-MAX_POSITION, MAX_POSITION)) - self.location
        )
        return torch.where(t.isinf(), t, z)

    def _compute_log_side(self, t: Tensor, sign: int) -> Tensor:
        log_side = self.link.compute_log_side(self._compute_residual(t), sign)
        if not self.point_mass:
            return log_side
        logit, position = self.point_mass
        has_mass = t >= position if sign > 0 else t < position
        without_mass = log_side + log_sigmoid(-logit)
        with_mass = without_mass.logaddexp(log_sigmoid(logit)).clamp_max(0.0)
        return torch.where(has_mass, with_mass, without_mass)

    def _log_cdf_at(self, t: Tensor) -> Tensor:
        return self._compute_log_side(t, 1)

    def _log_survival_at(self, t: Tensor) -> Tensor:
        return self._compute_log_side(t, -1)

    def _log_density_at(self, t: Tensor) -> Tensor:
        slope = self.transformation.slopes.take(self.transformation.bins(t))
        log_density = self.link.compute_log_density(self._compute_residual(t))
        log_density = log_density + (self.sharpness * slope).log()
        return log_density + log_sigmoid(-self.point_mass.logit) if self.point_mass else log_density

    def _position_of(self, p: Tensor) -> Tensor:
        if not self.point_mass:
            return self._invert_logit(p.log() - (-p).log1p())
        logit, position = self.point_mass
        mass, rest = logit.sigmoid(), (-logit).sigmoid()
        below = rest * self.link.compute_log_side(self._compute_residual(position), 1).exp()
        # Each branch takes the logit of the level within the rest of the distribution.
        is_above = (p > below + mass) | (p == 1)
        lower = torch.where(is_above, p - mass, p)
        upper = torch.where(is_above, 1 - p, rest - p)
        t = self._invert_logit(lower.clamp_min(0.0).log() - upper.clamp_min(0.0).log())
        return torch.where(is_above, t.fmax(position), t.fmin(position))

    def _invert_logit(self, logit: Tensor) -> Tensor:
        return self.transformation.inverse(self.location + self.link.invert(logit) / self.sharpness)


def _to_leading(values: Tensor, like: Tensor) -> Tensor:
    """Return ``values``, ``[C]``, as an axis that broadcasts in front of the axes of ``like``."""
    return values.view(-1, *[1] * like.dim())
