"""Under any wrapper or indirect call, a loss gives the unwrapped model's value and gradient."""

import builtins
import copy
import functools
import types

import pytest
import torch
from helpers.models import GRID, IndirectCallModule, build_block, build_model_with
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cmtp2_ext import AxisTP2Loss, CMTP2Loss, diagnose_model

DIRECTIONS = [1, -1, 0]
LOSSES = {"axis": AxisTP2Loss(DIRECTIONS), "chunks": CMTP2Loss(DIRECTIONS, chunk_size=20)}
X = torch.randn(10, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 2


def run_step(loss, model):
    """Return the loss, gradients and buffers, with a training forward before the backward."""
    model.zero_grad()
    torch.manual_seed(2)
    value = loss(model, X)
    torch.manual_seed(3)
    model(X)
    value.backward()
    return value.detach(), [p.grad for p in model.parameters()], list(model.buffers())


def assert_matches_unwrapped(loss, model, unwrapped_model, step_count=2):
    """Compare with ``unwrapped_model`` in eval mode, whose backward directly follows the loss."""
    training_flags, original_buffers = [m.training for m in model.modules()], list(model.buffers())
    for _ in range(step_count):
        actual = run_step(loss, model)
        unwrapped_model.zero_grad()
        torch.manual_seed(2)
        value = loss(unwrapped_model.eval(), X)
        value.backward()
        torch.manual_seed(3)
        unwrapped_model.train()(X)
        assert value > 0
        assert_close(
            actual,
            (
                value,
                [p.grad for p in unwrapped_model.parameters()],
                list(unwrapped_model.buffers()),
            ),
        )
    assert [m.training for m in model.modules()] == training_flags
    assert all(a is b for a, b in zip(original_buffers, model.buffers(), strict=True))


ROUTES = ["child", "method", "closure", "default", "partial", "list", "dict"]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("route", ROUTES)
def test_indirect_and_checkpointed_calls_match_unwrapped(loss, reentrant, route):
    inner = build_block()
    unwrapped_model = build_model_with(copy.deepcopy(inner))
    assert_matches_unwrapped(
        LOSSES[loss], build_model_with(IndirectCallModule(inner, route, reentrant)), unwrapped_model
    )


GLOBAL_BLOCKS = {}


def call_global_block(x):
    return GLOBAL_BLOCKS["inner"](x)


class ExternalReferenceModule(nn.Module):
    """Checkpoints its block through a reference that a replica does not replace."""

    def __init__(self, inner, route, reentrant_flags):
        super().__init__()
        self.inner, self.route, self.reentrant_flags = inner, route, reentrant_flags
        self.holder = types.SimpleNamespace(inner=inner)
        GLOBAL_BLOCKS["inner"] = inner

    def forward(self, x):
        function = call_global_block if self.route == "global" else self.holder.inner
        for reentrant in self.reentrant_flags:  # from the innermost checkpoint outwards
            function = functools.partial(checkpoint, function, use_reentrant=reentrant)
        return function(x)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.Identity])
@pytest.mark.parametrize("route", ["global", "object"])
@pytest.mark.parametrize(
    "reentrant_flags",
    [[True], [False], [True, True], [True, False], [False, True], [False, False]],
    ids=str,
)
def test_checkpoint_with_external_reference_matches_unwrapped(loss, norm, route, reentrant_flags):
    inner = build_block(norm)
    unwrapped_model = build_model_with(copy.deepcopy(inner))
    model = build_model_with(ExternalReferenceModule(inner, route, reentrant_flags))
    assert_matches_unwrapped(LOSSES[loss], model, unwrapped_model)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("position", ["before", "around"])
def test_checkpoint_outside_the_loss_recomputes_in_training_mode(reentrant, position):
    model = build_model_with(build_block(nn.Identity))

    def compute_gradient(call):
        def compute_features(x):
            return X + model(x)[:, :3]

        def compute_loss(x):
            features = call(compute_features, x) if position == "before" else compute_features(x)
            return LOSSES["axis"](model, features)

        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        (call(compute_loss, x) if position == "around" else compute_loss(x)).backward()
        return x.grad

    expected = compute_gradient(lambda function, x: function(x))
    assert expected.any()
    assert_close(compute_gradient(functools.partial(checkpoint, use_reentrant=reentrant)), expected)


def test_error_in_recomputation_restores_the_modes():
    inner = build_block()
    model = build_model_with(ExternalReferenceModule(inner, "global", [True]))
    value = LOSSES["axis"](model, X)
    GLOBAL_BLOCKS.clear()
    with pytest.raises(KeyError):
        value.backward()
    assert all(module.training for module in model.modules())


@pytest.mark.skipif(not hasattr(builtins, "frozendict"), reason="frozendict is new in Python 3.15")
@pytest.mark.parametrize("reentrant", [False, True])
def test_submodule_in_frozendict_is_replicated(reentrant):
    inner, calls = build_block(), []
    unwrapped_model = build_model_with(copy.deepcopy(inner))
    caller = IndirectCallModule(inner, "dict", reentrant)
    caller.block_dict = builtins.frozendict(caller.block_dict)
    assert_matches_unwrapped(LOSSES["axis"], build_model_with(caller), unwrapped_model)
    caller.register_forward_hook(lambda module, *_: calls.append(module))
    LOSSES["axis"](build_model_with(caller), X)
    (replica,) = calls
    assert (
        type(replica.block_dict) is builtins.frozendict
        and replica.block_dict["inner"] is replica.inner
    )


def compile_in_place(module):
    module.compile(backend="aot_eager")
    return module


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "compiled": lambda module: torch.compile(module, backend="aot_eager"),
    "compiled in place": lambda module: compile_in_place(IndirectCallModule(module)),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("position", ["block", "checkpointed block"])
def test_wrapped_block_matches_unwrapped(loss, wrapper, position):
    torch.compiler.reset()
    inner = build_block()
    unwrapped_model, wrapped = build_model_with(copy.deepcopy(inner)), WRAPPERS[wrapper](inner)
    model = build_model_with(
        wrapped if position == "block" else IndirectCallModule(wrapped, reentrant=True)
    )
    assert_matches_unwrapped(LOSSES[loss], model, unwrapped_model)


@pytest.mark.parametrize("wrapper", ["DataParallel", "compiled", "compiled in place"])
def test_wrapped_model_matches_unwrapped_without_recompiling(wrapper):
    torch.compiler.reset()
    inner = build_block()
    unwrapped_model = build_model_with(copy.deepcopy(inner))
    model = build_model_with(IndirectCallModule(inner, reentrant=False))
    model = WRAPPERS[wrapper](model)
    assert_matches_unwrapped(LOSSES["axis"], model, unwrapped_model)
    with torch.compiler.set_stance("fail_on_recompile"):  # though every step makes new replicas
        assert_matches_unwrapped(LOSSES["axis"], model, unwrapped_model)


class GraphBreak(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        return x


def test_checkpoint_with_graph_break_matches_unwrapped():
    torch.compiler.reset()
    inner = build_block().append(GraphBreak())
    unwrapped_model = build_model_with(copy.deepcopy(inner))
    model = build_model_with(IndirectCallModule(inner, reentrant=False))
    assert_matches_unwrapped(
        LOSSES["axis"], torch.compile(model, backend="aot_eager"), unwrapped_model
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_shared_batch_norm_matches_unwrapped(loss):
    inner = build_block()
    model = build_model_with(nn.Sequential(inner, nn.Linear(8, 8), inner[1]))
    assert_matches_unwrapped(LOSSES[loss], model, copy.deepcopy(model))


@pytest.mark.parametrize("loss", LOSSES)
def test_lazy_batch_norm_is_initialized(loss):
    torch.manual_seed(5)
    unwrapped_model = build_model_with(build_block())
    torch.manual_seed(5)
    model = build_model_with(build_block(lambda _: nn.LazyBatchNorm1d()))
    assert_close(run_step(LOSSES[loss], model), run_step(LOSSES[loss], unwrapped_model))
    assert type(model[1][1]) is nn.BatchNorm1d and model[1][1].training


@pytest.mark.parametrize("loss", LOSSES)
def test_parametrized_layer_with_buffers_matches_unwrapped(loss):
    inner = build_block()
    nn.utils.parametrizations.spectral_norm(inner[0])
    model = build_model_with(IndirectCallModule(inner, reentrant=False))
    assert_matches_unwrapped(LOSSES[loss], model, build_model_with(copy.deepcopy(inner)))


class HookOutputModule(nn.Module):
    """Takes its output from hooks, which look up their layers by identity."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weights = inner, {inner[-1]: 1.0}
        inner[-1].register_forward_hook(self.save_output)

    def save_output(self, module, args, output):
        self.saved_output = self.weights[module] * output

    def forward(self, x):
        self.inner(x)
        return self.saved_output


def test_hooks_can_set_model_attributes():
    inner = build_block()
    unwrapped_model = build_model_with(copy.deepcopy(inner))
    assert_matches_unwrapped(
        LOSSES["axis"], build_model_with(HookOutputModule(inner)), unwrapped_model
    )


class LstmBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 8, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 2, 4))[0][:, -1]


def test_recurrent_dropout_is_disabled():
    model = build_model_with(LstmBlock())
    model_without_dropout = copy.deepcopy(model)
    model_without_dropout[1].lstm.dropout = 0.0
    assert_close(run_step(LOSSES["axis"], model), run_step(LOSSES["axis"], model_without_dropout))
    assert model[1].lstm.dropout == 0.5


def test_chunks_keep_the_parameters_of_a_functional_call():
    class Objective(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self):
            return LOSSES["chunks"](self.model, X)

    objective = Objective(build_model_with(build_block()))
    other = Objective(build_model_with(build_block()))
    torch.func.functional_call(objective, dict(other.named_parameters()), ()).backward()
    actual = [p.grad for p in other.parameters()]
    assert_close(actual, list(torch.autograd.grad(other(), list(other.parameters()))))


class InplaceNegationModel(nn.Module):
    def forward(self, x):
        return nn.functional.pad(torch.special.log_ndtr(GRID + x.neg_()), (0, 1))


@pytest.mark.parametrize("loss", [AxisTP2Loss(), CMTP2Loss(chunk_size=20)])
def test_inplace_model_does_not_modify_x(loss):
    x = X[:, :1].clone()
    assert loss(InplaceNegationModel(), x) < 1e-14
    assert diagnose_model(InplaceNegationModel(), x).violation_rate == 0
    assert torch.equal(x, X[:, :1])
