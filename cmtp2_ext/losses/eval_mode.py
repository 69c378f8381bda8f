"""Calls the user's model at probe points, without disturbing its training."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from cmtp2_ext._compat import (
    BUFFERS_KEY,
    PARAMETERS_KEY,
    get_buffer_dict,
    get_child_dict,
    get_parameter_dict,
    has_forward_hooks,
    is_uninitialized_lazy_module,
)
from cmtp2_ext.losses.recomputation import call_with_recomputation
from cmtp2_ext.losses.replication import ModuleProxy, ModuleReplicator
from cmtp2_ext.nn.heads import CumulativeSoftmaxHead, Head, LogisticHead, NormalHead
from cmtp2_ext.ops._operators import define_operator

# A copy that is opaque to the compiler, which would otherwise remove it.
snapshot: Any = define_operator(
    "snapshot(Tensor buffer) -> Tensor",
    impl=lambda buffer: buffer.detach().clone(),
    fake=lambda buffer: torch.empty_like(buffer),
    vmap_rule=lambda info, dims, buffer: (snapshot(buffer), dims[0]),
)

# These have no mode and no state, and call nothing but their children.
_STATELESS_TYPES = frozenset(
    {nn.Sequential, nn.Identity, nn.Flatten, nn.Unflatten, nn.Linear, nn.LayerNorm}
    | {nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Tanh, nn.Sigmoid}
    | {CumulativeSoftmaxHead, NormalHead, LogisticHead}
)


def wrap_in_eval_mode(model: nn.Module) -> Callable[..., Any]:
    """Return an :class:`EvalModeModel`, or the model itself if it has no mode and no state.

    The wrapper costs as much as a small MLP's forward. The result may overwrite its input.
    """
    return (
        EvalModeModel(model) if torch.compiler.is_compiling() or _may_have_state(model) else model
    )


def _may_have_state(model: Any) -> bool:
    modules = [model]
    for module in modules:
        if type(module) not in _STATELESS_TYPES:
            return True
        if "forward" in vars(module) or has_forward_hooks(module):
            return True
        modules += get_child_dict(module).values()
    return False


class EvalModeModel:
    """Calls a model in eval mode, on a copy of ``x`` and a snapshot of its buffers.

    Eval mode keeps dropout's noise out of the violations, and probe points out of BatchNorm's
    statistics. The snapshot is needed too: a later training forward would update the statistics
    that backward reads.

    The call goes to a replica, which stays in that state for backward. The original is put in the
    same state during the call and during each checkpoint's recomputation, for code that reaches it
    by a reference that a replica cannot replace, such as a global variable.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"model must be an nn.Module, so that it can be put in eval mode, got "
                f"{type(model).__name__}; use nn.Sequential(network, head)"
            )
        self.model, self.modules = model, list(model.modules())
        self.has_ddp = any(isinstance(module, DistributedDataParallel) for module in self.modules)
        self.fsdp2_modules: list[Any] = [m for m in self.modules if hasattr(type(m), "reshard")]
        self.snapshots: list[dict[str, Tensor]] = []
        self._local_replica: nn.Module | None = None

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call the model. Under DDP, every rank must do so once a step, for the all-reduce."""
        return self._evaluate(self.has_ddp, x, *args, **kwargs)

    def call_local(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call the model without DDP, which a rank may do any number of times."""
        return self._evaluate(False, x, *args, **kwargs)

    def call_checkpointed(self, function: Callable[..., Tensor], *args: Any) -> Tensor:
        """Return ``function(self.call_local, *args)``, which backward recomputes.

        The model must have been called before.
        """
        if torch.compiler.is_compiling() and not self.has_ddp:
            # A traced checkpoint may not change modes, and needs no replica: its graph is fixed.
            return self._call_in_eval_mode(
                checkpoint, function, self._call_on_copy, *args, use_reentrant=False
            )
        return checkpoint(function, self.call_local, *args, use_reentrant=False)

    def _call_on_copy(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return self.model(x.clone(), *args, **kwargs)

    def _evaluate(self, through_ddp: bool, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if not self.snapshots:
            if any(is_uninitialized_lazy_module(module) for module in self.modules):
                self.snapshots = [{} for _ in self.modules]
                with torch.no_grad():
                    self._call_in_eval_mode(self._call_on_copy, x, *args, **kwargs)
            self.snapshots = [_snapshot_buffers(module) for module in self.modules]
        if not torch.compiler.is_compiling():
            model = self._build_replica(through_ddp)
        elif self.has_ddp:  # which breaks the graph in any case
            model = torch.compiler.disable(self._build_replica)(through_ddp)
        else:
            model = self.model
        if torch.compiler.is_compiling():
            output = self._call_in_eval_mode(model, x.clone(), *args, **kwargs)
        else:
            output = call_with_recomputation(
                self._call_in_eval_mode, model, x.clone(), *args, **kwargs
            )
        if not torch.is_grad_enabled():  # FSDP2 leaves this to a backward that will not come.
            for module in self.fsdp2_modules:
                module.reshard()
        return output

    def _call_in_eval_mode(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function with the original modules in eval mode, and on the snapshots."""
        # Setting the flags, unlike eval(), runs no override of train() and is undone exactly.
        saved_attributes, saved_buffers = [], []
        try:
            for module, snapshots in zip(self.modules, self.snapshots, strict=True):
                for name, value in _get_eval_attributes(module).items():
                    if (original_value := getattr(module, name)) != value:
                        saved_attributes.append((module, name, original_value))
                        _set_attribute(module, name, value)
                for name, buffer_snapshot in snapshots.items():
                    # Backward has a thread for each device, so calls can overlap.
                    if (original := get_buffer_dict(module)[name]) is not buffer_snapshot:
                        saved_buffers.append((module, name, original))
                        get_buffer_dict(module)[name] = buffer_snapshot
            return function(*args, **kwargs)
        finally:
            for module, name, original_value in saved_attributes:
                _set_attribute(module, name, original_value)
            for module, name, original_value in saved_buffers:
                get_buffer_dict(module)[name] = original_value

    def _build_replica(self, through_ddp: bool) -> nn.Module:
        if self._local_replica is not None and not through_ddp:
            return self._local_replica
        replicator = ModuleReplicator()
        for module, snapshots in zip(self.modules, self.snapshots, strict=True):
            module_type: type = type(module)
            if _is_uncopyable(module_type):
                replicator.substitute(
                    module, ModuleProxy(module, functools.partial(self._call_in_eval_mode, module))
                )
                continue
            changes = _get_eval_attributes(module)
            if snapshots:
                changes[BUFFERS_KEY] = get_buffer_dict(module) | snapshots
            # Pinned, as functional_call takes its parameters back before backward. FSDP2, though,
            # puts gathered ones into the original's dictionary as it goes.
            if not self.fsdp2_modules:
                changes[PARAMETERS_KEY] = get_parameter_dict(module).copy()
            replicator.replicate(module, changes)
        for wrapper in self.modules if self.has_ddp else ():
            if isinstance(wrapper, DistributedDataParallel):
                replica = replicator.resolve(wrapper.module)
                call_wrapper = functools.partial(_call_through_ddp, wrapper, replica)
                replicator.substitute(
                    wrapper, ModuleProxy(wrapper, call_wrapper) if through_ddp else replica
                )
        replicator.link()
        if not through_ddp:
            self._local_replica = replicator.resolve(self.model)
        return replicator.resolve(self.model)


def _get_eval_attributes(module: nn.Module) -> dict[str, Any]:
    if type(module) in (nn.RNN, nn.GRU, nn.LSTM):  # cuDNN has no backward for their eval mode.
        return {"training": True, "dropout": 0.0}
    return {"training": False}


def _set_attribute(module: nn.Module, name: str, value: object) -> None:
    """Set an attribute. ``Module.__setattr__`` would be a third of the wrapper's cost."""
    if torch.compiler.is_compiling() or name not in vars(module):
        setattr(module, name, value)
    else:
        vars(module)[name] = value


def _snapshot_buffers(module: nn.Module) -> dict[str, Tensor]:
    if not get_buffer_dict(module):
        return {}
    constant_names = Head.GRID_BUFFERS if isinstance(module, Head) else ()
    return {
        name: snapshot(buffer)
        for name, buffer in get_buffer_dict(module).items()
        if name not in constant_names
        and buffer is not None
        and not buffer.requires_grad
        and not isinstance(buffer, nn.UninitializedBuffer)
    }


@functools.cache
def _is_uncopyable(module_type: type) -> bool:
    """Return whether a shallow copy of this type of module would be wrong.

    The first FSDP's state is tied to its identity. A finaliser would free what the original still
    uses.
    """
    return hasattr(module_type, "summon_full_params") or hasattr(module_type, "__del__")


def _call_through_ddp(
    wrapper: DistributedDataParallel, replica: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Call the replica through DDP's own wrapper, which keeps state between steps."""
    original_value, wrapper.module = wrapper.module, replica
    try:
        return wrapper(*args, **kwargs)
    finally:
        wrapper.module = original_value
