"""The one function that decides how an op runs: by a kernel, a torch operator or the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from cmtp2_ext._compat import is_plain_eager_mode
from cmtp2_ext.backends.interface import Op
from cmtp2_ext.backends.registry import find_kernel, load_backend

PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)

_REFERENCES = load_backend("reference")


def dispatch(
    op: Op[Any],
    backend: str,
    args: Sequence[Any],
    apply: Callable[..., Any] | None = None,
    apply_traced: Callable[..., Any] | None = None,
) -> Any:
    """Run ``op`` on ``args``, and return its result.

    The kernel is called directly if it may read the tensors' memory, since a torch operator takes
    longer than a small input's kernel. The reference runs wherever nothing else can.

    Args:
        op: A key from ``backends.interface``.
        backend: ``"auto"``, ``"cpp"``, ``"triton"`` or ``"reference"``.
        args: The arguments of the op's kernels, without ``compute_grad``.
        apply: ``apply(kernel, backend, *args)`` runs a kernel in an autograd Function.
        apply_traced: ``apply_traced(backend, *args)`` runs the op where a compiler, transform, mode
            or tensor subclass must see the call.
    """
    if backend == "reference":
        return get_reference(op)(*args)
    # The checks are inline, since each Python call is about 1% of a small input's time.
    is_direct, requires_grad = is_plain_eager_mode(), False
    tensors = args[: op.tensor_count]
    try:
        for x in tensors if is_direct else ():
            if x is not None:
                is_direct &= type(x) in PLAIN_TENSOR_TYPES and not x.is_neg() and x.data_ptr() != 0
                requires_grad |= x.requires_grad
    except RuntimeError:  # The tensor has no storage, as in a batch of output gradients.
        is_direct = False
    if not is_direct or has_torch_function(tensors):
        if apply_traced is not None:
            return apply_traced(backend, *args)
    elif (kernel := select_kernel(op, backend, args)) is not None:
        if not (requires_grad and torch.is_grad_enabled()):
            return kernel(*args)
        if apply is not None:
            return apply(kernel, backend, *args)
    return get_reference(op)(*args)


def get_reference(op: Op[Any]) -> Callable[..., Any]:
    return _REFERENCES[op.name].function


def select_kernel(op: Op[Any], backend: str, args: Sequence[Any]) -> Any:
    """Return the C++ or Triton kernel that supports these arguments, or None."""
    kernel = find_kernel(op, backend, args[0].device)
    if kernel is None or (kernel.supports is not None and not kernel.supports(*args)):
        return None
    return kernel.function
