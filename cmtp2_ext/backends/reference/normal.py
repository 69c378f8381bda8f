"""The standard normal log-CDF.

``torch.special.log_ndtr`` is slow, and its gradient overflows far in the left tail.
"""

import math

import torch
from torch import Tensor

from cmtp2_ext._compat import is_exporting
from cmtp2_ext.backends.interface import NORMAL_LOG_CDF
from cmtp2_ext.backends.registry import register_kernel


def get_tail_parameters(z: Tensor) -> tuple[float, int]:
    """Return the -z from which Laplace's continued fraction replaces erfc, and its term count.

    That is before the CDF's square underflows, since the second derivative divides by it.
    """
    if is_exporting():  # ONNX has only 1 - erf.
        return 2.5, 16
    return (24.0, 6) if z.dtype == torch.float64 else (8.0, 4)


@register_kernel(NORMAL_LOG_CDF, "reference")
def compute_normal_log_cdf(z: Tensor, compute_grad: bool = False) -> tuple[Tensor]:
    tail_start, term_count = get_tail_parameters(z)
    in_tail = z < -tail_start
    tail = _compute_by_continued_fraction(torch.where(in_tail, z, -tail_start), term_count)
    return (torch.where(in_tail, tail, _compute_by_erfc(torch.where(in_tail, 0, z))),)


def _compute_by_continued_fraction(z: Tensor, term_count: int) -> Tensor:
    distance = hazard = -z
    for n in range(term_count, 0, -1):
        hazard = torch.add(distance, hazard.reciprocal(), alpha=n)
    return (distance.square() + math.log(2 * math.pi)) / -2 - hazard.log()


def _compute_by_erfc(z: Tensor) -> Tensor:
    """Start from the smaller tail. A constant sign selects it, since ``abs`` has a kink at 0."""
    is_right = (z >= 0).to(z.dtype)
    half_sign = is_right - 0.5
    tails = (z * (half_sign * math.sqrt(2))).erfc()
    cdf = torch.addcmul(is_right, half_sign, tails, value=-1)
    rounding_error = torch.addcmul(is_right - cdf.detach(), half_sign, tails.detach(), value=-1)
    return torch.addcmul(cdf.log(), is_right, rounding_error)
