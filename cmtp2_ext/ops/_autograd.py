"""The autograd Functions that several ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cmtp2_ext._compat import get_direct_apply, is_forward_ad_active
from cmtp2_ext.backends.interface import Op
from cmtp2_ext.backends.reference.gradients import compute_reference_gradients
from cmtp2_ext.ops._dispatch import dispatch, get_reference
from cmtp2_ext.ops._operators import GRAPH_FUNCTIONS


def call_in_graph(name: str, *args: Any) -> Any:
    """Call ``GRAPH_FUNCTIONS[name]``. Dynamo records the call as one node, without tracing it."""
    if not torch.compiler.is_dynamo_compiling():
        return GRAPH_FUNCTIONS[name](*args)
    from cmtp2_ext.ops._dynamo import call_opaque

    return call_opaque(name, *args)


def needs_second_derivative() -> bool:
    """Return, during backward, whether the gradient may be differentiated. No kernel's can be."""
    return torch.is_grad_enabled() or is_forward_ad_active()


def define_penalty(
    op: Op[Any], operator: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Tensor]:
    """Return ``penalty(backend, *args)``, the differentiable form of a piecewise linear op.

    The kernel returns the value and its gradient together, so backward is a multiplication, which
    torch can differentiate again.

    Args:
        op: The op, whose first argument is the log-CDF.
        operator: Its torch operator, which takes ``backend`` last.
        backward: ``backward(backend, grad_output, saved_tensors, dtype)`` returns a gradient or
            None for each of the op's arguments.
    """

    class TracedPenalty(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(backend: str, *args: Any) -> tuple[Tensor, ...]:
            return operator(*args, backend)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
            ctx.mark_non_differentiable(*output[1:])
            ctx.save_for_backward(*output[1:])
            ctx.set_materialize_grads(False)
            ctx.backend, ctx.dtype, ctx.input_count = inputs[0], inputs[1].dtype, len(inputs)

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor | None, *_: None) -> tuple[Any, ...]:
            if grad_output is None:
                return (None,) * ctx.input_count
            return None, *backward(ctx.backend, grad_output, ctx.saved_tensors, ctx.dtype)

    # A Function that torch.func can transform binds its signature in every call. This one does not.
    class Penalty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, kernel: Any, backend: str, *args: Any) -> tuple[Tensor]:
            value, *saved_tensors = kernel(*args, True)
            ctx.save_for_backward(*saved_tensors)
            ctx.backend, ctx.dtype = backend, args[0].dtype
            return (value,)

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
            return None, None, *backward(ctx.backend, grad_output, ctx.saved_tensors, ctx.dtype)

    name, apply = op.name, get_direct_apply(Penalty)
    GRAPH_FUNCTIONS[name] = TracedPenalty.apply

    def apply_traced(backend: str, *args: Any) -> Any:
        return call_in_graph(name, backend, *args)

    return lambda backend, *args: dispatch(op, backend, args, apply, apply_traced)[0]


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Op[Any], kernel: Any, backend: str, *inputs: Tensor) -> tuple[Tensor]:
        value, *partials = kernel(*inputs, True)
        ctx.save_for_backward(*inputs, *partials)
        ctx.op = op
        return (value,)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs_grad, saved = ctx.needs_input_grad[3:], ctx.saved_tensors
        inputs, partials = saved[: len(needs_grad)], saved[len(needs_grad) :]
        if needs_second_derivative():
            grads = compute_reference_gradients(get_reference(ctx.op), inputs, grad_output)
        else:
            grads = [grad_output * partials[i] if x else None for i, x in enumerate(needs_grad)]
        return None, None, None, *grads


def define_pointwise(op: Op[Any]) -> Callable[..., Tensor]:
    """Return the differentiable form of an op whose kernel gives its partial derivatives.

    Those are for the first inputs. Any others must not require a gradient.
    """
    direct_apply = get_direct_apply(_Pointwise)

    def apply(*args: Any) -> Any:
        return direct_apply(op, *args)

    return lambda *inputs: dispatch(op, "auto", inputs, apply)[0]
