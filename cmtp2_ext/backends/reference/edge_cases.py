"""The limit and the invalid inputs that the formulas of ``cmtp2_ext.reference`` do not handle."""

import math

import torch
from torch import Tensor

from cmtp2_ext._validation import MAX_LOG_PROB, check_log_probabilities, check_pair_range

MAX_QUADRUPLES = 2**28


def check_inputs(quadruple_count: int, *log_cdfs: Tensor, pairs: Tensor | None = None) -> None:
    if quadruple_count > MAX_QUADRUPLES:
        raise ValueError(
            f'backend="reference" would hold {quadruple_count} quadruples in memory, past its '
            f'limit of {MAX_QUADRUPLES}; use backend="auto"'
        )
    if log_cdfs[0].is_cpu and not torch.compiler.is_compiling():
        unwrap = torch.func.debug_unwrap  # vmap cannot branch on data.
        check_pair_range(None if pairs is None else unwrap(pairs), len(log_cdfs[0]))
        check_log_probabilities(*map(unwrap, log_cdfs))


def propagate_nan(value: Tensor, is_invalid: Tensor, *log_cdfs: Tensor) -> Tensor:
    """Return ``value``, or NaN for invalid input. Where it is not finite, its gradient is NaN."""
    zero = torch.zeros_like(value)  # which depends on every entry
    for log_cdf in log_cdfs:
        is_invalid = is_invalid | ~(log_cdf <= MAX_LOG_PROB).flatten(value.dim()).all(-1)
        zero = zero + (log_cdf * 0).flatten(value.dim()).sum(-1)
    factor = torch.where(is_invalid | ~value.isfinite(), math.nan, 0.0)
    return torch.where(is_invalid, zero * factor, value)
