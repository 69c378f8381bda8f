"""The standard normal log-CDF and its derivative, from torch's vectorized erfc."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.interface import NORMAL_LOG_CDF
from cmtp2_ext.backends.reference.normal import get_tail_parameters
from cmtp2_ext.backends.registry import register_kernel


class _NormalArgs(NamedTuple):
    z: Tensor
    tail_start: float
    term_count: int


@register_kernel(NORMAL_LOG_CDF, "cpp", supports=lambda z: z.itemsize > 2)
def compute_normal_log_cdf(z: Tensor, compute_grad: bool = False) -> tuple[Tensor, ...]:
    z = z.contiguous()
    values = z.abs().mul_(math.sqrt(0.5)).erfc_()
    grad = torch.empty_like(values) if compute_grad else None
    args = _NormalArgs(z, *get_tail_parameters(z))
    extension.native.normal_log_cdf(args, values, grad, torch.get_num_threads())
    return (values,) if grad is None else (values, grad)
