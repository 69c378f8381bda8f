"""A model's inputs: the features, and extra tensors that follow their rows."""

import builtins
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from cmtp2_ext._data.directions import Directions
from cmtp2_ext._validation import check_real_tensor

FROZEN_DICT: Any = getattr(builtins, "frozendict", dict)  # new in Python 3.15


class ExtraModelInputs:
    """The arguments after ``x``, in which every tensor has one row for each row of ``x``."""

    def __init__(self, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        tensors = []
        if args or kwargs:
            tensors = _find_tensors("args", args) + _find_tensors("kwargs", kwargs)
        for path, tensor in tensors:
            if tensor.dim() == 0 or tensor.shape[0] != x.shape[0]:
                raise ValueError(
                    f"{path} must have one row for each row of x, shape [{x.shape[0]}, ...], got "
                    f"{list(tensor.shape)}; put the batch first, and expand what all rows share"
                )
        self.has_tensors = bool(tensors)

    def call_model(
        self, model: Callable[..., Any], points: Tensor, row_indices: Tensor | None
    ) -> Any:
        """Call the model on ``points``, with the extra inputs of the rows that they come from."""
        if row_indices is None or not self.has_tensors:
            return model(points, *self.args, **self.kwargs)
        args, kwargs = _select_rows(self.args, row_indices), _select_rows(self.kwargs, row_indices)
        return model(points, *args, **kwargs)


def validate_inputs(
    x: Tensor, directions: Directions, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> ExtraModelInputs:
    """Check a loss's batch against its directions, and return the extra inputs."""
    check_real_tensor("x", x)
    if x.dim() != 2:
        raise ValueError(f"x must have shape [B, d], got {list(x.shape)}")
    directions.check_width(x.shape[1])
    return ExtraModelInputs(x, args, kwargs)


def may_contain_nan(x: Tensor) -> bool:
    """Return whether ``x`` may contain NaN.

    For floating-point ``x`` on an accelerator or under ``torch.compile``, return True without
    reading it, to avoid a synchronization or a graph break.
    """
    if not x.is_floating_point():
        return False
    if not x.is_cpu or torch.compiler.is_compiling():
        return True
    return bool(torch.func.debug_unwrap(x).isnan().any())  # vmap cannot branch on data.


def _get_children(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _find_tensors(path: str, value: Any) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [(path, value)]
    children = _get_children(value).items()
    return [item for key, child in children for item in _find_tensors(f"{path}[{key!r}]", child)]


def _select_rows(value: Any, row_indices: Tensor) -> Any:
    """Return the value with these rows of each tensor. A part that holds none is not copied."""
    if isinstance(value, Tensor):
        return value.index_select(0, row_indices.to(value.device))
    if not _find_tensors("", value):
        return value
    value_type, items = type(value), _get_children(value).items()
    children = {key: _select_rows(child, row_indices) for key, child in items}
    if isinstance(value, (list, tuple)):
        is_named = hasattr(value_type, "_fields")
        return value_type(*children.values()) if is_named else value_type(children.values())
    if not isinstance(value, Mapping):
        return dataclasses.replace(value, **children)
    if value_type is not dict and isinstance(value, MutableMapping):
        value = copy.copy(value)
        value.update(children)
        return value
    # Any other read-only mapping has an unknown constructor.
    return value_type(children) if isinstance(value, (FROZEN_DICT, MappingProxyType)) else children
