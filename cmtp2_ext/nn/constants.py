"""A base class for modules with buffers that their constructor arguments determine."""

import itertools
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from cmtp2_ext._compat import get_buffer_dict, is_concrete_tensor


class ModuleWithConstants(nn.Module):
    """Keeps constant buffers valid, although they are not in the ``state_dict``.

    ``to_empty`` and ``load_state_dict(assign=True)`` would leave such buffers uninitialized, and
    ``type`` would cast index buffers. Each is therefore restored from a copy on the CPU.
    """

    def __init__(self) -> None:
        super().__init__()
        self._constants: dict[str, Tensor] = {}

    def register_constant(self, name: str, value: Tensor) -> None:
        """Add a buffer that follows the module's device, and its dtype if floating-point."""
        self._constants[name] = value.clone()
        self.register_buffer(name, value, persistent=False)

    def get_constants(self, x: Tensor) -> dict[str, Tensor]:
        """Return the buffers on the device of ``x``, for a module that has only constants.

        They stay there afterwards, since a copy in every step would stall a GPU.
        """
        buffers = get_buffer_dict(self)
        if next(iter(buffers.values())).device == x.device:
            return buffers
        moved = {name: t.to(x.device, non_blocking=True) for name, t in self._constants.items()}
        is_plain = all(type(t) is Tensor and is_concrete_tensor(t) for t in moved.values())
        if is_plain and not torch.is_inference_mode_enabled():
            buffers.update(moved)
        return moved

    def _restore_constants(self, like: Tensor) -> None:
        for name, value in self._constants.items():
            dtype = like.dtype if value.is_floating_point() else value.dtype
            get_buffer_dict(self)[name] = value.to(like.device, dtype, copy=True)

    def _get_reference_tensor(self) -> Tensor:
        """Return a stored tensor that has the module's device and floating-point dtype."""
        return next(itertools.chain(self.parameters(recurse=False), self.buffers(recurse=False)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._restore_constants(self._get_reference_tensor())
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        self._restore_constants(self._get_reference_tensor())
