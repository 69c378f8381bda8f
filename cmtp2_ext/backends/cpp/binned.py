"""The queries of a binned distribution, each in one pass over the log-CDF."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.cpp.extension import to_matrix
from cmtp2_ext.backends.interface import CRPS, IS_LOG_CDF, QUANTILES, BinnedDistribution
from cmtp2_ext.backends.registry import register_kernel


class _Tail(NamedTuple):
    """An exponential distribution of the excess over an open bin's inner edge, truncated at t."""

    scale: float
    scaled_truncation: float  # t / scale
    truncated_mass: float  # exp(-t / scale)
    retained_mass: float  # 1 - truncated_mass
    truncated_area: float  # t * truncated_mass, or 0 if t is infinite
    mean: float


class _Bins(NamedTuple):
    low: Tensor
    high: Tensor
    step: float
    lower_tail: _Tail
    upper_tail: _Tail


class _Targets(NamedTuple):
    y: Tensor
    thresholds: Tensor
    means: Tensor
    spreads: Tensor


@register_kernel(IS_LOG_CDF, "cpp")
def is_log_cdf(log_cdf: Tensor) -> bool:
    return extension.native.is_log_cdf(to_matrix(log_cdf), torch.get_num_threads())


def _supports_grid(log_cdf: Tensor, values: Tensor, distribution: BinnedDistribution) -> bool:
    """Return False if the upper tail is truncated, which the kernels do not implement."""
    low, high = distribution.grid.bounds[:, -1].tolist()
    return not low < high < math.inf


@register_kernel(QUANTILES, "cpp", _supports_grid)
def compute_quantiles(log_cdf: Tensor, values: Tensor, distribution: BinnedDistribution) -> Tensor:
    result = log_cdf.new_empty((*log_cdf.shape[:-1], len(values)), dtype=torch.float64)
    bins, thread_count = _build_bins(distribution.grid), torch.get_num_threads()
    extension.native.quantiles(to_matrix(log_cdf), bins, values.tolist(), result, thread_count)
    return result


@register_kernel(CRPS, "cpp", _supports_grid)
def compute_crps(log_cdf: Tensor, values: Tensor, distribution: BinnedDistribution) -> Tensor:
    grid, y = distribution.grid, values.expand(log_cdf.shape[:-1])
    targets = _Targets(*map(_to_cpu_float64, (y, grid.edges(y.dtype), grid.means, grid.spreads)))
    result, thread_count = torch.empty_like(targets.y), torch.get_num_threads()
    extension.native.crps(to_matrix(log_cdf), _build_bins(grid), targets, result, thread_count)
    return result


def _build_bins(grid: Any) -> _Bins:
    low, high = _to_cpu_float64(grid.bounds)
    return _Bins(low, high, float(grid.step), *map(_build_tail, grid.tails()))


def _build_tail(tail: Any) -> _Tail:
    fields = (
        tail.scale,
        tail.scaled_truncation,
        tail.cut,
        tail.retained_mass,
        tail.cut_area,
        tail.mean,
    )
    return _Tail._make(map(float, fields))


def _to_cpu_float64(values: Tensor) -> Tensor:
    return values.to("cpu", torch.float64).contiguous()
