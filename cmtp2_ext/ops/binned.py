"""The queries of a binned distribution that have kernels."""

from torch import Tensor

from cmtp2_ext.backends.interface import CRPS, IS_LOG_CDF, QUANTILES, BinnedDistribution
from cmtp2_ext.ops._dispatch import dispatch


def is_log_cdf(log_cdf: Tensor) -> bool:
    """Return whether every row of ``[..., K]`` is nondecreasing, has no NaN, and ends in 0."""
    return dispatch(IS_LOG_CDF, "auto", (log_cdf,))


def compute_quantiles(log_cdf: Tensor, levels: Tensor, distribution: BinnedDistribution) -> Tensor:
    """Return each row's quantiles, ``[..., Q]``."""
    return dispatch(QUANTILES, "auto", (log_cdf, levels, distribution))


def compute_crps(log_cdf: Tensor, y: Tensor, distribution: BinnedDistribution) -> Tensor:
    """Return each row's CRPS, ``[...]``."""
    return dispatch(CRPS, "auto", (log_cdf, y, distribution))


def is_readable_log_cdf(log_cdf: Tensor) -> bool:
    """Return :func:`is_log_cdf`, or False where a tracer or transform hides the values."""
    return dispatch(IS_LOG_CDF, "auto", (log_cdf,), apply_traced=lambda *_: False)
