"""balance_losses gives the gradient of task + weight * penalty, alone and with torch's features."""

import copy
import functools
import math
import weakref

import pytest
import torch
from helpers.balancing import assert_grads_close, compute_balanced_grads, compute_losses
from helpers.models import IndirectCallModule, build_block, build_mlp, build_model_with
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, balance_losses, chain_penalty

X = torch.randn(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def compute_expected_grads(model, x=X, **options):
    model = copy.deepcopy(model)
    return compute_balanced_grads(*compute_losses(model, x), list(model.parameters()), **options)


def compute_balanced_loss(model, x=X, **options):
    return balance_losses(*compute_losses(model, x), model.parameters(), **options)


@pytest.mark.parametrize("ratio", [1, 0.25, 0])
def test_weighted_penalty_has_ratio_times_the_task_norm(ratio):
    model, weights = build_mlp(), []
    parameters = list(model.parameters())
    task_loss, penalty = compute_losses(model, X)
    loss = balance_losses(task_loss, penalty, parameters, ratio, weight_hook=weights.append)
    loss.backward()
    assert loss == task_loss and len(weights) == 1 and not weights[0].requires_grad

    task_loss, penalty = compute_losses(model, X)
    task_grads = torch.autograd.grad(task_loss, parameters)
    penalty_grads = torch.autograd.grad(weights[0] * penalty, parameters)
    assert_grads_close(model, list(map(torch.add, task_grads, penalty_grads)))
    task_norm, penalty_norm = map(nn.utils.get_total_norm, (task_grads, penalty_grads))
    assert penalty_norm / task_norm == pytest.approx(ratio)


@pytest.mark.parametrize("factor", [1e8, -2, 0])
@pytest.mark.parametrize("is_inside", [True, False])
def test_gradient_is_proportional_to_a_factor_on_the_loss(factor, is_inside):
    model, inner_factor = build_mlp(), abs(factor) if is_inside else 1
    outer_factor = 1 if is_inside else factor
    expected = [inner_factor * outer_factor * grad for grad in compute_expected_grads(model)]
    task_loss, penalty = compute_losses(model, X)
    loss = balance_losses(inner_factor * task_loss, penalty, model.parameters())
    loss *= outer_factor
    loss.backward()
    assert_grads_close(model, expected)


def test_gradients_accumulate_over_micro_batches():
    model = build_mlp()
    first, second = (compute_expected_grads(model, x) for x in X.chunk(2))
    for x in X.chunk(2):
        (compute_balanced_loss(model, x) / 2).backward()
    assert_grads_close(model, [(a + b) / 2 for a, b in zip(first, second, strict=True)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_constant", [True, False])
def test_zero_penalty_leaves_the_task_gradient(dtype, is_constant):
    parameter = torch.ones(3, dtype=dtype, requires_grad=True)
    penalty = torch.zeros(()) if is_constant else (-parameter).relu().sum()
    balance_losses(parameter.square().sum(), penalty, parameter).backward()
    assert parameter.grad.tolist() == [2, 2, 2]


def test_penalty_gradient_below_the_floor_is_not_normalized():
    parameter = torch.ones(2, requires_grad=True)
    (8 * balance_losses(parameter[0], 1e-9 * parameter[1], parameter)).backward()
    assert parameter.grad.tolist() == pytest.approx([8, 8e-3])


def test_half_precision_norm_does_not_overflow():
    parameter = torch.zeros(2, 10_000, dtype=torch.float16, requires_grad=True)
    balance_losses(1024 * parameter[0].sum(), parameter[1].sum(), parameter).backward()
    assert (parameter.grad == 1024).all()


def test_penalty_that_is_not_finite_gives_nan():
    parameter = torch.ones((), requires_grad=True)
    for value in (math.nan, math.inf):
        loss = balance_losses(2 * parameter, value * parameter, parameter)
        assert loss.isnan() and torch.autograd.grad(loss, parameter)[0].isnan()


def test_frozen_and_unused_parameters_get_no_gradient():
    model, unused = build_mlp(), nn.Parameter(torch.ones(2))
    model[0].requires_grad_(False)
    trained = list(model[3].parameters())
    expected = compute_balanced_grads(*compute_losses(model, X), trained)
    balance_losses(*compute_losses(model, X), [*model.parameters(), unused]).backward()
    assert_grads_close(model, [None, None, *expected])
    assert unused.grad is None


def test_tensors_outside_parameters_get_the_same_weight():
    listed, task_only, penalty_only = (torch.ones((), requires_grad=True) for _ in range(3))
    balance_losses(6 * listed + 5 * task_only, 2 * listed + penalty_only, [listed]).backward()
    assert_close(
        [x.grad.item() for x in (listed, task_only, penalty_only)],
        [12.0, 5.0, 3.0],
        atol=1e-5,
        rtol=0,
    )


@pytest.mark.parametrize("penalty_uses_embedding", [True, False])
def test_sparse_gradient_stays_sparse(penalty_uses_embedding):
    grads, indices = [], torch.tensor([0, 2, 2])
    for sparse in (True, False):
        torch.manual_seed(0)
        embedding, scale = nn.Embedding(5, 2, sparse=sparse), torch.ones((), requires_grad=True)
        penalty = scale * (embedding(indices + 1).square().sum() if penalty_uses_embedding else 3)
        task_loss = scale * embedding(indices).sum()
        balance_losses(task_loss, penalty, [embedding.weight, scale]).backward()
        assert embedding.weight.grad.is_sparse == sparse
        grads.append((embedding.weight.grad.to_dense(), scale.grad))
    assert_close(*grads)


def test_losses_may_share_a_graph():
    def compute_shared_losses(model):
        log_cdf = model(X)
        return -log_cdf[:, 1].mean(), chain_penalty(log_cdf, X[:, 0])

    model = build_mlp()
    expected = compute_balanced_grads(*compute_shared_losses(model), list(model.parameters()))
    balance_losses(*compute_shared_losses(model), model.parameters()).backward()
    assert_grads_close(model, expected)


@pytest.mark.parametrize("shared_index", [0, 1])
def test_term_outside_may_share_a_graph(shared_index):
    model = build_mlp()
    parameters, losses = list(model.parameters()), compute_losses(model, X)
    outer_grads = torch.autograd.grad(losses[shared_index].exp(), parameters, retain_graph=True)
    expected = list(map(torch.add, compute_expected_grads(model), outer_grads))
    (losses[shared_index].exp() + balance_losses(*losses, parameters)).backward()
    assert_grads_close(model, expected)


def test_two_penalties_nest():
    parameter = torch.ones(3, dtype=torch.float64, requires_grad=True)
    inner = balance_losses(2 * parameter[0], parameter[1], parameter)
    balance_losses(inner, 7 * parameter[2], parameter).backward()
    assert parameter.grad.tolist() == pytest.approx([2, 2, 8**0.5], rel=1e-5)


@pytest.mark.parametrize("retain_graph", [True, False])
def test_backward_frees_the_activations_unless_retained(retain_graph):
    model, activations = build_mlp(), []

    def pack(tensor):
        activations.append(weakref.ref(tensor := tensor.detach()))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        loss = compute_balanced_loss(model)
    loss.backward(retain_graph=retain_graph)
    assert {reference() is not None for reference in activations} == {retain_graph}


def test_second_derivative_treats_the_weight_as_constant():
    parameter = torch.ones((), dtype=torch.float64, requires_grad=True)
    loss = balance_losses(3 * parameter**2, parameter**3, parameter)
    (grad,) = torch.autograd.grad(loss, parameter, create_graph=True)
    assert torch.autograd.grad(grad, parameter)[0].item() == pytest.approx(6 + 2 * 6)


def test_parameter_hook_runs_once():
    model = build_mlp()
    expected = compute_expected_grads(model)
    model[0].weight.register_hook(lambda grad: grad / 2)
    compute_balanced_loss(model).backward()
    assert_grads_close(model, [expected[0] / 2, *expected[1:]])


def test_validation_step_returns_the_task_loss():
    with torch.inference_mode():
        assert compute_balanced_loss(model := build_mlp()) == compute_losses(model, X)[0]


def run_scaled_step(model, init_scale, factor=1.0):
    """Take one step under float16 autocast, and return the scaler."""
    scaler, optimizer = torch.amp.GradScaler("cpu", init_scale), torch.optim.SGD(model.parameters())
    with torch.autocast("cpu", torch.float16):
        task_loss, penalty = compute_losses(model, X.float())
        loss = balance_losses(factor * task_loss, penalty, model.parameters())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    return scaler


def test_grad_scaler_prevents_underflow():
    model = build_mlp().float()
    expected = compute_expected_grads(model, X.float())
    run_scaled_step(model, 2.0**20, factor=1e-7)  # Unscaled, float16 would round these to 0.
    assert_close([1e7 * p.grad for p in model.parameters()], expected, atol=0.02, rtol=0)


def test_grad_scaler_skips_a_step_that_overflows():
    model = build_mlp().float()
    original = copy.deepcopy(model.state_dict())
    assert run_scaled_step(model, 2.0**40).get_scale() == 2.0**39
    assert_close(model.state_dict(), original, rtol=0, atol=0)


def test_checkpointed_model_matches_plain_model():
    inner = build_block()
    expected = compute_expected_grads(build_model_with(inner))
    model = build_model_with(IndirectCallModule(inner, reentrant=False))
    compute_balanced_loss(model).backward()
    assert_grads_close(model, expected)


def test_reentrant_checkpoint_raises_before_any_gradient_is_set():
    model = build_model_with(IndirectCallModule(build_block(), reentrant=True))
    with pytest.raises(RuntimeError, match="use_reentrant"):
        compute_balanced_loss(model).backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)]
)
@pytest.mark.parametrize("scope", ["model", pytest.param("step", marks=pytest.mark.large)])
def test_compiled_step_matches_eager(backend, scope):
    def run_step(model, compiled_model):
        task_loss = -compiled_model(X)[:, 1].mean()
        balance_losses(task_loss, penalty(compiled_model, X), model.parameters()).backward()

    torch.compiler.reset()
    model, penalty = build_mlp(), AxisTP2Loss([1, -1, 0])
    for _ in range(2):
        torch.manual_seed(0)
        task_loss = -model(X)[:, 1].mean()
        expected = compute_balanced_grads(task_loss, penalty(model, X), list(model.parameters()))
        model.zero_grad()
        torch.manual_seed(0)
        if scope == "model":
            run_step(model, torch.compile(model, backend=backend))
        else:
            options = {"options": {"fallback_random": True}} if backend == "inductor" else {}
            torch.compile(run_step, backend=backend, **options)(model, model)
        assert_grads_close(model, expected)


def test_invalid_arguments_raise():
    parameter = torch.ones(2, requires_grad=True)
    loss, model = parameter.sum(), nn.Linear(1, 1)
    for args, error, message in [
        ((parameter, loss, [parameter]), ValueError, r"task_loss must be a scalar.*\[2\]"),
        ((loss, 0.0, [parameter]), TypeError, "penalty must be a torch.Tensor"),
        ((loss.detach(), loss, [parameter]), ValueError, "task_loss does not require"),
        ((loss, loss, iter([])), ValueError, "any of the 0 tensors"),
        ((loss, loss, model.parameters()), ValueError, "any of the 2 tensors"),
        ((loss, loss, model), TypeError, "got Linear; pass model.parameters"),
        ((loss, loss, model.named_parameters()), TypeError, "got tuple"),
        ((loss, loss, [parameter], -1), ValueError, "ratio must be finite"),
        ((loss, loss, [parameter], math.nan), ValueError, "ratio must be finite"),
        ((loss, loss, [parameter], "1"), TypeError, "ratio must be a number"),
    ]:
        with pytest.raises(error, match=message):
            balance_losses(*args)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.func.grad(lambda x: balance_losses(x.sum(), x.prod(), [x]))(torch.ones(2))


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*logging interval")
def test_lightning_accumulates_and_logs_the_weight(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_mlp()

        def training_step(self, x):
            log_weight = functools.partial(self.log, "weight")
            return compute_balanced_loss(self.model, x, weight_hook=log_weight)

        def validation_step(self, x):
            self.log("validation_loss", compute_balanced_loss(self.model, x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    module, batches = Module(), torch.utils.data.DataLoader(X, 6)
    grads = zip(*(compute_expected_grads(module.model, x) for x in batches), strict=True)
    expected = [p - (a + b) / 2 for p, (a, b) in zip(module.parameters(), grads, strict=True)]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(module, batches, batches)
    assert_close(list(module.parameters()), expected)
    assert trainer.callback_metrics["weight"] > 0 < trainer.callback_metrics["validation_loss"]
