"""``log_cumulative_softmax`` from operators that ONNX has."""

from torch import Tensor

from cmtp2_ext import reference
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext.backends.interface import LOG_CDF, LOG_CDF_BACKWARD
from cmtp2_ext.backends.reference.gradients import compute_reference_gradients
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(LOG_CDF, "reference")
def compute_log_cdf(logits: Tensor, compute_grad: bool = False) -> tuple[Tensor, None]:
    return reference.log_cumulative_softmax(to_compute_dtype("logits", logits)), None


@register_kernel(LOG_CDF_BACKWARD, "reference")
def compute_log_cdf_backward(
    logits: Tensor, saved_softmax: Tensor | None, grad_output: Tensor
) -> Tensor:
    (grad,) = compute_reference_gradients(compute_log_cdf, [logits], grad_output)
    assert grad is not None
    return grad
