"""Each private part of torch that the package uses still behaves as `_compat.py` assumes.

Those of DDP and FSDP2 need a process group, and are in `losses/test_distributed.py`.
"""

import contextlib
import re
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from cmtp2_ext import _compat


def test_no_other_module_uses_private_torch_names():
    pattern = r"torch[\w.]*\._[a-zA-Z]|from torch[\w.]* import _|"
    pattern += r"[.\"]_(buffers|parameters|modules|param|validate_args|validate_sample)\b"
    paths = Path(_compat.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if re.search(pattern, path.read_text())] == ["_compat.py"]


def test_transforms_are_detected():
    def record_state(x):
        states.append((_compat.are_transforms_active(), _compat.is_concrete_tensor(x)))
        return x.sum()

    states = []
    for transform in (lambda function: function, torch.func.grad, torch.func.vmap):
        transform(record_state)(torch.ones(2))
    assert states == [(False, True), (True, False), (True, False)]


def test_dispatch_modes_are_detected():
    with FlopCounterMode(display=False):
        assert _compat.is_recording_operators() and not _compat.is_plain_eager_mode()
    assert not _compat.is_recording_operators() and _compat.is_plain_eager_mode()


def test_forward_ad_is_detected():
    with forward_ad.dual_level():
        assert _compat.is_forward_ad_active() and not _compat.is_plain_eager_mode()
    assert not _compat.is_forward_ad_active()


def test_trees_keep_their_types():
    Pair = namedtuple("Pair", "tensor number")
    tree = (Pair(torch.ones(()), 3), None)
    mapped = _compat.map_tree_instances(torch.Tensor, torch.neg, tree)
    assert type(mapped[0]) is Pair and _compat.get_tree_leaves(mapped) == [-1, 3, None]


def test_marked_function_runs_outside_the_trace():
    @_compat.mark_constant_result
    def is_traced():
        return torch.compiler.is_dynamo_compiling()

    def add_flags(x):
        return x + is_traced() + 2 * _compat.is_exporting()

    assert torch.compile(add_flags, fullgraph=True, backend="eager")(torch.zeros(())) == 0


def test_cacheable_function_is_registered():
    from torch._inductor import config

    _compat.mark_cacheable(re.search, "key")
    assert config.unsafe_marked_cacheable_functions.pop("re.search") == "key"


def test_direct_apply_records_the_function():
    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad_output: 3 * grad_output)

    x = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(_compat.get_direct_apply(Triple)(x), x) == (3,)


def test_disabled_function_is_not_traced():
    is_traced = _compat.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(())) == 0


def test_flattened_tensors_are_restored():
    tensors = (torch.randn(2, 3).T, torch.randn(()))
    restored = _compat.unflatten_tensors(_compat.flatten_tensors(tensors), tensors)
    assert list(map(torch.equal, restored, tensors)) == [True, True]


@pytest.mark.parametrize("retain_graph", [False, True])
def test_running_backward_pass_is_inspected_and_nested(retain_graph):
    def run_hook(grad_output):
        results.append(_compat.is_graph_retained())
        results.extend(_compat.will_execute_node(y.grad_fn) for y in (inner, other))
        results.extend(_compat.run_nested_grad(other, (x, unused), grad_output, False))

    x, unused, results = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True), []
    outer, other = (inner := 2 * x).exp(), 3 * x
    outer.register_hook(run_hook)
    outer.backward(retain_graph=retain_graph)
    assert results == [retain_graph, True, False, 3, None]


def test_tensor_hooks_are_the_tensors_own():
    x = torch.ones((), requires_grad=True)
    assert _compat.get_tensor_hooks([x]) == []
    x.register_hook(torch.neg)
    _compat.get_tensor_hooks([x])[0].clear()
    assert torch.autograd.grad(2 * x, x)[0] == 2


def test_flat_parameter_is_detected():
    from torch.distributed.fsdp import FlatParameter

    assert _compat.is_flat_parameter(FlatParameter(torch.ones(2)))
    assert not _compat.is_flat_parameter(nn.Parameter(torch.ones(2)))


def test_sequence_numbers_follow_creation():
    x, expected = torch.ones((), requires_grad=True), _compat.get_next_sequence_number()
    assert [_compat.get_sequence_number(x.sin().grad_fn) for _ in "ab"] == [expected, expected + 1]


def test_unpack_hooks_are_found():
    def unpack(tensor):
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
        assert _compat.get_active_unpack_hook() is unpack
        y = torch.ones((), requires_grad=True).sin()
    assert _compat.get_active_unpack_hook() is None
    assert list(_compat.iter_unpack_hooks(y.grad_fn)) == [unpack]
    assert _compat.find_checkpoint_frame(unpack) is None


def test_checkpoint_recomputes_through_its_frame():
    y = checkpoint(torch.sin, torch.ones((), requires_grad=True), use_reentrant=False)
    frame = _compat.find_checkpoint_frame(next(_compat.iter_unpack_hooks(y.grad_fn)))
    frame.recompute_fn = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        y.backward()


def test_module_dictionaries_are_the_modules_own():
    module = nn.BatchNorm1d(2)
    module.child = nn.ReLU()
    for get_dict, key, name in [
        (_compat.get_buffer_dict, _compat.BUFFERS_KEY, "running_mean"),
        (_compat.get_parameter_dict, _compat.PARAMETERS_KEY, "weight"),
        (_compat.get_child_dict, _compat.CHILDREN_KEY, "child"),
    ]:
        assert get_dict(module) is vars(module)[key]
        assert get_dict(module)[name] is getattr(module, name)


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_forward_hooks_are_detected(register):
    module = nn.ReLU()
    with getattr(module, register)(lambda *_: None):
        assert _compat.has_forward_hooks(module)
    assert not _compat.has_forward_hooks(module)


def test_lazy_module_is_detected_until_its_first_call():
    module = nn.LazyLinear(2)
    assert _compat.is_uninitialized_lazy_module(module)
    module(torch.ones(3))
    assert not _compat.is_uninitialized_lazy_module(module)


@pytest.mark.parametrize("validate_args", [False, True])
def test_validate_args_is_copied_and_controls_the_support_check(validate_args):
    source, target = (
        torch.distributions.Poisson(1.0, flag) for flag in (validate_args, not validate_args)
    )
    assert _compat.get_validate_args(_compat.copy_validate_args(source, target)) is validate_args
    _compat.check_support(target, torch.tensor(1.0))
    with pytest.raises(ValueError, match="support") if validate_args else contextlib.nullcontext():
        _compat.check_support(target, torch.tensor(-1.0))


@pytest.mark.parametrize("name", ["probs", "logits"])
def test_given_parameter_is_marked_by_identity(name):
    distribution = torch.distributions.NegativeBinomial(1.0, **{name: torch.tensor(0.3)})
    assert vars(distribution)[_compat.GIVEN_PARAMETER_KEY] is vars(distribution)[name]
