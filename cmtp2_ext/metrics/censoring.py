"""The Kaplan-Meier estimate of the censoring time, whose inverse weights the rows that remain."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_FOLLOW_UP = 0.1  # so that no weight exceeds 10


class Censoring(NamedTuple):
    """G(t), the probability that censoring is later than t. An event precedes a tied censoring."""

    times: Tensor  # [T], the distinct targets of the rows with weight, ascending
    survival: Tensor  # [T + 1], G before each time, and then past the last

    @classmethod
    def estimate(cls, y: Tensor, event: Tensor, weight: Tensor) -> Self:
        mask = weight > 0
        times, ranks = y[mask].unique(return_inverse=True)
        total, censored = (ranks.bincount(values[mask]) for values in (weight, weight * ~event))
        later = F.pad(total.flip(0).cumsum(0).flip(0), (-1, 1))
        survival = torch.where(censored > 0, later / (later + censored), 1).cumprod(0)
        return cls(times.to(weight.dtype), F.pad(survival, (1, 0), value=1))

    def get_survival(self, t: Tensor, *, right: bool) -> Tensor:
        """Return G(t), or its limit from the left."""
        return self.survival[self._search(t, right)]

    def integrate_inverse(self, t: Tensor) -> Tensor:
        """Return ∫ 1 / G from the first time to ``t``, which must not exceed the last time."""
        areas = F.pad((self.times.diff() / self.survival[1:-1]).cumsum(0), (1, 0))
        index = self._search(t, right=False)
        return areas[index] - (self.times[index] - t) / self.survival[index]

    def _search(self, t: Tensor, right: bool) -> Tensor:
        return torch.searchsorted(self.times, t.to(self.times.dtype).contiguous(), right=right)


def compute_censoring_weights(
    y: Tensor, event: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return min(y, cutoff), weights that make it a sample of min(T, cutoff), and the cutoff.

    The cutoff is the last time before which G is at least ``MIN_FOLLOW_UP``.
    """
    censoring = Censoring.estimate(y, event, weight)
    cutoff = censoring.times[censoring.survival[:-1] >= MIN_FOLLOW_UP][-1]
    is_known, y = event | (y >= cutoff), y.minimum(cutoff)
    return y, is_known * weight / censoring.get_survival(y, right=False), cutoff
