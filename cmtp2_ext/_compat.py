"""Every use of a private or version-dependent part of torch.

``tests/test_compat.py`` has a test for each, which fails when torch changes it.
"""

import functools
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.distributed._composable_state import _module_state_mapping
from torch.distributions import Distribution
from torch.nn.parallel.distributed import _DDPSink
from torch.utils import _pytree

# Transforms, modes and the compiler

are_transforms_active = torch._C._are_functorch_transforms_active
_get_dispatch_mode_count, _is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
get_tree_leaves, map_tree_instances = _pytree.tree_leaves, _pytree.tree_map_only
disable_dynamo = torch._disable_dynamo  # torch.compiler.disable would import Dynamo at once.

# Tensors to one vector, and a vector to views in their shapes, with no Python loop.
flatten_tensors = torch._utils._flatten_dense_tensors
unflatten_tensors = torch._utils._unflatten_dense_tensors


def is_recording_operators() -> bool:
    """Return whether a dispatch mode or the legacy ONNX exporter's tracer sees each operator."""
    return _get_dispatch_mode_count() > 0 or _is_jit_tracing()


def is_forward_ad_active() -> bool:
    """Return whether any tensor can have a tangent. This is cheaper than ``unpack_dual``."""
    return forward_ad._current_level >= 0


def is_plain_eager_mode() -> bool:
    """Return whether no compiler, transform, tracer, dispatch mode or forward AD is active."""
    return not (
        torch.compiler.is_compiling()
        or are_transforms_active()
        or _get_dispatch_mode_count()
        or _is_jit_tracing()
        or forward_ad._current_level >= 0
    )


def is_concrete_tensor(tensor: Tensor) -> bool:
    """Return whether Python may branch on the values: not in a trace, nor under ``torch.func``."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return torch.func.debug_unwrap(tensor) is tensor


def mark_constant_result[Predicate: Callable[..., bool]](function: Predicate) -> Predicate:
    """Make Dynamo call ``function`` while it traces, and treat the result as a constant.

    ``torch.compiler.assume_constant_result`` does the same, but imports Dynamo, which is slow.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@mark_constant_result
def is_exporting() -> bool:
    """Return whether ``torch.export`` is tracing.

    The Dynamo of torch 2.11 evaluates torch's own query as True under ``torch.compile`` too.
    """
    return torch.compiler.is_exporting()


def mark_cacheable(function: Callable[..., Any], cache_key: str) -> None:
    """Let AOTAutograd cache graphs that call ``function``, for as long as the key is the same."""
    from torch._inductor import config

    name = f"{function.__module__}.{function.__name__}"
    config.unsafe_marked_cacheable_functions[name] = cache_key


# Autograd

get_next_sequence_number = torch.autograd._get_sequence_nr
# During backward: whether that pass has retain_graph=True, and whether it reaches an interior node.
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
will_execute_node = torch._C._will_engine_execute_node


def get_direct_apply(function: Any) -> Callable[..., Any]:
    """Return ``function.apply`` without its Python preamble, which only ``torch.func`` needs."""
    return super(torch.autograd.Function, function).apply


def get_sequence_number(node: Any) -> int:
    """Return the position of an autograd node in its thread's order of creation."""
    return node._sequence_nr()


def get_active_unpack_hook() -> Any:
    """Return the unpack hook of the innermost ``saved_tensors_hooks``, or None."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[1]


def iter_unpack_hooks(node: Any) -> Iterator[Any]:
    """Yield the unpack hook, or None, of each tensor that an autograd node has saved."""
    node_type: type = type(node)
    for name in _get_saved_tensor_names(node_type):
        saved = getattr(node, name)
        for tensor in saved if isinstance(saved, tuple) else (saved,):
            yield tensor and tensor.unpack_hook


@functools.lru_cache(1024)
def _get_saved_tensor_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]


def find_checkpoint_frame(unpack_hook: Any) -> Any:
    """Return the ``_CheckpointFrame`` in the hook's closure, or None for another kind of hook."""
    if getattr(unpack_hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    contents = (cell.cell_contents for cell in unpack_hook.__closure__ or ())
    return next((value for value in contents if hasattr(value, "recompute_fn")), None)


def run_nested_grad(
    output: Tensor, inputs: tuple[Tensor, ...], grad_output: Tensor, retain_graph: bool
) -> tuple[Tensor | None, ...]:
    """During backward, call ``autograd.grad`` with ``allow_unused``, but not its Python checks."""
    create_graph = torch.is_grad_enabled()
    return torch.autograd.Variable._execution_engine.run_backward(
        (output,), (grad_output,), retain_graph, create_graph, inputs, True, False
    )


def get_tensor_hooks(tensors: Iterable[Tensor]) -> list[dict[int, Any]]:
    """Return the dictionaries that hold the hooks of ``register_hook``, if they are not empty."""
    return [hooks for tensor in tensors if (hooks := tensor._backward_hooks)]


# DDP and FSDP


def queue_ddp_callbacks(nodes: Iterable[Any]) -> None:
    """Queue the first all-reduce of DDP's ``static_graph`` on the backward pass that is running.

    Otherwise the first pass to reach one of these nodes would get it.
    """
    for node in nodes:
        if type(node) is _DDPSink._backward_cls:
            _DDPSink.backward(node)


class ShardedParameter(NamedTuple):
    """A parameter under FSDP2. The graph holds ``unsharded``, and ``shard`` gets the gradient."""

    unsharded: Tensor
    shard: Tensor
    group: Any
    context: Any

    def is_reduced_in_backward(self) -> bool:
        """Return whether a backward pass that starts now will end by setting ``shard.grad``."""
        return (
            self.group.reduce_grads
            and self.group.all_reduce_grads
            and self.context.is_last_backward
            and not self.context.post_backward_final_callback_queued
            and not getattr(self.context, "manual_backward_finalization", False)
        )


def find_sharded_parameters(leaf_ids: Container[int]) -> list[ShardedParameter]:
    """Return the FSDP2 parameters whose unsharded form has one of these ids."""
    found = {}
    state: Any
    for state in [reference() for reference in _module_state_mapping.values()]:
        # torch 2.11 has at most one group for a state.
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in groups or filter(None, [getattr(state, "_fsdp_param_group", None)]):
            for parameter in group.fsdp_params:
                unsharded: Any = getattr(parameter, "_unsharded_param", None)
                if id(unsharded) in leaf_ids:
                    found[id(unsharded)] = ShardedParameter(
                        unsharded, parameter.sharded_param, group, state._state_ctx
                    )
    return list(found.values())


def is_flat_parameter(tensor: Tensor) -> bool:
    """Return whether the tensor holds the parameters of a ``FullyShardedDataParallel``."""
    return hasattr(tensor, "_is_flat_param")


# Distributions

GIVEN_PARAMETER_KEY = "_param"  # in vars(): whichever of probs and logits the constructor got


def get_validate_args(distribution: Distribution) -> bool:
    """Return the distribution's ``validate_args``, or torch's default if it was None."""
    return distribution._validate_args


def copy_validate_args[D: Distribution](source: Distribution, target: D) -> D:
    """Return ``target`` with the ``validate_args`` of ``source``, without running a check."""
    target._validate_args = source._validate_args
    return target


def check_support(distribution: Distribution, value: Tensor) -> None:
    """Raise as torch's ``log_prob`` does for a value outside the support."""
    if distribution._validate_args:
        distribution._validate_sample(value)


# Modules. The public accessors copy, recurse or run hooks, which costs a small model's forward.

BUFFERS_KEY, PARAMETERS_KEY, CHILDREN_KEY = "_buffers", "_parameters", "_modules"  # in vars()


def get_buffer_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dictionary in which the module keeps its own buffers."""
    return module._buffers


def get_parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dictionary in which the module keeps its own parameters."""
    return module._parameters


def get_child_dict(module: nn.Module) -> dict[str, Any]:
    """Return the dictionary in which the module keeps its children."""
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether the module has a forward hook or a forward pre-hook of its own."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_uninitialized_lazy_module(module: nn.Module) -> bool:
    """Return whether the module's first call will still create its parameters and buffers."""
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and bool(module._forward_pre_hooks)
