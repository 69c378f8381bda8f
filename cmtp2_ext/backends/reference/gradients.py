"""Differentiates a reference in backward, where a kernel's gradient has no derivative itself."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def compute_reference_gradients(
    reference: Callable[..., Any], inputs: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor | None]:
    """Return the gradient of the reference's value for each input, or None if it needs none."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [x.view_as(x) for x in inputs]  # so that the user's hooks run only once
        leaves = [x for x in aliases if x.requires_grad]
        value = reference(*aliases)[0]
        grads = iter(torch.autograd.grad(value, leaves, grad_output, create_graph=create_graph))
    return [next(grads) if x.requires_grad else None for x in aliases]
