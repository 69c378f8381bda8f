"""The range of each constrained feature over the training batches so far."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from cmtp2_ext._compat import are_transforms_active, is_exporting
from cmtp2_ext.ops.sweeps import extend_range


class ObservedRange(nn.Module):
    """Remembers each feature's extremes, which a single batch seldom holds.

    Attributes:
        bounds: The least and the greatest finite value of each feature, ``[F, 2]``, or NaN before
            the first. It has the dtype of the batches, so that both are values that occurred.
    """

    bounds: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("bounds", torch.full((feature_count, 2), math.nan))

    def forward(self, x: Tensor, column_indices: Tensor, backend: str) -> Tensor | None:
        """Return the bounds extended by the batch, and store them if this is a training step."""
        if x.requires_grad:  # Learned features drift, so their earlier extremes mean nothing.
            return None
        stored = self.bounds
        is_compatible = stored.dtype == x.dtype and stored.device == x.device
        previous = stored if is_compatible else self._convert_bounds(x, column_indices)
        bounds = extend_range(x.detach(), previous, column_indices, backend)
        is_training_step = self.training and torch.is_grad_enabled()
        if is_training_step and not (are_transforms_active() or is_exporting() or x.is_meta):
            if is_compatible:
                stored.copy_(bounds)  # A CUDA graph replays only a write to the same memory.
            else:
                self.bounds = bounds
        return bounds

    def _convert_bounds(self, x: Tensor, column_indices: Tensor) -> Tensor:
        """Return the bounds on the device of ``x`` and in its dtype, or else its first row."""
        stored = self.bounds
        is_convertible = stored.dtype == x.dtype or (
            stored.is_floating_point() and x.is_floating_point()
        )
        if is_convertible and not stored.is_meta:
            return stored.to(x.device, x.dtype, non_blocking=stored.is_cpu)
        return x[0].index_select(0, column_indices)[:, None].repeat(1, 2)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the device only: a cast would round the bounds, and ``to_empty`` discard them."""
        device = fn(self.bounds.new_empty(0)).device
        if self.bounds.is_meta:
            self.bounds = torch.full(self.bounds.shape, math.nan, device=device)
        else:
            self.bounds = self.bounds.to(device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A state_dict from before version 0.3.0 has no bounds.
        empty = torch.full(self.bounds.shape, math.nan, device="cpu")
        self.bounds = self.bounds.to(state.setdefault(prefix + "bounds", empty).dtype)
        super()._load_from_state_dict(state, prefix, *args)
