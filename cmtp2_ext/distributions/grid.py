"""A grid: the thresholds of a log-CDF, and the shape of the targets inside each bin."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._compat import is_concrete_tensor, is_exporting, mark_constant_result
from cmtp2_ext._dtypes import get_widest_float_dtype, promote_to_float, to_widest_float
from cmtp2_ext._validation import check_real_tensor
from cmtp2_ext.distributions.tail import Tail

# A point mass at an open end of integers leaves exp(-1 / this) = 1e-9 to the next integer.
MIN_TAIL_SCALE = 0.048


class Grid:
    """Ascending thresholds that cut the targets into K bins, (b[k-1], b[k]], and each bin's shape.

    :func:`tail_dense_thresholds` reads the shape from the training targets. From plain values, it
    is uniform in each closed bin, and exponential in the two open ones, with the neighbour's width
    as its scale. ``Grid(**grid.state())`` rebuilds a grid.

    Attributes:
        thresholds: ``[K]``. The last is +inf, which is added unless the values end in it.
        bounds: ``[2, K]``, the least and the greatest value of each bin, equal at a point mass.
        tail_scales: ``[2]``, of the first and the last bin; 0 at a point mass, inf if unknown.
        step: 1 if the targets are integers, and otherwise 0.

    Example:
        >>> Grid([0.0, 1.0, 3.0]).means
        tensor([-1.0000,  0.5000,  2.0000,  5.0000], dtype=torch.float64)
    """

    def __init__(
        self,
        thresholds: Tensor | Sequence[float],
        bounds: Tensor | None = None,
        tail_scales: Tensor | None = None,
        step: Tensor | None = None,
    ) -> None:
        if bounds is None or tail_scales is None or step is None:
            thresholds = _append_infinity(thresholds)
            bounds = torch.stack([F.pad(thresholds, (1, -1), value=-math.inf), thresholds])
            widths = bounds[1] - bounds[0]
            tail_scales, step = torch.stack([widths[1], widths[-2]]), thresholds.new_zeros(())
        assert isinstance(thresholds, Tensor)
        self.thresholds, self.bounds = thresholds, bounds
        self.tail_scales, self.step = tail_scales, step

    def state(self) -> dict[str, Tensor]:
        """Return the four attributes by name, as a head's ``state_dict`` stores them."""
        return {
            "thresholds": self.thresholds,
            "bounds": self.bounds,
            "tail_scales": self.tail_scales,
            "step": self.step,
        }

    def to(self, device: torch.device | str) -> "Grid":
        """Return the grid on another device. It is rounded only if that device has no float64."""
        device, dtype = torch.device(device), self.thresholds.dtype
        if get_widest_float_dtype(device) == torch.float32:
            dtype = torch.float32
        elif device == self.thresholds.device:
            return self
        state = {name: value.to(dtype).to(device) for name, value in self.state().items()}
        state["thresholds"] = F.pad(self.edges(dtype), (0, 1), value=math.inf).to(device)
        return Grid(**state)

    def __repr__(self) -> str:
        return f"Grid({len(self.thresholds)} bins)"

    @property
    def horizon(self) -> Tensor:
        """Return the time of the last event if the targets were censored, and otherwise inf."""
        return torch.where(self.bounds[0, -1] == math.inf, self.bounds[1, -2], math.inf)

    def check_scale(self) -> None:
        if (
            self.thresholds.shape[0] == 2
            and is_concrete_tensor(self.step)
            and self.tail_scales.isinf().any()
        ):
            raise ValueError(
                "grid has one finite threshold, so it has no scale for its bins; give it more "
                "thresholds, or make it with tail_dense_thresholds(y)"
            )

    def edges(self, dtype: torch.dtype) -> Tensor:
        """Return the finite thresholds in a dtype, so that a float32 0.1 ends a bin at 0.1."""
        edges = self.thresholds[:-1].to(dtype)
        if dtype.itemsize >= self.thresholds.dtype.itemsize:
            return edges
        # Rounding must not swallow the next bin, which may be a point mass.
        greatest = self.bounds[1, 1:].to(dtype)
        return edges.minimum(greatest.nextafter(torch.full_like(greatest, -math.inf)))

    def bins(self, y: Tensor) -> Tensor:
        """Return the index of the bin that holds each target."""
        y = promote_to_float(y)
        return torch.bucketize(y.contiguous(), self.edges(y.dtype))

    # A *position* places a target among the bins. Threshold k is at position k, and a closed bin's
    # share of its mass is linear in between. In an open bin the position moves on by the depth in
    # the tail. A point mass or an integer owns an interval of positions.

    def positions(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two ends of each target's positions. They are equal where it has no mass."""
        k, y, low, high, past_low, at_low = self._locate(y)
        last_index, step, (lower, upper) = self.thresholds.shape[0] - 1, self.step, self.tails()
        width = torch.where(low < high, high - low + step, 1)
        edges = torch.arange(last_index, dtype=y.dtype, device=y.device)
        edges = F.pad(F.pad(edges, (1, 0), value=-math.inf), (0, 1), value=math.inf)

        def position(end: Tensor, passed: Tensor) -> Tensor:
            t = k - 1 + ((end - low) / width).clamp(0, 1)
            t = torch.where(k == 0, -lower.depth(high + step - end), t)
            t = torch.where(k == last_index, last_index - 1 + upper.depth(end - low), t)
            return torch.where((low == high) & ~y.isnan(), _select(edges, k + passed), t)

        start, stop = torch.where(step > 0, y.ceil(), y), torch.where(step > 0, y.floor() + 1, y)
        return position(start, past_low), position(stop, at_low)

    def values(self, positions: Tensor) -> Tensor:
        """Return the target at each position, in the positions' dtype. It is nondecreasing."""
        t, last_index = positions, self.thresholds.shape[0] - 1
        low, high = to_widest_float(self.bounds)
        step, is_point_mass = to_widest_float(self.step), low == high
        # The open bins start as points at their inner ends, and their excess is added.
        start = torch.cat([high[:1] + step, low[1:]])
        width = F.pad((high - low + step)[1:-1], (1, 1))
        ceiling = t.ceil().clamp(0, last_index)
        k = ceiling.long().clamp(0, last_index)  # NaN has no index
        y = _select(start, k) + _select(width, k) * (t - ceiling + 1).clamp(0, 1)
        # Two shortcuts read values, which would block on a GPU.
        is_readable = t.is_cpu and is_concrete_tensor(t) and is_concrete_tensor(high)
        if not (is_readable and ((t > 0) & (t <= last_index - 1)).all()):
            (lower, upper), depth = self.tails(), (t - (last_index - 1)).relu()
            is_linear = is_readable and bool(high[-1] == math.inf)  # an unbounded tail
            excess = upper.scale * depth if is_linear else upper.excess(depth)
            y = y + torch.where(is_point_mass[-1], 0, excess)
            y = y - torch.where(is_point_mass[0] | (t > 0), 0, lower.excess((-t).relu()))
        y = torch.where(step > 0, y.ceil() - 1, y)
        return y.maximum(_select(low, k)).minimum(_select(high, k))

    def log_share(self, y: Tensor) -> Tensor:
        """Return the log of each target's density or probability, given its bin."""
        k, y, low, high, past_low, at_low = self._locate(y)
        lower, upper = self.tails()
        log_fraction = -(high - low + self.step).log()
        log_fraction = torch.where(k == 0, lower.log_density(high - y), log_fraction)
        log_fraction = torch.where(
            k == self.thresholds.shape[0] - 1, upper.log_density(y - low), log_fraction
        )
        # Within the grid's ends, the bin holds whatever target the thresholds put in it.
        possible = (y >= self.bounds[0, 0]) & (y <= self.bounds[1, -1])
        possible = possible & ((self.step == 0) | (y == y.floor()))
        possible = torch.where(low == high, at_low & ~past_low, possible) | y.isnan()
        return torch.where(possible, torch.where(low == high, 0, log_fraction), -math.inf)

    @property
    def means(self) -> Tensor:
        """Return each bin's mean, ``[K]``. Past the last event it is the time of that event."""
        (low, high), (lower, upper) = to_widest_float(self.bounds), self.tails()
        means = torch.cat(
            [high[:1] - lower.mean, (low / 2 + high / 2)[1:-1], low[-1:] + upper.mean]
        )
        return torch.where(low == high, low, means).minimum(self.horizon)

    @property
    def spreads(self) -> Tensor:
        """Return half the mean distance between two draws from each bin, ``[K]``."""
        (low, high), (lower, upper) = to_widest_float(self.bounds), self.tails()
        width = (high - low + self.step)[1:-1]
        closed = (width - self.step / width) / 6
        return torch.where(
            low == high, 0, torch.cat([lower.spread[None], closed, upper.spread[None]])
        )

    def distances(self, y: Tensor) -> Tensor:
        """Return the mean distance from each target to a draw from its own bin."""
        k, y, low, high, _, _ = self._locate(y)
        (lower, upper), step = self.tails(), self.step
        inside = y.maximum(low).minimum(high)
        x, width = inside - low, high - low + step
        count = torch.where(step > 0, x.ceil(), x)  # the length or number of values below x
        distance = (width - step) / 2 - x + count * (2 * x - count + step) / width
        for end, tail, excess in (
            (k == 0, lower, high - inside),
            (k == self.thresholds.shape[0] - 1, upper, x),
        ):
            distance = torch.where(end, excess - tail.mean + 2 * tail.overshoot(excess), distance)
        return torch.where(low == high, 0, distance) + (y - inside).abs()

    def _locate(self, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Return the bin, the widened target, the bin's bounds, y > low and y >= low."""
        y = promote_to_float(y)
        k, bounds = self.bins(y), to_widest_float(self.bounds)
        low, high = _select(bounds[0], k), _select(bounds[1], k)
        rounded = low.to(y.dtype)
        return k, to_widest_float(y), low, high, y > rounded, y >= rounded

    def tails(self) -> tuple[Tail, Tail]:
        bounds, step = to_widest_float(self.bounds), to_widest_float(self.step)
        scales = to_widest_float(self.tail_scales)
        scales = torch.where(scales > 0, scales, MIN_TAIL_SCALE)
        truncation_points = torch.where(
            bounds[0] < bounds[1], bounds[1] - bounds[0] + step, math.inf
        )
        return Tail(scales[0], truncation_points[0], step), Tail(
            scales[1], truncation_points[-1], step
        )


GridLike = Grid | Tensor | Sequence[float]


def as_grid(grid: GridLike) -> Grid:
    return grid if isinstance(grid, Grid) else Grid(grid)


def _select(values: Tensor, k: Tensor) -> Tensor:
    """Return ``values[k]``, several times faster."""
    return values.index_select(0, k.flatten()).view(k.shape)


def _append_infinity(thresholds: Tensor | Sequence[float]) -> Tensor:
    """Return a checked copy of the thresholds, with +inf added unless they end in it."""
    has_infinity = _ends_in_infinity(thresholds)
    if not isinstance(thresholds, Tensor):
        dtype = None if hasattr(thresholds, "dtype") else torch.float64
        thresholds = torch.tensor(thresholds, dtype=dtype, device="cpu")
    check_real_tensor("thresholds", thresholds)
    grid = promote_to_float(thresholds.detach())
    if grid.dim() != 1:
        raise ValueError(f"thresholds must have shape [K], got {list(grid.shape)}")
    if has_infinity:  # NaN if a compiled function is later given thresholds with no top
        grid = torch.where(grid[-1] == math.inf, grid[:-1], math.nan)
    if is_concrete_tensor(grid) and not (
        len(grid) and grid.isfinite().all() and (grid.diff() > 0).all()
    ):
        raise ValueError(
            "thresholds must be one or more finite values that strictly ascend, optionally "
            "followed by +inf; tail_dense_thresholds(y) makes such a grid"
        )
    return F.pad(grid, (0, 1), value=math.inf)


@mark_constant_result
def _ends_in_infinity(thresholds: Tensor | Sequence[float]) -> bool:
    """Return whether the last threshold is +inf, which ``torch.compile`` must know."""
    if not isinstance(thresholds, Tensor):
        return math.inf in np.ravel(thresholds)[-1:]
    hidden = thresholds.is_meta or is_exporting()
    return not hidden and math.inf in thresholds.flatten()[-1:].tolist()
