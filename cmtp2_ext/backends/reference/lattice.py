"""The lattice penalty by its formula, in float64."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cmtp2_ext import reference
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import find_out_of_range_pairs
from cmtp2_ext.backends.interface import LATTICE, LATTICE_BACKWARD
from cmtp2_ext.backends.reference.edge_cases import check_inputs, propagate_nan
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(LATTICE, "reference")
def compute_lattice(
    log_cdf: Tensor,
    meet: Tensor,
    join: Tensor,
    pairs: Tensor | None,
    reduction: str,
    compute_grad: bool = False,
) -> tuple[Tensor]:
    log_cdf, meet, join = (to_compute_dtype("log_cdf", x) for x in (log_cdf, meet, join))
    check_inputs(meet.numel() * math.prod(meet.shape[1:]), log_cdf, meet, join, pairs=pairs)
    rows, is_invalid = log_cdf, log_cdf.new_zeros((), dtype=torch.bool)
    if pairs is not None:  # An index that is out of range reads an appended row.
        is_out_of_range = find_out_of_range_pairs(pairs, rows.shape[0])
        pairs, is_invalid = pairs.masked_fill(is_out_of_range, rows.shape[0]), is_out_of_range.any()
        rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
    value = reference.lattice_penalty(
        rows.double(), meet.double(), join.double(), pairs, reduction=reduction
    )
    return (propagate_nan(value.to(log_cdf.dtype), is_invalid, log_cdf, meet, join),)


@register_kernel(LATTICE_BACKWARD, "reference")
def compute_lattice_backward(
    grad_output: Tensor,
    grad: Tensor,
    count_scale: Tensor,
    meet_counts: Tensor,
    join_counts: Tensor,
    dtype: torch.dtype,
) -> Sequence[Tensor]:
    count_grad = count_scale * grad_output
    return grad * grad_output, meet_counts * count_grad, join_counts * count_grad
