"""``balance_losses``: weights a penalty by the ratio of two gradient norms."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from cmtp2_ext._compat import (
    are_transforms_active,
    disable_dynamo,
    flatten_tensors,
    get_direct_apply,
    unflatten_tensors,
)
from cmtp2_ext._dtypes import get_compute_dtype
from cmtp2_ext._validation import check_float_tensor
from cmtp2_ext.losses.gradients import Gradients, LossGraphs

# A floor under the norm of the penalty's gradient, so that rounding noise is not scaled up.
MIN_PENALTY_NORM = 1e-6

WeightHook = Callable[[Tensor], object]


@disable_dynamo
def balance_losses(
    task_loss: Tensor,
    penalty: Tensor,
    parameters: Iterable[Tensor] | Tensor,
    ratio: float = 1.0,
    *,
    weight_hook: WeightHook | None = None,
) -> Tensor:
    """Combine a task loss and a penalty, with a weight that is chosen in each backward pass.

    The result's gradient is that of ``task_loss + weight * penalty``, for the constant
    ``weight = ratio * ‖∇task_loss‖ / max(‖∇penalty‖, 1e-6)``. Each loss's graph is differentiated
    once, and the weight stays on the device.

    Args:
        task_loss: The scalar that training would minimize without the penalty.
        penalty: A scalar, such as ``AxisTP2Loss(...)(model, x)``.
        parameters: The tensors over which both norms are taken, usually ``model.parameters()``.
            Any other tensor that requires a gradient gets it too, with the same weight.
        ratio: The norm of the weighted penalty's gradient over that of the task's. Raise it, to
            3 for example, if violations remain, as they can where the data contradicts a
            direction. A greater ratio costs more accuracy.
        weight_hook: Called during backward with the weight, a scalar tensor, to log it.

    Returns:
        A scalar with the value of ``task_loss``, or NaN if ``penalty`` is not finite.

    Raises:
        TypeError: If an argument has another type.
        ValueError: If a loss is not a scalar, ``ratio`` is negative or not finite, only
            ``penalty`` requires a gradient, or neither loss depends on ``parameters``.
        RuntimeError: Under ``torch.func``. In backward, if the model has a checkpoint with
            ``use_reentrant=True``, or if FSDP2 does not reduce the gradients.

    Example:
        >>> parameter, weights = torch.ones(2, requires_grad=True), []
        >>> task_loss, penalty = 3 * parameter[0], 0.1 * parameter[1]
        >>> balance_losses(task_loss, penalty, [parameter], weight_hook=weights.append).backward()
        >>> parameter.grad, weights[0].round()
        (tensor([3., 3.]), tensor(30.))
    """
    task_loss, penalty = _validate_loss("task_loss", task_loss), _validate_loss("penalty", penalty)
    parameter_ids = _get_parameter_ids(parameters)
    if not isinstance(ratio, (float, numbers.Real)):
        raise TypeError(f"ratio must be a number, got {type(ratio).__name__}")
    if not 0 <= ratio < math.inf:
        raise ValueError(f"ratio must be finite and at least 0, got {ratio}")
    if are_transforms_active():
        raise RuntimeError(
            "balance_losses cannot run under a torch.func transform, which has no autograd graph "
            "to differentiate twice; use backward(), or a fixed weight"
        )
    if not (torch.is_grad_enabled() and (task_loss.requires_grad or penalty.requires_grad)):
        return task_loss.add(penalty, alpha=0)
    if not task_loss.requires_grad:
        raise ValueError(
            "task_loss does not require a gradient, so the penalty's weight would be 0; "
            "compute it from the model, without detach() or no_grad()"
        )
    graphs = LossGraphs(task_loss, penalty)
    is_measured = graphs.select_targets(parameter_ids)
    if not any(is_measured):
        raise ValueError(
            f"neither loss depends on any of the {len(parameter_ids)} tensors in parameters; pass "
            "model.parameters() in every step, since an iterator is empty after one use, and give "
            "each checkpoint use_reentrant=False"
        )
    return _apply_balance(graphs, is_measured, ratio, weight_hook, *graphs.targets)


def _validate_loss(name: str, loss: Tensor) -> Tensor:
    check_float_tensor(name, loss)
    if loss.numel() != 1:
        raise ValueError(f"{name} must be a scalar, got shape {list(loss.shape)}; take its mean")
    return loss.reshape(()) if loss.dim() else loss


def _get_parameter_ids(parameters: Iterable[Tensor] | Tensor) -> set[int]:
    is_iterable = isinstance(parameters, Iterable) and not isinstance(parameters, Tensor)
    items: list[Any] = list(parameters) if is_iterable else [parameters]
    for item in items:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"parameters must hold tensors, got {type(item).__name__}; pass model.parameters()"
            )
    return set(map(id, items))


class _Balance(torch.autograd.Function):
    """Differentiates both losses in backward, where ``grad_output`` holds any loss scale."""

    @staticmethod
    def forward(ctx: Any, graphs: LossGraphs, *args: Any) -> Tensor:
        ctx.graphs, ctx.options = graphs, args[:3]
        return graphs.task_loss.add(graphs.penalty, alpha=0)  # 0 * NaN is NaN.

    @staticmethod
    @disable_dynamo
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        is_measured, ratio, weight_hook = ctx.options
        task_grads, penalty_grads = ctx.graphs.compute_gradients(grad_output)
        if all(is_measured) and _can_concatenate(task_grads + penalty_grads):
            weight, grads = _combine_flat(task_grads, penalty_grads, grad_output, ratio)
        else:
            weight, grads = _combine_each(
                task_grads, penalty_grads, is_measured, grad_output, ratio
            )
        if weight_hook is not None:
            weight_hook(weight)
        return None, None, None, None, *grads


_apply_balance = get_direct_apply(_Balance)


def _can_concatenate(grads: Gradients) -> bool:
    if any(type(grad) is not Tensor or grad.is_sparse for grad in grads):
        return False
    return len({(grad.dtype, grad.device) for grad in grads}) == 1


def _combine_flat(
    task_grads: Gradients, penalty_grads: Gradients, grad_output: Tensor, ratio: float
) -> tuple[Tensor, Iterable[Tensor | None]]:
    """Return the weight and the weighted sums, in a fixed number of launches."""
    flat = flatten_tensors(task_grads + penalty_grads).view(2, -1)
    norms = torch.linalg.vector_norm(flat, dim=1, dtype=get_compute_dtype(flat))
    weight = _compute_weight(norms, grad_output, ratio)
    task_grad, penalty_grad = flat.unbind()
    return weight, unflatten_tensors(_add_weighted(task_grad, penalty_grad, weight), task_grads)


def _combine_each(
    task_grads: Gradients,
    penalty_grads: Gradients,
    is_measured: list[bool],
    grad_output: Tensor,
    ratio: float,
) -> tuple[Tensor, Iterable[Tensor | None]]:
    """Return the same for gradients that are None, sparse, sharded or of several dtypes."""
    norms = [
        _compute_norm(itertools.compress(grads, is_measured)).to(grad_output.device)
        for grads in (task_grads, penalty_grads)
    ]
    weight = _compute_weight(torch.stack(norms), grad_output, ratio)
    pairs = zip(task_grads, penalty_grads, strict=True)
    return weight, [a if b is None else _add_weighted(a, b, weight) for a, b in pairs]


def _compute_norm(measured: Iterable[Tensor | None]) -> Tensor:
    grads = [g.coalesce().values() if g.is_sparse else g for g in measured if g is not None]
    # Under FSDP2, a local tensor's norm would give each shard of a parameter its own weight.
    shards = [grad for grad in grads if hasattr(grad, "full_tensor")]
    norm: Any = get_total_norm([grad.to(get_compute_dtype(grad)) for grad in shards or grads])
    return norm.full_tensor() if shards else norm


def _compute_weight(norms: Tensor, grad_output: Tensor, ratio: float) -> Tensor:
    """Return the weight, from the norms of two gradients that ``grad_output`` has scaled."""
    task_norm, penalty_norm = (norms.detach() if norms.requires_grad else norms).unbind()
    scale = grad_output.detach() if grad_output.requires_grad else grad_output
    weight = task_norm / penalty_norm.maximum(scale.abs() * MIN_PENALTY_NORM)
    # A grad_output of 0 gives 0 / 0. A gradient that is not finite stays so, whatever the weight.
    return (weight if ratio == 1 else weight * ratio).nan_to_num_()


def _add_weighted(task_grad: Tensor | None, penalty_grad: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype != penalty_grad.dtype or weight.device != penalty_grad.device:
        weight = weight.to(penalty_grad).nan_to_num()  # float16 overflows, and inf * 0 is NaN.
    if task_grad is None:
        return penalty_grad * weight
    if task_grad.is_sparse or penalty_grad.is_sparse:
        weighted = penalty_grad * weight  # torch adds a sparse tensor only from the right.
        return weighted + task_grad if task_grad.is_sparse else task_grad + weighted
    return task_grad.addcmul(penalty_grad, weight)
