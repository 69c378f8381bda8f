"""Distributions that take their support from a grid."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from cmtp2_ext._dtypes import get_widest_float_dtype, promote_to_float, to_widest_float
from cmtp2_ext._validation import check_real_tensor
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.log_space import log_diff_exp
from cmtp2_ext.distributions.quadrature import iter_nodes, to_open_unit_interval
from cmtp2_ext.distributions.validation import check_levels, should_validate

MIN_INTERVAL_WIDTH = 1e-4  # Below this, the density is more accurate than a CDF difference.
MIN_POSITION = -40.0  # replaces position -inf, where the density is a limit
# Nodes in a bin for the variance. A tail, or the steps between integers, need the greater count.
SMOOTH_NODE_COUNT, ROUGH_NODE_COUNT = 32, 256


class GridDistribution(Distribution):
    """A continuous distribution of the position on a grid, which the grid maps to a target.

    A subclass defines that distribution in four methods, which broadcast against the batch shape.
    Probabilities have ``dtype``, and targets the wider of that and the grid's dtype.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012
    support = constraints.real

    def __init__(
        self,
        grid: Grid,
        batch_shape: torch.Size,
        dtype: torch.dtype,
        validate_args: bool | None = None,
    ) -> None:
        self.grid, self.dtype = grid, dtype
        self.target_dtype = torch.promote_types(dtype, grid.thresholds.dtype)
        super().__init__(batch_shape, validate_args=validate_args)

    def _log_cdf_at(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_survival_at(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_density_at(self, t: Tensor) -> Tensor:
        raise NotImplementedError

    def _position_of(self, p: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def variance(self) -> Tensor:
        """The variance. With censoring, that of the time truncated at the last event."""
        mean = to_widest_float(self.mean)
        return sum(self._iter_second_moments(mean), torch.zeros_like(mean)).to(self.target_dtype)

    def _iter_second_moments(self, centre: Tensor) -> Iterator[Tensor]:
        """Yield each bin's E[(Y - centre)²; Y in the bin], by quadrature over the bin's levels."""
        last_bin, start = self.grid.thresholds.shape[0] - 1, torch.zeros_like(centre)
        for k in range(last_bin + 1):
            end = self._log_cdf_at(centre.new_full((), k)).exp() if k < last_bin else start * 0 + 1
            total, is_smooth = start * 0, 0 < k < last_bin and not self.grid.step
            for nodes, weights in iter_nodes(
                SMOOTH_NODE_COUNT if is_smooth else ROUGH_NODE_COUNT, centre
            ):
                t = self._position_of(to_open_unit_interval(start + (end - start) * nodes))
                errors = self.grid.values(t).minimum(self.grid.horizon) - centre
                total = total + (weights * errors.square()).sum(0)
            yield total * (end - start)
            start = end

    def cdf(self, value: Tensor | float) -> Tensor:
        """Return P(Y <= value)."""
        return self._log_cdf_at(self._compute_positions(value)[1]).exp().to(self.dtype)

    def log_survival(self, value: Tensor | float) -> Tensor:
        """Return log P(Y > value)."""
        return self._log_survival_at(self._compute_positions(value)[1]).to(self.dtype)

    def cdf_jump(self, value: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return P(Y < value) and P(Y <= value). All times past the last event are one value."""
        lower, upper = self.grid.positions(self._validate_outcome(value))
        return self._log_cdf_at(lower).exp(), self._log_cdf_at(upper).exp()

    def log_prob(self, value: Tensor | float) -> Tensor:
        """Return the log-density, or the log-probability of a point mass or an integer.

        Past the last event, it is the log-probability of all those times.
        """
        y = self._validate_outcome(value)
        lower, upper = self.grid.positions(y)
        is_wide = upper - lower > MIN_INTERVAL_WIDTH
        # Each branch gets safe positions where the other is taken, to keep gradients finite.
        log_mass = self._compute_log_mass(
            torch.where(is_wide, lower, -1), torch.where(is_wide, upper, 0)
        )
        log_conditional, t = self.grid.log_share(y), lower / 2 + upper / 2
        last_position = self.grid.thresholds.shape[0] - 2
        t = t.nan_to_num(posinf=last_position - MIN_POSITION, neginf=MIN_POSITION)
        t = torch.where(is_wide | (log_conditional == -math.inf), 0, t)
        tail_distance = (t - t.clamp(0, last_position)).abs()
        log_density = self._log_density_at(t) + tail_distance + log_conditional
        return torch.where(is_wide, log_mass, log_density).to(self.dtype)

    def _compute_log_mass(self, lower: Tensor, upper: Tensor) -> Tensor:
        log_cdf_lower, log_cdf_upper = self._log_cdf_at(lower), self._log_cdf_at(upper)
        log_sf_upper, log_sf_lower = self._log_survival_at(upper), self._log_survival_at(lower)
        use_cdf = log_cdf_upper < log_sf_lower
        return log_diff_exp(
            torch.where(use_cdf, log_cdf_upper, log_sf_lower),
            torch.where(use_cdf, log_cdf_lower, log_sf_upper),
        )

    def icdf(self, value: Tensor | float) -> Tensor:
        """Return the least target whose CDF reaches the level ``value``."""
        p = to_widest_float(
            self._to_tensor(value, get_widest_float_dtype(self.grid.thresholds.device))
        )
        check_levels(self, p)
        return self.grid.values(self._position_of(p)).to(self.target_dtype)

    def quantiles(self, levels: Tensor) -> Tensor:
        """Return ``[..., Q]`` for ``levels`` ``[Q]``, in their dtype."""
        p = levels.reshape(-1, *[1] * len(self.batch_shape))
        return self.grid.values(self._position_of(p)).movedim(0, -1)

    @torch.no_grad()
    def sample(self, sample_shape: tuple[int, ...] | list[int] = ()) -> Tensor:
        """Return random targets, ``[*sample_shape, *batch_shape]``, without a gradient."""
        device = self.grid.thresholds.device
        p = torch.rand(
            (*sample_shape, *self.batch_shape), dtype=get_widest_float_dtype(device), device=device
        )
        p = p.clamp_min(torch.finfo(p.dtype).eps / 4)  # Level 0 may be -inf.
        return self.grid.values(self._position_of(p)).to(self.target_dtype)

    def _to_tensor(self, value: Tensor | float, dtype: torch.dtype) -> Tensor:
        if isinstance(value, (int, float)):
            return self.grid.thresholds.new_full((), value, dtype=dtype)
        check_real_tensor("value", value)
        return value

    def _compute_positions(self, value: Tensor | float) -> tuple[Tensor, Tensor]:
        return self.grid.positions(self._validate_target(value))

    def _validate_target(self, value: Tensor | float) -> Tensor:
        y = self._to_tensor(value, self.grid.thresholds.dtype)  # to match point masses exactly
        if should_validate(self, y) and y.isnan().any():
            raise ValueError("value must not hold NaN; drop the rows where it is missing")
        return promote_to_float(y)

    def _validate_outcome(self, value: Tensor | float) -> Tensor:
        """Return the target, with all times past the last event replaced by infinity."""
        y = self._validate_target(value)
        in_last_bin = self.grid.bins(y) == self.grid.thresholds.shape[0] - 1
        return y.masked_fill(in_last_bin & self.grid.horizon.isfinite(), math.inf)
