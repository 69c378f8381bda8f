"""The distribution that a log-CDF defines on a grid."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._compat import copy_validate_args, is_concrete_tensor
from cmtp2_ext._dtypes import promote_to_float, to_compute_dtype, to_widest_float
from cmtp2_ext._validation import MAX_LOG_PROB, check_log_probabilities
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.grid import GridLike, as_grid
from cmtp2_ext.distributions.log_space import log_add_exp, log_diff_exp
from cmtp2_ext.distributions.validation import check_no_nan_or_posinf, should_validate
from cmtp2_ext.ops.binned import compute_crps, compute_quantiles, is_log_cdf

CDF_ATOL = 1e-6  # A CDF may decrease by this much through rounding.
CHUNK_SIZE = 2**20  # Entries in a chunk, so that temporaries stay small.


class Binned(GridDistribution):
    """A distribution for each row of a log-CDF.

    The log-CDF gives each bin's mass, and the grid gives the shape inside the bin.

    Args:
        log_cdf: ``[..., K]``, whose last column, at the threshold +inf, is 0.
        grid: A :class:`Grid`, or K - 1 ascending thresholds.
        validate_args: As in torch. It checks that ``log_cdf`` is a log-CDF.

    Raises:
        TypeError: If ``log_cdf`` is not a floating-point tensor.
        ValueError: If it does not match ``grid``, has a NaN, decreases, or does not end in 0.

    Example:
        >>> d = Binned(torch.tensor([0.25, 0.75, 1.0]).log(), torch.tensor([10.0, 20.0]))
        >>> d.icdf(0.5), d.cdf(12.0), d.mean
        (tensor(15.), tensor(0.3500), tensor(15.))
    """

    def __init__(self, log_cdf: Tensor, grid: GridLike, validate_args: bool | None = None) -> None:
        log_cdf = to_compute_dtype("log_cdf", log_cdf)
        grid = as_grid(grid).to(log_cdf.device)
        if log_cdf.shape[-1:] != grid.thresholds.shape:
            raise ValueError(
                f"log_cdf must have a column for each of the {len(grid.thresholds) - 1} finite "
                f"thresholds and then a last column of zeros, got shape {list(log_cdf.shape)}"
            )
        super().__init__(grid, log_cdf.shape[:-1], log_cdf.dtype, validate_args)
        grid.check_scale()
        if should_validate(self, log_cdf):
            log_cdf = _validate_log_cdf(log_cdf)
        self.log_cdf = log_cdf

    def __repr__(self) -> str:
        return f"Binned(log_cdf: {list(self.log_cdf.shape)})"

    def expand(self, batch_shape: tuple[int, ...] | list[int], _instance: None = None) -> "Binned":
        result = Binned(self.log_cdf.expand(*batch_shape, -1), self.grid, validate_args=False)
        return copy_validate_args(self, result)

    @property
    def mean(self) -> Tensor:
        """The mean. With censoring, that of the time truncated at the last event."""
        means = self.grid.means
        survivals = [
            -to_widest_float(chunk[:, :-1]).expm1() @ means.diff() for chunk in self._split_chunks()
        ]
        return (means[0] + torch.cat(survivals)).reshape(self.batch_shape).to(self.target_dtype)

    @property
    def variance(self) -> Tensor:
        """The variance. With censoring, that of the time truncated at the last event."""
        means, bin_count = self.grid.means, self.log_cdf.shape[-1]
        # A bin's shape is the same in every row, so row k here has all its mass in bin k.
        one_bin = Binned(
            means.new_full((bin_count, bin_count), -math.inf).tril(-1), self.grid, False
        )
        variances = sum(one_bin._iter_second_moments(means))
        results = []
        for chunk in self._split_chunks():
            mass = F.pad(to_widest_float(chunk).exp(), (1, 0)).diff()
            offsets = means - (mass @ means)[:, None]
            results.append((mass * (offsets.square() + variances)).sum(-1))
        return torch.cat(results).reshape(self.batch_shape).to(self.target_dtype)

    def log_prob(self, value: Tensor | float) -> Tensor:
        """Return the log-density, or the log-probability of a point mass or an integer.

        Past the last event, it is the log-probability of all those times. A bin whose mass rounds
        to 0 in ``log_cdf`` gets one rounding step of mass, so that the result is finite.
        """
        y = self._validate_outcome(value)
        log_lower, log_upper = self._gather_bin_bounds(self.grid.bins(y))
        precision = torch.finfo(self.dtype)
        min_step = (log_upper.detach().abs() * precision.eps / 2).clamp_min(precision.tiny)
        log_lower = torch.where(log_upper - log_lower < min_step, log_upper - min_step, log_lower)
        return (log_diff_exp(log_upper, log_lower) + self.grid.log_share(y)).to(self.dtype)

    def quantiles(self, levels: Tensor) -> Tensor:
        """Return ``[..., Q]`` for ``levels`` ``[Q]``, in their dtype."""
        return compute_quantiles(self.log_cdf, levels, self)

    def _compute_reference_quantiles(self, levels: Tensor) -> Tensor:
        chunks = [Binned(chunk, self.grid, validate_args=False) for chunk in self._split_chunks()]
        result = torch.cat([GridDistribution.quantiles(chunk, levels) for chunk in chunks])
        return result.reshape(*self.batch_shape, levels.shape[0])

    def crps(self, y: Tensor) -> Tensor:
        """Return ∫ (F(b) - [y <= b])² db up to the last event, for ``y`` of the batch shape."""
        y = promote_to_float(y)
        return compute_crps(self.log_cdf, y.minimum(self.grid.horizon.to(y.dtype)), self)

    def _compute_reference_crps(self, y: Tensor) -> Tensor:
        """Score each bin's mass and the target at the bin's mean, then correct for the shape."""
        grid = self.grid
        k, means, spreads = grid.bins(y), grid.means, grid.spreads
        gaps, bin_indices = means.diff(), torch.arange(len(means) - 1, device=y.device)
        chunks, scores_at_means = self._split_chunks(), []
        for chunk, bins in zip(chunks, k.flatten().split(len(chunks[0]) or 1), strict=True):
            cdf = to_widest_float(chunk[:, :-1]).exp()
            mass = F.pad(F.pad(cdf, (1, 0)), (0, 1), value=1).diff()
            errors = cdf - (bin_indices >= bins[:, None]).to(cdf.dtype)
            scores_at_means.append(errors.square() @ gaps - mass.square() @ spreads)
        cdf_lower, cdf_upper = (entry.exp() for entry in self._gather_bin_bounds(k))
        correction = (cdf_lower + cdf_upper - 1) * (y - means[k]) + (
            cdf_upper - cdf_lower
        ) * grid.distances(y)
        return torch.cat(scores_at_means).view(y.shape) + correction

    def _split_chunks(self) -> tuple[Tensor, ...]:
        rows = self.log_cdf.reshape(-1, self.log_cdf.shape[-1])
        return (
            rows.split(max(CHUNK_SIZE // rows.shape[1], 1)) if is_concrete_tensor(rows) else (rows,)
        )

    def _gather_column(self, k: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(k.shape, self.batch_shape)
        return self.log_cdf.expand(*shape, -1).gather(-1, k.expand(shape)[..., None]).squeeze(-1)

    def _gather_bin_bounds(self, k: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-CDF at both ends of bin ``k``."""
        log_lower = torch.where(k > 0, self._gather_column((k - 1).clamp_min(0)), -math.inf)
        return to_widest_float(log_lower), to_widest_float(self._gather_column(k))

    def _split_bin(self, t: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the log-CDF at the ends of t's bin, and the log-fractions on each side of t."""
        last_bin = self.log_cdf.shape[-1] - 1
        k = t.nan_to_num().ceil().clamp(0, last_bin)
        log_tail = torch.where(k == 0, t, last_bin - 1 - t)
        log_complement = (-log_tail.expm1()).log()
        log_left = torch.where(
            k == 0, log_tail, torch.where(k == last_bin, log_complement, (t - k + 1).log())
        )
        log_right = torch.where(
            k == 0, log_complement, torch.where(k == last_bin, log_tail, (k - t).log())
        )
        return *self._gather_bin_bounds(k.long()), log_left, log_right

    def _log_cdf_at(self, t: Tensor) -> Tensor:
        log_lower, log_upper, log_left, log_right = self._split_bin(t)
        return log_add_exp(log_lower + log_right, log_upper + log_left)

    def _log_survival_at(self, t: Tensor) -> Tensor:
        log_lower, log_upper, log_left, log_right = self._split_bin(t)
        log_one = torch.zeros_like(log_lower)
        return log_add_exp(
            log_diff_exp(log_one, log_lower) + log_right,
            log_diff_exp(log_one, log_upper) + log_left,
        )

    def _position_of(self, p: Tensor) -> Tensor:
        last_bin, log_p = self.log_cdf.shape[-1] - 1, p.log()
        # A binary search for the first bin that reaches p and is not empty.
        log_level = log_p.clamp_min(torch.finfo(p.dtype).min)
        k = torch.zeros_like(p, dtype=torch.int64)
        for bit in reversed(range(last_bin.bit_length())):
            k = (
                k
                + (self._gather_column((k + (2**bit - 1)).clamp_max(last_bin)) < log_level) * 2**bit
            )
        k = k.clamp_max(last_bin)  # An unchecked level may exceed 1.
        log_lower, log_upper = self._gather_bin_bounds(k)
        is_first_bin, is_last_bin = k == 0, k == last_bin
        # Each bin's formula gets safe entries where it is not taken, for finite gradients.
        start = torch.where(is_first_bin, -1, log_lower)
        fraction = (p - start.exp()) / torch.where(
            is_first_bin, 1, log_diff_exp(log_upper, log_lower).exp()
        )
        t = k - 1 + fraction.clamp(torch.finfo(p.dtype).eps * last_bin, 1)
        tail_distance = (-torch.where(is_last_bin, log_lower, -1).expm1()).log() - (-p).log1p()
        return torch.where(
            is_first_bin,
            log_p - log_upper,
            torch.where(is_last_bin, t.maximum(last_bin - 1 + tail_distance), t),
        )


def _validate_log_cdf(log_cdf: Tensor) -> Tensor:
    """Make ``log_cdf`` nondecreasing and end in 0, or raise if that exceeds rounding."""
    values = log_cdf.detach()
    if is_log_cdf(values):
        return log_cdf
    check_log_probabilities(values)
    check_no_nan_or_posinf(values)
    running_max = log_cdf.cummax(-1).values
    if (decrease := (running_max.detach().exp() - values.exp()).max()) > CDF_ATOL:
        raise ValueError(
            f"log_cdf must not fall along its last axis, but its CDF falls by {decrease:.3g}; "
            "if these are the bins' log-probabilities, pass log_cumulative_softmax(log_cdf)"
        )
    if (last_entry := values[..., -1].min()) < -MAX_LOG_PROB:
        raise ValueError(
            f"log_cdf must have a last column of zeros, got {last_entry:.3g}; append that "
            "column, as with F.pad(log_cdf, (0, 1))"
        )
    return F.pad(torch.where(running_max > 0, 0, running_max)[..., :-1], (0, 1))
