"""The distribution of a transformation model: T(Y) is logistic, with a location and a scale."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cmtp2_ext._compat import is_concrete_tensor
from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.log_space import log_sigmoid

MAX_POSITION = 1e12  # An infinite position would give inf * 0 in backward.
TAIL_NODE_COUNT = 16  # for the mean of an open bin
BLOCK_SIZE = 2**16  # Entries worked on at a time, so that intermediate tensors stay in the cache.


class Transformation(NamedTuple):
    """T, as a function of the position on a grid. It is linear in each bin, open or closed."""

    heights: Tensor  # [K], at positions 0 to K - 1; all but the last are thresholds
    slopes: Tensor  # [K], positive

    def bins(self, t: Tensor) -> Tensor:
        return t.ceil().clamp(0.0, MAX_POSITION).long().clamp(0, self.slopes.shape[0] - 1)

    def at(self, t: Tensor) -> Tensor:
        k = self.bins(t)
        return torch.addcmul(self.heights.take(k), t - k, self.slopes.take(k))

    def inverse(self, height: Tensor) -> Tensor:
        if is_concrete_tensor(height):
            k = torch.bucketize(height.contiguous(), self.heights[:-1])
        else:  # ONNX has no search.
            k = (height[..., None] > self.heights[:-1]).sum(-1)
        return k + (height - self.heights[k]) / self.slopes[k]


class Transformed(GridDistribution):
    """P(Y <= b) = σ(s · (T(b) - f)), with ``location`` f and ``sharpness`` s for each row."""

    def __init__(
        self, location: Tensor, sharpness: Tensor, transformation: Transformation, grid: Grid
    ) -> None:
        self.location, self.sharpness = to_widest_float(location), to_widest_float(sharpness)
        self.transformation = Transformation(*map(to_widest_float, transformation))
        super().__init__(grid, location.shape, location.dtype)

    def __repr__(self) -> str:
        return f"Transformed(location: {list(self.batch_shape)}, {self.grid})"

    def expand(
        self, batch_shape: tuple[int, ...] | list[int], _instance: None = None
    ) -> "Transformed":
        f, s = (part.to(self.dtype).expand(batch_shape) for part in (self.location, self.sharpness))
        return Transformed(f, s, self.transformation, self.grid)

    def quantiles(self, levels: Tensor) -> Tensor:
        blocks = [
            GridDistribution.quantiles(block, levels)
            for block in self._split_blocks(levels.shape[0])
        ]
        return torch.cat(blocks).reshape(*self.batch_shape, levels.shape[0])

    @property
    def mean(self) -> Tensor:
        """Return the mean. With censoring, it is that of the time cut off at the last event."""
        means = [
            block._compute_mean() for block in self._split_blocks(self.grid.thresholds.shape[0])
        ]
        return torch.cat(means).reshape(self.batch_shape).to(self.target_dtype)

    def _split_blocks(self, column_count: int) -> list["Transformed"]:
        f, s = self.location.reshape(-1), self.sharpness.reshape(-1)
        row_count = max(BLOCK_SIZE // max(column_count, 1), 1)
        parts = (
            zip(f.split(row_count), s.split(row_count), strict=True)
            if is_concrete_tensor(f)
            else [(f, s)]
        )
        return [Transformed(f, s, self.transformation, self.grid) for f, s in parts]

    def _compute_mean(self) -> Tensor:
        """Return the least value plus the integral of the survival function above it."""
        f, s = self.location[:, None], self.sharpness[:, None]
        heights, slopes = self.transformation
        (low, high), step = (
            to_widest_float(self.grid.bounds).minimum(self.grid.horizon),
            self.grid.step,
        )
        # A run of whole numbers counts as the line through its steps.
        margin = torch.where(low < high, step / 2, 0)[1:-1]
        lower_edges = torch.cat([low[1:-1] - margin, low[-1:]])
        upper_edges = torch.cat([high[:1], high[1:-1] + margin])

        z = s * (f - heights[:-1])
        mean_survival = _average_sigmoid(z, s * slopes[1:-1])
        mean = (
            upper_edges[0]
            + z.sigmoid() @ (lower_edges - upper_edges)
            + mean_survival @ (upper_edges[1:] - lower_edges[:-1])
        )

        # In an open bin, quadrature over the fraction of the bin's mass that lies further out.
        angles = (
            torch.arange(0.5, TAIL_NODE_COUNT, dtype=z.dtype, device=z.device)
            * math.pi
            / TAIL_NODE_COUNT
        )
        fractions, weights = (1 - angles.cos()) / 2, angles.sin() / angles.sin().sum()
        for k, edge, sign in ((0, upper_edges[0], -1), (-1, lower_edges[-1], 1)):
            log_mass = log_sigmoid(sign * z[:, k])
            log_survival = log_mass[:, None] + fractions.log()
            height = f + sign * ((-log_survival.expm1()).log() - log_survival) / s
            t = (height - heights[:-1][k]) / slopes[k] + (0 if k == 0 else slopes.shape[0] - 2)
            excess = self.grid.values(t).minimum(self.grid.horizon) - edge
            mean = mean + log_mass.exp() * (excess @ weights)
        return mean.clamp(low[0], high[-1])

    def _compute_logit(self, t: Tensor) -> Tensor:
        z = self.sharpness * (
            self.transformation.at(t.clamp(-MAX_POSITION, MAX_POSITION)) - self.location
        )
        return torch.where(t.isinf(), t, z)

    def _log_cdf_at(self, t: Tensor) -> Tensor:
        return log_sigmoid(self._compute_logit(t))

    def _log_survival_at(self, t: Tensor) -> Tensor:
        return log_sigmoid(-self._compute_logit(t))

    def _log_density_at(self, t: Tensor) -> Tensor:
        z, slope = (
            self._compute_logit(t),
            self.transformation.slopes.take(self.transformation.bins(t)),
        )
        return log_sigmoid(z) + log_sigmoid(-z) + (self.sharpness * slope).log()

    def _position_of(self, p: Tensor) -> Tensor:
        logit = p.log() - (-p).log1p()
        return self.transformation.inverse(self.location + logit / self.sharpness)


def _average_sigmoid(z: Tensor, decrements: Tensor) -> Tensor:
    """Return the mean of σ between neighbours in a descending ``z``, without cancellation."""
    right, upper = z > 0, z[:, :-1]
    linear_parts = torch.where(right[:, 1:], decrements, torch.where(right[:, :-1], upper, 0))
    bounded_parts = log_sigmoid(torch.where(right, z, -z)).diff()
    return torch.where(
        decrements > 1e-4,
        (linear_parts + bounded_parts) / decrements,
        (upper - decrements / 2).sigmoid(),
    )
