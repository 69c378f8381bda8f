"""The largest violation of a chain, from running minima."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._validation import MASK_THRESHOLD
from cmtp2_ext.backends.interface import MAX_VIOLATION
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(MAX_VIOLATION, "reference")
def compute_max_violation(log_cdf: Tensor, group_starts: Tensor) -> Tensor:
    """For columns l < k, the largest violation is the largest increase of their difference."""
    left = log_cdf.masked_fill(log_cdf <= MASK_THRESHOLD, math.nan)  # A mask is never violated.
    result = torch.zeros_like(log_cdf[:, 0])
    for l in range(log_cdf.shape[2] - 1):
        earlier = (log_cdf[..., l, None] - left[..., l + 1 :]).nan_to_num(math.inf, *_INFINITIES)
        minima = F.pad(earlier.cummin(1).values, (0, 0, 1, 0), value=math.inf)
        later = left[..., l, None] - log_cdf[..., l + 1 :]
        increases = later - minima.take_along_dim(group_starts[..., None], 1)
        result[:, l] = increases.nan_to_num(0, *_INFINITIES).amax((1, 2)).relu()
    return result


_INFINITIES = math.inf, -math.inf
