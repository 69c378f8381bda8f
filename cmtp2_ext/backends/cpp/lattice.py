"""The lattice penalty. With one axis of thresholds, the meets and joins are not copied."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cmtp2_ext._validation import check_log_probabilities, check_pair_range
from cmtp2_ext.backends.allocation import allocate_lattice_result, allocate_scalar
from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.cpp.penalty import LIMITS, OMITTED, scale_gradients, to_dense
from cmtp2_ext.backends.interface import (
    LATTICE,
    LATTICE_BACKWARD,
    LatticeResult,
    build_lattice_args,
)
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(LATTICE, "cpp")
def compute_lattice(
    log_cdf: Tensor,
    meet: Tensor,
    join: Tensor,
    pairs: Tensor | None,
    reduction: str,
    compute_grad: bool = False,
) -> LatticeResult:
    log_cdf, pairs = to_dense(log_cdf), None if pairs is None else pairs.contiguous()
    if compute_grad:
        result = allocate_lattice_result(log_cdf, meet)
    else:
        result = LatticeResult(allocate_scalar(log_cdf), *[OMITTED] * 4)
    if log_cdf.dim() > 2:
        meet, join = meet.contiguous(), join.contiguous()
    args = build_lattice_args(log_cdf, meet, join, pairs, reduction)
    if not extension.native.lattice(args, result, LIMITS, torch.get_num_threads()):
        check_pair_range(pairs, len(log_cdf))
        check_log_probabilities(log_cdf, to_dense(meet), to_dense(join))
    return result


@register_kernel(LATTICE_BACKWARD, "cpp")
def compute_lattice_backward(
    grad_output: Tensor,
    grad: Tensor,
    count_scale: Tensor,
    meet_counts: Tensor,
    join_counts: Tensor,
    dtype: torch.dtype,
) -> Sequence[Tensor]:
    return scale_gradients([grad, meet_counts, join_counts], grad_output, count_scale, dtype)
