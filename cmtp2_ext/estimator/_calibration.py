"""Adjustments to a trained network. Both keep it monotone."""

import functools

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from cmtp2_ext.estimator._samples import resample_rows
from cmtp2_ext.nn.mixture import MixtureHead

ERROR_ROW_COUNT = 2**14
SOLVER_ROW_COUNT = 2**9
MAX_LOG_TILT = 8.0


def inflate_spread(head: MixtureHead, effective_size: float) -> None:
    """Widen the distribution for the error in T, the stopping step and the spread themselves."""
    # The coefficients give a coverage near 90% in simulated linear models of 15 to 150 rows.
    head.log_spread += np.log1p(4 / effective_size + 40 / effective_size**2)


def match_mean(head: MixtureHead, output: Tensor, weight: np.ndarray, target_mean: float) -> None:
    """Tilt T so that the weighted mean of the predictions for ``output`` is ``target_mean``.

    T gains a multiple of the target. In a heavy tail that moves only the extreme quantiles.
    """
    output, weight = _stratify_rows(output, weight, output[:, 0].numpy(), ERROR_ROW_COUNT)
    means = head.distribution(output).mean.numpy()
    error = float(means @ weight) - target_mean
    output, weight = _stratify_rows(output, weight, means, SOLVER_ROW_COUNT)
    widths = head.grid.means.diff()
    rates = torch.cat([widths[:1], widths]) / head.compute_slopes()
    rates /= rates.max()

    def apply_tilt(log_tilt: float) -> float:
        factors = 1 + np.expm1(abs(log_tilt)) * rates
        head.slope_factors.copy_(factors if log_tilt > 0 else 1 / factors)
        return float(head.distribution(output).mean.numpy() @ weight)

    compute_mean = functools.cache(apply_tilt)
    goal, limit = compute_mean(0.0) - error, np.copysign(MAX_LOG_TILT / 64, error)
    while (compute_mean(limit) - goal) * error > 0 and abs(limit) < MAX_LOG_TILT:
        limit *= 4
    is_bracketed = (compute_mean(limit) - goal) * error < 0
    solve = functools.partial(optimize.brentq, xtol=1e-4)
    apply_tilt(solve(lambda value: compute_mean(value) - goal, 0.0, limit) if is_bracketed else 0)


def _stratify_rows(
    output: Tensor, weight: np.ndarray, keys: np.ndarray, max_count: int
) -> tuple[Tensor, np.ndarray]:
    """Return up to ``max_count`` rows, spread evenly over ``keys``, and weights that sum to 1."""
    if len(keys) <= max_count:
        return output, weight / weight.sum()
    order = keys.argsort()
    return output[order[resample_rows(weight[order], max_count)]], np.full(max_count, 1 / max_count)
