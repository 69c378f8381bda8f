"""``log_cumulative_softmax``. Forward saves the softmax, so backward needs no exponentials."""

import torch
from torch import Tensor

from cmtp2_ext._validation import MAX_GRID_POINTS
from cmtp2_ext.backends.allocation import allocate_like
from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.cpp.extension import to_matrix
from cmtp2_ext.backends.interface import LOG_CDF, LOG_CDF_BACKWARD
from cmtp2_ext.backends.registry import register_kernel


# The limit bounds the scratch memory for one vector of rows.
@register_kernel(LOG_CDF, "cpp", supports=lambda logits: logits.shape[-1] <= MAX_GRID_POINTS)
def compute_log_cdf(logits: Tensor, compute_grad: bool = False) -> tuple[Tensor, Tensor | None]:
    result = allocate_like(logits)
    softmax = torch.empty_like(result) if compute_grad else None
    extension.native.log_cdf(to_matrix(logits), result, softmax, torch.get_num_threads())
    return result, softmax


@register_kernel(LOG_CDF_BACKWARD, "cpp")
def compute_log_cdf_backward(
    logits: Tensor, saved_softmax: Tensor | None, grad_output: Tensor
) -> Tensor:
    result, softmax = allocate_like(logits), saved_softmax
    if softmax is not None and not (softmax.dtype is result.dtype and softmax.is_contiguous()):
        softmax = None  # A saved-tensor hook has changed it, so the kernel recomputes it.
    extension.native.log_cdf_backward(
        to_matrix(logits), softmax, to_matrix(grad_output), result, torch.get_num_threads()
    )
    return result
