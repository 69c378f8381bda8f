"""The queries of a binned distribution."""

from torch import Tensor

from cmtp2_ext.backends.interface import CRPS, IS_LOG_CDF, QUANTILES, BinnedDistribution
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(IS_LOG_CDF, "reference")
def is_log_cdf(log_cdf: Tensor) -> bool:
    return bool((log_cdf[..., :-1] <= log_cdf[..., 1:]).all() and not log_cdf[..., -1].any())


@register_kernel(QUANTILES, "reference")
def compute_quantiles(log_cdf: Tensor, values: Tensor, distribution: BinnedDistribution) -> Tensor:
    return distribution._compute_reference_quantiles(values)


@register_kernel(CRPS, "reference")
def compute_crps(log_cdf: Tensor, values: Tensor, distribution: BinnedDistribution) -> Tensor:
    return distribution._compute_reference_crps(values)
