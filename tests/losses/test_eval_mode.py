"""The losses preserve the model's training state, in eager mode and compiled."""

import copy

import pytest
import torch
from helpers.models import (
    FunctionModel,
    assert_same_value_and_grads,
    build_mlp,
    compute_parameter_grads,
)
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, CMTP2Loss

DIRECTIONS = [1, -1, 0]
LOSSES = [AxisTP2Loss(DIRECTIONS), CMTP2Loss(DIRECTIONS, chunk_size=20)]
X = torch.randn(10, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 2


def get_training_flags(model):
    return [module.training for module in model.modules()]


@pytest.mark.parametrize("loss", LOSSES)
def test_statistics_and_modes_are_unchanged(loss):
    model = build_mlp(extra=nn.BatchNorm1d)
    model[2].eval()
    original = get_training_flags(model), copy.deepcopy(model.state_dict())
    loss(model, X).backward()
    failing_model = nn.Sequential(model, FunctionModel(lambda x: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        loss(failing_model, X)
    assert get_training_flags(model) == original[0]
    assert_close(model.state_dict(), original[1], rtol=0, atol=0)


@pytest.mark.parametrize("loss", LOSSES)
def test_dropout_is_disabled_in_recomputed_chunks(loss):
    model, results = build_mlp(extra=lambda width: nn.Dropout(0.5)), []
    for training in (True, False):
        torch.manual_seed(0)
        value = loss(model.train(training), X)
        results.append((value, compute_parameter_grads(value, model)))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("loss", LOSSES, ids=["axis", "lattice"])
@pytest.mark.parametrize("penalty_first", [True, False])
@pytest.mark.parametrize(
    "compiler", [None, "aot_eager", pytest.param("inductor", marks=pytest.mark.large)]
)
def test_batch_norm_step_matches_separate_backward_passes(loss, penalty_first, compiler):
    """With separate backward passes, no statistic changes between a forward and its backward."""
    model, y = build_mlp(extra=nn.BatchNorm1d), X[:, 0] - 2
    network = model[:-1]
    replica = copy.deepcopy(model)

    def compute_objective(x):
        if penalty_first:
            return 10 * loss(model, x) + model[-1].nll(network(x), y)
        return model[-1].nll(network(x), y) + 10 * loss(model, x)

    torch.compiler.reset()
    torch.manual_seed(1)
    with torch._inductor.config.patch(fallback_random=True):  # the same draws as in eager mode
        (
            torch.compile(compute_objective, fullgraph=True, backend=compiler)
            if compiler
            else compute_objective
        )(X).backward()

    torch.manual_seed(1)
    terms = [lambda: 10 * loss(replica, X), lambda: replica[-1].nll(replica[:-1](X), y)]
    for term in terms if penalty_first else reversed(terms):
        term().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in replica.parameters()])
    assert_close(model.state_dict(), replica.state_dict())
    assert all(get_training_flags(model))


@pytest.mark.large
def test_sweeps_with_inductor_rng_match_eager():
    """With two distinct values and identical anchors, every draw gives the same loss."""
    model, loss = build_mlp(), AxisTP2Loss([1, 0, 0])
    torch.compiler.reset()
    compiled = torch.compile(lambda x: loss(model, x), fullgraph=True, dynamic=True)
    for row_count in (10, 13):
        x = torch.ones(row_count, 3, dtype=torch.float64)
        x[::3, 0] = -1
        actual, expected = compiled(x), loss(model, x)
        assert expected > 0
        assert_same_value_and_grads(actual, expected, model)


@pytest.mark.parametrize("loss", [AxisTP2Loss(DIRECTIONS), CMTP2Loss(DIRECTIONS)])
def test_func_grad_matches_autograd(loss):
    class Objective(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build_mlp(extra=nn.BatchNorm1d)

        def forward(self):
            torch.manual_seed(0)
            return loss(self.model, X)

    objective = Objective()
    actual = torch.func.grad(lambda p: torch.func.functional_call(objective, p, ()))(
        dict(objective.named_parameters())
    )
    assert_close(tuple(actual.values()), compute_parameter_grads(objective(), objective))


@pytest.mark.parametrize("loss", LOSSES)
def test_autocast_approximates_float32_loss(loss):
    model, values = build_mlp().float(), []
    for enabled in (True, False):
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=enabled):
            values.append(loss(model, X.float()))
        values[-1].backward()
    assert_close(*values, rtol=0.1, atol=0)


@pytest.mark.parametrize("route", ["hook", "pre-hook", "forward", "subclass", "child"])
def test_customized_stateless_layer_runs_in_eval_mode(route):
    model, training_flags = build_mlp(), []

    def record_mode(module, *_):
        training_flags.append(module.training)

    class ModeRecorder(nn.Identity):
        def forward(self, x):
            return record_mode(self) or x

    if route == "hook":
        model[1].register_forward_hook(record_mode)
    elif route == "pre-hook":
        model[1].register_forward_pre_hook(record_mode)
    elif route == "forward":
        model[1].forward = lambda x: record_mode(model[1]) or x
    else:
        model[1] = ModeRecorder() if route == "subclass" else nn.Sequential(ModeRecorder())
    LOSSES[0](model, X)
    assert training_flags == [False]


def test_inplace_first_layer_does_not_modify_x():
    x = torch.randn(9, 1).double()
    original = x.clone()
    AxisTP2Loss()(nn.Sequential(nn.ReLU(inplace=True), build_mlp(1)), x)
    assert torch.equal(x, original)
