"""The integral of a log-concave density, by Gauss-Legendre quadrature."""

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext.backends.interface import QUADRATURE
from cmtp2_ext.backends.registry import register_kernel

LOG_DENSITY_CUTOFF = 25  # An integral ends where the log-density has decreased by this much.
NEWTON_STEP_COUNT = 3  # to find that end
NODES, WEIGHTS = (part.tolist() for part in np.polynomial.legendre.leggauss(24))


@register_kernel(QUADRATURE, "reference")
def compute_quadrature(
    a: Tensor, c: Tensor, x: Tensor, direction: Tensor, compute_grad: bool = False
) -> tuple[Tensor]:
    with torch.no_grad():  # Newton's method for the end, starting from that of a parabola
        slope, curvature, cutoff = direction * (c * x - a), c * x * (1 - x), LOG_DENSITY_CUTOFF
        end = direction * (2 * cutoff / (slope + (slope.square() + 2 * cutoff * curvature).sqrt()))
        for _ in range(NEWTON_STEP_COUNT):
            growth = x * end.expm1()
            residual = a * end - c * growth.log1p() + cutoff
            end = end - residual / (a - c * (x + growth) / (1 + growth))
    nodes, weights = (end.new_tensor(part) for part in (NODES, WEIGHTS))
    v = end[..., None] * ((nodes + 1) / 2)
    log_density = a[..., None] * v - c[..., None] * (x[..., None] * v.expm1()).log1p()
    return ((log_density.exp() * weights).sum(-1) * (end.abs() / 2),)
