"""The classifier's models: a cumulative logit for ordered classes, and a softmax for the others.

Both take a row's class as the trainer's *positions*, ``[2, ...]``, from ``compute_positions``.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtp2_ext._data.directions import DirectionsLike
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.nn.heads import Head
from cmtp2_ext.nn.mixture import MixtureNetwork
from cmtp2_ext.nn.monotone import SHARPNESS_LR_MULTIPLIER, MonotoneBackbone
from cmtp2_ext.nn.transformation import TRANSFORMATION_SPAN, compute_intervals


class OrdinalNetwork(MixtureNetwork):
    """P(y > k) = σ(s · (f - T[k])), in which T increases, and s ignores the constrained features.

    It is a :class:`MixtureNetwork` with one component, and one bin for each class.
    """

    def __init__(self, directions: DirectionsLike, class_count: int, **options: Any) -> None:
        super().__init__(directions, _build_class_grid(class_count), **options)

    @torch.no_grad()
    def initialize_prior(self, frequencies: Tensor) -> None:
        """Start every member near the classes' relative ``frequencies``, ``[K]``."""
        logits = frequencies.cumsum(0)[:-1].logit()
        middle, end = (logits[0] + logits[-1]) / 2, TRANSFORMATION_SPAN / 2
        sharpness = ((logits[-1] - middle) / (0.8 * end)).clamp_min(1)
        heights = F.pad(F.pad((logits - middle) / sharpness, (1, 0), value=-end), (0, 1), value=end)
        self.head.log_widths.copy_(heights.diff().log())
        self.log_sharpness.copy_(sharpness.log() / SHARPNESS_LR_MULTIPLIER)
        self.last.bias[..., 0] = -middle / sharpness

    @torch.no_grad()
    def shift_logits(self, shift: float) -> None:
        """Add ``shift`` to every result of :meth:`compute_logits`."""
        self.head.link[1] += shift / self.head._compute_link(self.head.log_spread)[2]

    def compute_positions(self, y: Tensor) -> Tensor:
        return compute_intervals(self.head.grid.to(y.device), y, None)

    def compute_logits(self, output: Tensor) -> Tensor:
        """Return the logit of P(y > k) for each class but the last, ``[..., K - 1]``."""
        location, sharpness = self.head._split_output(output[..., None, :])
        _, offset, factor = self.head._compute_link(self.head.log_spread)
        heights = self.head.transformation().heights[:-1]
        return ((location - heights) * sharpness + offset) * factor

    def compute_probabilities(self, output: Tensor) -> Tensor:
        """Return the probability of each class, ``[..., K]``."""
        logits = self.compute_logits(output)
        above, below = logits.sigmoid(), (-logits).sigmoid()
        # Of the two equal differences, take the one between the smaller numbers.
        middle = torch.where(
            logits[..., 1:] > 0, below[..., 1:] - below[..., :-1], above[..., :-1] - above[..., 1:]
        )
        return torch.cat([below[..., :1], middle.relu(), above[..., -1:]], -1)


class SoftmaxHead(Head):
    """Reads one logit for each class from the outputs that follow the backbone's f and -log s."""

    log_spread: Tensor

    def __init__(self, class_count: int) -> None:
        super().__init__(_build_class_grid(class_count))
        self.prior_logits = nn.Parameter(torch.zeros(class_count, device="cpu"))
        self.register_buffer("log_spread", torch.zeros((), device="cpu"))

    @property
    def in_features(self) -> int:
        return 2 + len(self.prior_logits)

    def forward(self, output: Tensor, log_spread: Tensor | None = None) -> Tensor:
        """Return the logits, ``[..., K]``. ``log_spread`` replaces the attribute."""
        log_spread = self.log_spread if log_spread is None else log_spread
        return output[..., 2:] * (-log_spread[..., None]).exp() + self.prior_logits

    def interval_nll(
        self, output: Tensor, positions: Tensor, log_spread: Tensor | None = None
    ) -> Tensor:
        log_probabilities = self(output, log_spread).log_softmax(-1)
        classes = positions[0].long().expand(log_probabilities.shape[:-1])
        return -log_probabilities.gather(-1, classes[..., None])[..., 0]


class NominalNetwork(MonotoneBackbone):
    """A softmax over classes without an order. It keeps no direction, so all must be 0."""

    head: SoftmaxHead

    def __init__(self, directions: DirectionsLike, class_count: int, **options: Any) -> None:
        super().__init__(directions, SoftmaxHead(class_count), [1] * class_count, **options)
        self.log_sharpness.requires_grad_(False)

    @torch.no_grad()
    def initialize_prior(self, frequencies: Tensor) -> None:
        """Start every member near the classes' relative ``frequencies``, ``[K]``."""
        self.head.prior_logits.copy_(frequencies.log())

    def compute_positions(self, y: Tensor) -> Tensor:
        return y.expand(2, -1)

    def compute_probabilities(self, output: Tensor) -> Tensor:
        """Return the probability of each class, ``[..., K]``."""
        return self.head(output).softmax(-1)


ClassNetwork = OrdinalNetwork | NominalNetwork


def _build_class_grid(class_count: int) -> Grid:
    """Return a grid with a point mass at each of 0, 1, ..., so that every T[k] is a parameter."""
    values = torch.arange(class_count, dtype=torch.float64, device="cpu")
    thresholds = F.pad(values[:-1], (0, 1), value=torch.inf)
    return Grid(thresholds, values.repeat(2, 1), values.new_zeros(2), values.new_ones(()))
