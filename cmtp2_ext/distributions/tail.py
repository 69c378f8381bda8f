"""The shape of an open bin."""

import math

import torch
from torch import Tensor


class Tail:
    """An exponential law for the excess over a bin's inner end, cut off at ``truncation_point``.

    Its survival is S(x) = (exp(-x / scale) - cut) / (1 - cut), and -log S(x) is the *depth* of x.
    With a ``step`` of 1 the excess is rounded down, so its integrals are geometric series.
    """

    def __init__(self, scale: Tensor, truncation_point: Tensor, step: Tensor) -> None:
        self.scale, self.step = scale, step
        self.scaled_truncation = truncation_point / scale
        self.cut, self.retained_mass = (
            (-self.scaled_truncation).exp(),
            -(-self.scaled_truncation).expm1(),
        )
        self.cut_area = torch.where(truncation_point < math.inf, self.cut * truncation_point, 0)

    def depth(self, excess: Tensor) -> Tensor:
        x = (excess / self.scale).clamp_min(0)
        left = torch.where(
            self.scaled_truncation < math.inf, self.scaled_truncation - x, math.inf
        ).clamp_min(0)
        return x - (-(-left).expm1() / self.retained_mass).log()

    def excess(self, depth: Tensor) -> Tensor:
        """The inverse of ``depth``, which is -scale · log(cut + kept · exp(-depth))."""
        free = depth - self.retained_mass.log()
        gap = (free - self.scaled_truncation.clamp_max(1e30)).abs()
        return self.scale * (free.minimum(self.scaled_truncation) - (-gap).exp().log1p())

    def log_density(self, excess: Tensor) -> Tensor:
        """For whole numbers, the log of the mass."""
        unit = torch.where(self.step > 0, -(-1 / self.scale).expm1(), 1 / self.scale)
        return (unit / self.retained_mass).log() - excess / self.scale

    def _area(self, power: int) -> Tensor:
        """The integral of exp(-x / scale) ** power from 0, or its sum from 1."""
        return torch.where(self.step > 0, 1 / (power / self.scale).expm1(), self.scale / power)

    def overshoot(self, excess: Tensor) -> Tensor:
        """E max(X - excess, 0), for an excess from 0 to ``truncation_point``."""
        start = torch.where(self.step > 0, excess.ceil(), excess)
        above = (-start / self.scale).exp() - self.cut
        area = above * (self._area(1) + start - excess) - (self.cut_area - self.cut * start)
        return area / self.retained_mass

    @property
    def mean(self) -> Tensor:
        return self._area(1) - self.cut_area / self.retained_mass

    @property
    def spread(self) -> Tensor:
        """Half the mean distance between two draws, which is the integral of S (1 - S)."""
        squares = self._area(2) * (1 + self.cut) - 2 * self.cut * self._area(1)
        return (
            self.mean
            - (squares + self.cut * self.cut_area / self.retained_mass) / self.retained_mass
        )
