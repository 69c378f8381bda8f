"""Replicas: shallow copies of a model, which share its tensors but not its modes.

Activation checkpointing runs part of a model again in backward, long after a loss has restored the
modes. It runs whichever modules the forward pass ran, so the forward pass is given replicas.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

from cmtp2_ext._compat import BUFFERS_KEY, CHILDREN_KEY, PARAMETERS_KEY
from cmtp2_ext.losses.inputs import FROZEN_DICT

_CONTAINERS = frozenset({list, tuple, dict, OrderedDict, FROZEN_DICT})
_CALLABLES = frozenset({MethodType, FunctionType, functools.partial})
_MAX_CONTAINER_LENGTH = (
    1024  # A longer container is data, such as a vocabulary, and too slow to walk.
)


class ModuleProxy(nn.Module):
    """Represents a module that cannot be copied, and calls it through ``call``."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(wrapped_module=module, forward=call, training=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["wrapped_module"], name)


class ModuleReplicator:
    """Maps each module to its replica by identity, so that what was shared stays shared.

    A model may reach its own parts through a bound method, a closure, a hook or a plain list, and
    ``torch.compile``'s wrappers are such closures. These are rebuilt to lead to the replicas.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, Any] = {}
        self._replicas: list[nn.Module] = []

    def replicate(self, module: nn.Module, changes: dict[str, Any]) -> None:
        replica = object.__new__(type(module))  # copy.copy refuses a parametrized module
        vars(replica).update(vars(module), **changes)
        self._by_id[id(module)] = replica
        self._replicas.append(replica)

    def substitute(self, module: nn.Module, substitute: nn.Module) -> None:
        self._by_id[id(module)] = substitute

    def link(self) -> None:
        """Make the replicas refer to each other. Every module must have one by now."""
        for replica in self._replicas:
            fields = vars(replica)
            for name, value in fields.items():
                if not (value if type(value) in _CONTAINERS else callable(value)):
                    continue  # as most are: flags, sizes and empty dictionaries of hooks
                if name == CHILDREN_KEY:
                    fields[name] = {key: self.resolve(child) for key, child in value.items()}
                elif name not in (PARAMETERS_KEY, BUFFERS_KEY):
                    fields[name] = self.resolve(value)

    def resolve(self, value: Any) -> Any:
        """Return the value, rebuilt if it refers to a module that has a replica."""
        key, value_type = id(value), type(value)
        if key not in self._by_id and (value_type in _CONTAINERS or value_type in _CALLABLES):
            self._by_id[key] = value  # ends a cycle
            self._by_id[key] = self._rebuild(value)
        return self._by_id.get(key, value)

    def _resolve_all(self, parts: Iterable[Any]) -> list[Any] | None:
        old = list(parts)
        new = [self.resolve(part) for part in old]
        return new if any(a is not b for a, b in zip(old, new, strict=True)) else None

    def _rebuild(self, value: Any) -> Any:
        if type(value) in _CONTAINERS and len(value) > _MAX_CONTAINER_LENGTH:
            return value
        if isinstance(value, list | tuple):
            new = self._resolve_all(value)
            return type(value)(new) if new else value
        if isinstance(value, dict | FROZEN_DICT):
            new = self._resolve_all([*value, *value.values()])
            return type(value)(zip(new, new[len(value) :], strict=False)) if new else value
        if isinstance(value, MethodType):
            new = self._resolve_all([value.__func__, value.__self__])
            return MethodType(*new) if new else value
        if isinstance(value, functools.partial):
            new = self._resolve_all([value.func, value.args, value.keywords])
            return functools.partial(new[0], *new[1], **new[2]) if new else value
        return self._rebuild_function(value)

    def _rebuild_function(self, function: FunctionType) -> FunctionType:
        cells = function.__closure__ or ()
        old_contents = [_get_cell_contents(cell) for cell in cells]
        new = self._resolve_all([function.__defaults__, function.__kwdefaults__, *old_contents])
        if not new:
            return function
        defaults, keyword_defaults, *contents = new
        closure = tuple(
            cell if new_value is old_value else CellType(new_value)
            for cell, old_value, new_value in zip(cells, old_contents, contents, strict=True)
        )
        replica = FunctionType(function.__code__, function.__globals__, None, defaults, closure)
        replica.__kwdefaults__ = keyword_defaults
        vars(replica).update(vars(function))
        return replica


def _get_cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that was never assigned
        return None
