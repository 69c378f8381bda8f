"""The head of a transformation model (Hothorn, Möst and Bühlmann 2018)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions.grid import Grid, GridLike
from cmtp2_ext.distributions.likelihoods import Reduction, reduce_losses
from cmtp2_ext.distributions.log_space import log_sigmoid
from cmtp2_ext.distributions.transformed import MAX_POSITION, Transformation, Transformed
from cmtp2_ext.distributions.validation import validate_event, validate_per_row
from cmtp2_ext.nn.heads import Head

KNOT_COUNT = 8  # of T's log slope
TRANSFORMATION_SPAN = 6.0  # of T over the grid, so that f is of order 1 in any units
MIN_SLOPE_FRACTION = 0.005  # of the span, divided evenly among the bins, so that no slope is 0
SLOPE_LR_MULTIPLIER = 3.0  # T's parameters must change more than a weight does
INITIAL_UNIFORMITY = 0.6  # 0 starts T as a straight line, and 1 with equal steps at the thresholds
MAX_LOG_SCALE = 30.0


class TransformationHead(Head):
    """Maps (f, -log s), ``[..., 2]``, to log σ(s · (T(b) - f)) at each threshold, ``[..., K]``.

    The head learns T, which rises for any weights and spans about -3 to 3 over the grid. It gives
    no order between rows by itself: that takes a monotone f, and an s that ignores the features
    of that order, as in :class:`MonotoneNetwork`.

    Args:
        thresholds: A :class:`Grid`, or ascending values.

    Example:
        >>> head = TransformationHead([0.0, 1.0, 2.0])
        >>> head(torch.zeros(2)).exp().detach()
        tensor([0.1824, 0.5000, 0.8176, 1.0000])
    """

    log_widths: Tensor
    spikes: Tensor

    def __init__(self, thresholds: GridLike) -> None:
        super().__init__(thresholds)
        log_widths, spikes, trend = _compute_initial_state(self.grid)
        dtype = torch.get_default_dtype()
        self.register_buffer("log_widths", log_widths.to(dtype))
        self.register_buffer("spikes", spikes.to(dtype))
        self.log_slopes = nn.Parameter(
            (-INITIAL_UNIFORMITY / SLOPE_LR_MULTIPLIER * trend).to(dtype)
        )
        self.log_jumps = nn.Parameter(torch.zeros_like(self.spikes))

    @property
    def in_features(self) -> int:
        """The number of outputs that the network must have, which is 2."""
        return 2

    def transformation(self) -> Transformation:
        slopes = self.compute_slopes()
        return Transformation(slopes.cumsum(0) - TRANSFORMATION_SPAN / 2, slopes)

    def compute_slopes(self) -> Tensor:
        """Return T's increase in each bin: its width times a smooth slope, or a learnt jump."""
        bin_count = self.spikes.shape[0]
        log_factors = torch.addcmul(
            interpolate_knots(self.log_slopes, bin_count), self.spikes, self.log_jumps
        )
        log_increments = torch.add(self.log_widths, log_factors, alpha=SLOPE_LR_MULTIPLIER)
        fractions = log_increments.softmax(0, torch.promote_types(log_factors.dtype, torch.float32))
        return (
            fractions * (TRANSFORMATION_SPAN * (1 - MIN_SLOPE_FRACTION))
            + TRANSFORMATION_SPAN * MIN_SLOPE_FRACTION / bin_count
        )

    def forward(self, output: Tensor) -> Tensor:
        """Return the log-CDF, ``[..., K]``, whose last column is 0."""
        location, sharpness = self._split_output(output)
        heights = self.transformation().heights[:-1].to(location.dtype)
        return F.pad(log_sigmoid(sharpness[..., None] * (heights - location[..., None])), (0, 1))

    def distribution(self, output: Tensor) -> Transformed:
        """Return one distribution for each row. Beyond the grid's ends, T is linear."""
        self.grid.check_scale()
        return Transformed(*self._split_output(output), self.transformation(), self.grid)

    def nll(
        self,
        output: Tensor,
        y: Tensor,
        *,
        event: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Return the negative log-probability of each target's bin.

        Args:
            output: (f, -log s) for each row, ``[..., 2]``.
            y: The targets, one for each row.
            event: False where ``y`` is censored. The probability is then that of exceeding it.
            weight: The weight of each row.
            reduction: ``"mean"``, ``"sum"`` or ``"none"``.

        Returns:
            A scalar, or one value for each row.

        Raises:
            ValueError: If a shape is wrong, or a weight is negative.
        """
        batch_shape = self._validate_input("output", output).shape[:-1]
        y = validate_per_row("y", y, batch_shape, output.device)
        event_observed = (
            None if event is None else validate_event(event, batch_shape, output.device)
        )
        losses = self.interval_nll(output, compute_intervals(self.grid, y, event_observed))
        return reduce_losses(torch.where(y.isnan(), math.nan, losses), weight, reduction)

    def interval_nll(self, output: Tensor, positions: Tensor) -> Tensor:
        """Return the negative log-probability between two positions ``[2, ...]``, for each row."""
        location, sharpness = self._split_output(output)
        lower, upper = self.transformation().at(positions.to(location.dtype))
        # σ(b) - σ(a) = σ(b) σ(-a) (1 - exp(a - b)), which does not cancel in either tail.
        outside = F.softplus((lower - location) * sharpness)
        outside = outside + F.softplus((location - upper) * sharpness)
        return outside - (-((lower - upper) * sharpness).expm1()).log()

    def _split_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        location, log_scale, *_ = self._validate_input("output", output).unbind(-1)
        return location, (-log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE)).exp()


def compute_intervals(
    grid: Grid, y: Tensor, event_observed: Tensor | None, part_count: int = 1
) -> Tensor:
    """Return the positions around each target, ``[2, ...]``, in closed bins of equal parts.

    An open bin stays whole, so an outlier weighs no more than any other target in it.
    """
    k, last_bin_index = grid.bins(y), grid.thresholds.shape[0] - 1
    if (
        part_count == 1 and event_observed is None
    ):  # The positions would take a third of a training step.
        return torch.stack(
            [
                torch.where(k == 0, -MAX_POSITION, k - 1),
                torch.where(k == last_bin_index, MAX_POSITION, k),
            ]
        )
    start, stop = (t.nan_to_num() for t in grid.positions(y))
    first = ((start - k + 1) * part_count).floor().clamp(0, part_count - 1)
    last = ((stop - k + 1) * part_count).ceil().clamp_max(part_count).maximum(first + 1)
    lower = torch.where(
        k == 0, -MAX_POSITION, k - 1 + torch.where(k == last_bin_index, 0, first / part_count)
    )
    upper = torch.where(
        k == last_bin_index, MAX_POSITION, k - 1 + torch.where(k == 0, 1, last / part_count)
    )
    if event_observed is not None:
        lower = torch.where(event_observed, lower, stop.clamp(-MAX_POSITION, MAX_POSITION / 2))
        upper = torch.where(event_observed, upper, MAX_POSITION)
    return torch.stack([lower, upper])


def interpolate_knots(values: Tensor, bin_count: int) -> Tensor:
    """Interpolate linearly from ``[..., KNOT_COUNT]`` to ``[..., bin_count]``."""
    interpolated = F.interpolate(
        values.view(1, -1, KNOT_COUNT), bin_count, mode="linear", align_corners=True
    )
    return interpolated.view(*values.shape[:-1], bin_count)


def _compute_initial_state(grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Return each bin's log width, whether it is a point mass, and the trend at the knots."""
    (low, high), scales = to_widest_float(grid.bounds), to_widest_float(grid.tail_scales)
    spikes = torch.cat([scales[:1] == 0, (low == high)[1:-1], scales[1:] == 0])
    widths = torch.cat([scales[:1], (high - low + grid.step)[1:-1], scales[1:]])
    is_finite = (widths > 0) & widths.isfinite()
    log_widths = torch.where(is_finite, widths, 1).log()
    log_widths = (log_widths - log_widths.sum() / is_finite.sum().clamp_min(1)) * is_finite

    # An outlier can make a bin wider than all the others together, so deviations are clamped.
    identity = torch.eye(KNOT_COUNT, dtype=low.dtype, device=low.device)
    hat_basis, differences = interpolate_knots(identity, len(widths)), identity.diff()
    normal = (
        (hat_basis * is_finite) @ hat_basis.T + 0.05 * differences @ differences.T + 1e-6 * identity
    )
    trend = torch.linalg.solve(normal, hat_basis @ log_widths.clamp(-8, 8))
    smooth = trend @ hat_basis
    return smooth + (log_widths - smooth).clamp(-3, 3) * is_finite, spikes, trend
