"""``torch.ops.cmtp2_ext``: operators that PyTorch can trace and batch, but not differentiate.

Each op's autograd Function calls its operator, and supplies the gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("cmtp2_ext", "DEF")

# A Dynamo graph can hold a string but not a function, so _dynamo.py looks these up by name.
GRAPH_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def define_operator(
    schema: str,
    *,
    impl: Callable[..., Any],
    fake: Callable[..., Any],
    vmap_rule: Callable[..., Any],
) -> Any:
    """Register an operator and return it. ``fake`` computes only the results' shapes.

    ``torch.library.custom_op`` is no substitute: it raises under ``torch.func.grad``.
    """
    name = _library.define(schema)
    _library.impl(name, impl, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"cmtp2_ext::{name}", fake, lib=_library)
    torch.library.register_vmap(f"cmtp2_ext::{name}", vmap_rule, lib=_library)
    return getattr(torch.ops.cmtp2_ext, name).default


def move_batch_to_front(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    """Return the tensor with ``vmap``'s batch, at ``dim`` or absent, as its first axis."""
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
