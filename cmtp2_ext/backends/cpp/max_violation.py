"""The largest violation of a chain."""

import torch
from torch import Tensor

from cmtp2_ext._validation import MASK_THRESHOLD
from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.interface import MAX_VIOLATION
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(MAX_VIOLATION, "cpp")
def compute_max_violation(log_cdf: Tensor, group_starts: Tensor) -> Tensor:
    result = log_cdf.new_empty(len(log_cdf), log_cdf.shape[2])
    extension.native.max_violation(
        log_cdf.contiguous(),
        group_starts.contiguous(),
        MASK_THRESHOLD,
        result,
        torch.get_num_threads(),
    )
    return result
