"""AxisTP2Loss remembers each constrained feature's extremes over its training batches."""

import math

import pytest
import torch
from helpers.models import FunctionModel, build_additive_model, build_mlp, compute_normal_log_cdf
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, chain_penalty
from cmtp2_ext.ops.sweeps import extend_range


def assert_bounds(loss, expected):
    bounds = loss.observed_range.bounds
    assert_close(bounds, torch.tensor(expected, dtype=bounds.dtype), rtol=0, atol=0, equal_nan=True)


def build_trained_loss(dtype=torch.float64):
    loss = AxisTP2Loss([0, 1])
    loss(build_additive_model(1, 1), torch.tensor([[0, -3], [0, 2**24 + 1]], dtype=dtype))
    return loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("column_count", [1, 2])
def test_violation_at_an_earlier_extreme_is_detected(dtype, column_count):
    model = FunctionModel(lambda x: compute_normal_log_cdf(x[:, 0].where(x[:, 0] < 50, 0) / 10))
    x, loss = torch.randint(20, (60, column_count)).to(dtype), AxisTP2Loss({0: 1})
    assert loss(model, x) < 1e-15
    loss(model, torch.full_like(x[:1], 60))
    assert loss(model, x) > 1e-3
    assert torch.isin(model.calls[-1][:, 0], torch.cat([x[:, 0], x.new_tensor([60])])).all()


def test_single_chain_adds_only_the_extremes_that_the_batch_lacks():
    model, x, loss = build_mlp(1), 3 * torch.randn(20, 1).double().sort(0).values, AxisTP2Loss()
    for batch in (x, x[:-1], x[1:-1]):
        assert_close(loss(model, batch), chain_penalty(model(x), x))


def test_repeated_call_gives_the_same_penalty():
    model, x, loss, values = build_mlp(), torch.randn(9, 3).double(), AxisTP2Loss([1, -1, 0]), []
    for _ in range(2):
        torch.manual_seed(0)
        values.append(loss(model, x))
    assert values[0] == values[1] > 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_count", [2, 2500])
def test_range_skips_values_that_are_not_finite(backend, dtype, row_count):
    nan, inf = math.nan, math.inf
    x = torch.full((4, row_count), nan, dtype=dtype).T
    x[0], x[-1] = torch.tensor([inf, 1, -inf, 5]), torch.tensor([-2, 7, nan, 6])
    bounds = torch.tensor([[4, 9], [nan, nan], [0, 3], [-inf, 8]], dtype=dtype)
    actual = backend.call(extend_range, x, bounds, torch.tensor([3, 2, 1, 0]))
    expected = torch.tensor([[4, 9], [nan, nan], [0, 7], [-2, 8]], dtype=dtype)
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_only_a_training_step_is_recorded():
    model, x, loss = build_additive_model(1, 1), torch.full((3, 2), -9.0), build_trained_loss()
    with torch.no_grad():
        loss(model, x)
    loss(model, x.clone().requires_grad_())
    torch.func.vmap(lambda x: loss(model, x), randomness="same")(x[None])
    loss.eval()(model, x)
    assert model.calls[-1][:, 1].max() == 2**24
    assert_bounds(loss, [[-3, 2**24 + 1]])


@pytest.mark.large
def test_compiled_loss_records_the_range():
    torch.compiler.reset()
    model, loss = build_mlp(), AxisTP2Loss([1, 0, 0]).double()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    for value in (1, -2, 0):
        compiled(model, torch.full((4, 3), value).double())
    assert_bounds(loss, [[-2, 1]])


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_range_is_exact_after_a_cast_and_a_load(dtype):
    state = build_trained_loss(dtype).half().state_dict()
    assert list(state) == ["observed_range.bounds"]
    (loss := AxisTP2Loss([0, 1])).load_state_dict(state)
    loss(build_additive_model(1, 1), torch.zeros(2, 2, dtype=dtype))
    assert loss.observed_range.bounds.dtype == dtype
    assert_bounds(loss, [[-3, 2**24 + 1]])


def test_state_dict_without_a_range_loads():
    parent = nn.ModuleDict({"layer": nn.Linear(1, 1, bias=False), "loss": build_trained_loss()})
    parent.load_state_dict({"layer.weight": torch.ones(1, 1)})
    assert_bounds(parent["loss"], [[math.nan, math.nan]])
