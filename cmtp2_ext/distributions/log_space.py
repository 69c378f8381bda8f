"""Arithmetic on log-probabilities that neither underflows nor gives NaN gradients."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._compat import is_exporting


def log_sigmoid(z: Tensor) -> Tensor:
    """Return log sigmoid(z). ONNX's own would take the log of a sigmoid that has underflowed."""
    if not is_exporting():
        return F.logsigmoid(z)
    return torch.where(z < 0, z, 0) - torch.where(z < 0, z, -z).exp().log1p()


def log_diff_exp(greater: Tensor, lesser: Tensor) -> Tensor:
    """Return log(exp(greater) - exp(lesser)), with finite gradients where that is -inf."""
    is_positive = lesser < greater
    step = torch.where(is_positive, lesser - torch.where(is_positive, greater, 0), -1)
    return torch.where(is_positive, greater + (-step.expm1()).log(), -math.inf)


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """Return ``logaddexp``, with finite gradients where both terms are -inf."""
    is_zero = (a == -math.inf) & (b == -math.inf)
    return torch.where(is_zero, -math.inf, torch.where(is_zero, 0, a).logaddexp(b))
