"""Two ways to a log-CDF: from probabilities with a floor, and from logits with a kernel."""

from typing import Any

import torch
from torch import Tensor

from cmtp2_ext._compat import (
    are_transforms_active,
    get_direct_apply,
    is_exporting,
    is_forward_ad_active,
    is_recording_operators,
)
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import BACKENDS, MAX_LOG_PROB, check_choice, check_float_tensor
from cmtp2_ext.backends.allocation import allocate_like
from cmtp2_ext.backends.interface import LOG_CDF, LOG_CDF_BACKWARD
from cmtp2_ext.ops._autograd import call_in_graph, needs_second_derivative
from cmtp2_ext.ops._dispatch import PLAIN_TENSOR_TYPES, dispatch, get_reference, select_kernel
from cmtp2_ext.ops._operators import GRAPH_FUNCTIONS, define_operator, move_batch_to_front


def floored_log(cdf: Tensor, eps: float = 1e-6) -> Tensor:
    """Compute ``log(cdf + eps)``, for a model that only gives probabilities.

    The floor causes spurious violations wherever ``cdf`` is near ``eps``, so prefer an exact
    log-CDF.

    Args:
        cdf: Probabilities, of any shape.
        eps: The floor, from 0 to 0.05.

    Returns:
        A tensor of the same shape. Half precision gives float32.

    Raises:
        TypeError: If ``cdf`` is not a dense floating-point tensor.
        ValueError: If ``eps`` is out of range.

    Example:
        >>> floored_log(torch.tensor([0.0, 0.5]))
        tensor([-13.8155,  -0.6931])
    """
    if not 0 <= eps <= MAX_LOG_PROB:
        raise ValueError(f"eps must be from 0 to {MAX_LOG_PROB}, got {eps!r}")
    return (to_compute_dtype("cdf", cdf) + eps).log()


def log_cumulative_softmax(logits: Tensor, *, backend: str = "auto") -> Tensor:
    """Compute ``log(cumsum(softmax(logits)))`` along the last axis.

    It is accurate however far apart the logits are, and a logit of ``-inf`` is an empty bin.

    Args:
        logits: ``[..., K]``.
        backend: As in :func:`chain_penalty`.

    Returns:
        ``[..., K]``, whose last column is exactly 0. Half precision gives float32.

    Raises:
        TypeError: If ``logits`` is not a dense floating-point tensor.
        ValueError: If ``logits`` has no last axis, or an empty one.

    Example:
        >>> log_cumulative_softmax(torch.tensor([-500.0, 0.0, 0.0]))
        tensor([-500.6931,   -0.6931,    0.0000])
    """
    check_float_tensor("logits", logits)
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., K] with K >= 1, got {list(logits.shape)}")
    check_choice("backend", backend, BACKENDS)
    return dispatch(LOG_CDF, backend, (logits,), _apply, _apply_traced)[0]


class LogCumulativeSoftmax(torch.autograd.Function):
    """Without a ``kernel`` it calls the operator, and backward recomputes the softmax."""

    @staticmethod
    def forward(ctx: Any, kernel: Any, backend: str, logits: Tensor) -> tuple[Tensor]:
        if kernel is None:
            log_cdf, saved_softmax = _forward_operator(logits, backend), None
        else:
            log_cdf, saved_softmax = kernel(logits, True)
        ctx.save_for_backward(logits, saved_softmax)
        ctx.backend = backend
        return (log_cdf,)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        args = *ctx.saved_tensors, grad_output
        return None, None, dispatch(LOG_CDF_BACKWARD, ctx.backend, args, None, _run_traced_backward)


def _apply_traced(backend: str, logits: Tensor) -> tuple[Tensor, ...]:
    """Keep the kernel under ``torch.compile``. Any other graph must run without this package."""
    if is_exporting() or type(logits) not in PLAIN_TENSOR_TYPES:
        return get_reference(LOG_CDF)(logits)
    if not torch.compiler.is_dynamo_compiling() and is_recording_operators():
        return get_reference(LOG_CDF)(logits)
    return call_in_graph("log_cdf", backend, logits)


def _apply_operator(backend: str, logits: Tensor) -> tuple[Tensor, ...]:
    has_kernel = select_kernel(LOG_CDF, backend, (logits,)) is not None
    if not has_kernel or are_transforms_active() or is_forward_ad_active():
        return get_reference(LOG_CDF)(logits)[:1]
    return LogCumulativeSoftmax.apply(None, backend, logits)


def _run_traced_backward(
    backend: str, logits: Tensor, saved_softmax: Tensor | None, grad_output: Tensor
) -> Tensor:
    if needs_second_derivative():
        return get_reference(LOG_CDF_BACKWARD)(logits, None, grad_output)
    return _backward_operator(logits, grad_output, backend)


def _run_forward_kernel(logits: Tensor, backend: str) -> Tensor:
    return select_kernel(LOG_CDF, backend, (logits,))(logits)[0]


def _run_backward_kernel(logits: Tensor, grad_output: Tensor, backend: str) -> Tensor:
    args = logits, None, grad_output
    return select_kernel(LOG_CDF_BACKWARD, backend, args)(*args)


def _define_row_operator(name: str, tensor_parameters: str, impl: Any) -> Any:
    def run_batched(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        *tensors, backend = args
        pairs = zip(tensors, dims, strict=False)
        return operator(*(move_batch_to_front(*x, info.batch_size) for x in pairs), backend), 0

    operator = define_operator(
        f"{name}({tensor_parameters}, str backend) -> Tensor",
        impl=impl,
        fake=lambda logits, *_: allocate_like(logits),
        vmap_rule=run_batched,
    )
    return operator


_apply = get_direct_apply(LogCumulativeSoftmax)
_forward_operator = _define_row_operator("log_cdf", "Tensor logits", _run_forward_kernel)
_backward_operator = _define_row_operator(
    "log_cdf_backward", "Tensor logits, Tensor grad_output", _run_backward_kernel
)
GRAPH_FUNCTIONS["log_cdf"] = _apply_operator
