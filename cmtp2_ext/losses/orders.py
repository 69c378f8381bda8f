"""The four orders, each as the TP2 inequality on a function of the log-CDF.

``"reverse_hazard"`` is the inequality on the log-CDF itself.
"""

import math
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import MASK_THRESHOLD

Order = Literal["reverse_hazard", "hazard", "likelihood_ratio", "stochastic"]
ORDERS: tuple[Order, ...] = get_args(Order)

_MIN_DIFFERENCE_ULPS = 1024  # The logarithm of a smaller difference is mostly rounding error.


def append_zero_column(log_cdf: Tensor) -> Tensor:
    """Turn chains ``[..., B, K]`` into one for each column, ``[..., K, B, 2]``.

    Beside a column of zeros, a violation is an increase of log H, as ``"stochastic"`` needs.
    """
    return F.pad(log_cdf.mT.unsqueeze(-1), (0, 1))


def compute_log_differences(order: Order, log_cdf: Tensor) -> Tensor:
    """Return the log-survival for ``"hazard"``, or the log-masses for ``"likelihood_ratio"``.

    An entry that is lost to rounding is ``+inf``, which marks it to be skipped. As ``-inf`` it
    would be an infinite violation on the right of the inequality.
    """
    eps = torch.finfo(log_cdf.dtype).eps
    log_cdf = to_compute_dtype("log_cdf", log_cdf)
    # The survival starts with a column of ones, which does for it what the top does for the CDF.
    # A top above 0 is a floor under the CDF, and is no part of the survival.
    upper = log_cdf.detach()[..., -1:].clamp_min(0) if order == "hazard" else log_cdf
    log_ratio = F.pad(log_cdf, (1, -1), value=-math.inf) - upper
    resolution, bound = min(_MIN_DIFFERENCE_ULPS * eps, math.sqrt(eps)), upper.detach()
    is_skipped = (log_ratio >= -resolution * bound.abs().clamp_min(1)) | (bound <= MASK_THRESHOLD)
    log_differences = upper + (-torch.expm1(log_ratio.masked_fill(is_skipped, -1))).log()
    return log_differences.masked_fill(is_skipped, math.inf)
