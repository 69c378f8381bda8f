"""The thinnest autograd wrapper for a peer that returns its own gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


class _Wrapped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Callable, *inputs: Any) -> Tensor:
        *log_cdfs, a_or_pairs = inputs
        log_cdfs = [t.detach().float() if t.dtype.itemsize < 4 else t.detach() for t in log_cdfs]
        value, *ctx.grads = kernel(*log_cdfs, a_or_pairs)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *[grad * grad_output for grad in ctx.grads], None


def wrap_in_autograd(kernel: Callable) -> Callable[..., Tensor]:
    """Wrap ``kernel(*log_cdfs, a_or_pairs)``, which returns the value and then each gradient."""
    return partial(_Wrapped.apply, kernel)
