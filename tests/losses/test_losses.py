"""The values and gradients of the two losses."""

import itertools

import pytest
import torch
from helpers.models import (
    FunctionModel,
    assert_same_value_and_grads,
    build_additive_model,
    build_mlp,
    compute_normal_log_cdf,
    compute_parameter_grads,
)
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, CMTP2Loss, reference

LOSSES = [AxisTP2Loss, CMTP2Loss]


def make_batch(row_count=12, feature_count=3):
    return torch.randn(row_count, feature_count, dtype=torch.float64)


def test_axis_loss_is_the_mean_of_its_sweeps():
    model, x = FunctionModel(build_mlp()), make_batch(40)
    loss = AxisTP2Loss([1, 0, -1], anchors=5, values=4)(model, x)
    (points,) = model.calls
    chain_penalties = []
    for sweeps, feature, sign in zip(points.view(2, 5, 4, 3), (0, 2), (1, -1), strict=True):
        other_features = [f for f in range(3) if f != feature]
        for sweep in sweeps:
            assert len(sweep[:, feature].unique()) == 4
            assert torch.isin(sweep[:, feature], x[:, feature]).all()
            assert (x[:, None, other_features] == sweep[:, other_features]).all((1, 2)).any()
            chain_penalties.append(
                reference.chain_penalty(model.function(sweep), sign * sweep[:, feature])
            )
    expected = torch.stack(chain_penalties).mean()
    assert_same_value_and_grads(loss, expected, model)


def test_sweeps_reach_every_value_and_every_anchor():
    model, x = build_additive_model(1, 1), make_batch(20, 2)
    AxisTP2Loss([1, 0], anchors=400)(model, x)
    assert_close(model.calls[-1].unique(), x.unique())


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
def test_rare_binary_feature_has_full_weight(dtype):
    x = torch.zeros(100, 2, dtype=dtype)
    x[17, 0] = 1
    model = build_additive_model(-1, 1).eval()
    expected = reference.chain_penalty(model(x[16:18]), None)
    assert_close(AxisTP2Loss([1, 0])(model, x), expected)
    assert AxisTP2Loss([0, 1])(model, x) == 0  # a constant feature


@pytest.mark.parametrize("distinct_count", range(2, 11))
def test_loss_is_normalized_by_distinct_pairs(distinct_count):
    model = build_additive_model(-1, 0)
    x = torch.arange(30.0)[:, None].repeat(1, 2) % distinct_count
    loss = AxisTP2Loss([1, 0], anchors=1)(model, x)
    a = model.calls[0][:, 0]
    assert len(a.unique()) == min(distinct_count, 8)
    assert_close(
        loss, reference.chain_penalty(model.eval()(model.calls[0]), a) * 28 / (a[:, None] < a).sum()
    )


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("direction", [None, [1], [-1]])
@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
def test_single_column_equals_chain_penalty(loss, direction, dtype):
    model, x = FunctionModel(build_mlp(1)).eval(), torch.randperm(9)[:, None].to(dtype)
    expected = reference.chain_penalty(model(x), x.double() * (direction or [1])[0])
    assert_close(loss(direction)(model, x), expected)


def test_directions_select_sign_of_constraint():
    model, x = build_additive_model(1, -2, 3), make_batch()
    assert AxisTP2Loss([1, -1, 0])(model, x) == 0
    assert AxisTP2Loss(torch.tensor([1.0, -1.0, 1.0]))(model, x) == 0
    assert AxisTP2Loss([0, 1, 0])(model, x) > 0.01
    assert CMTP2Loss([0, -1, 0])(model, x) < 1e-14
    assert CMTP2Loss([1, -1, 0])(model, x) > 0.01  # additive effects violate the full inequality


@pytest.mark.parametrize("directions", [[1, 1, 1], [1, -1, -1], [-1, 0, 1]])
@pytest.mark.parametrize("chunk_size", [1, 7, 4096])
def test_cmtp2_loss_matches_loop_over_pairs(directions, chunk_size):
    model, x, signs = build_mlp(), make_batch(6), torch.tensor(directions)
    expected = 0
    for first, other in itertools.combinations(x, 2):
        second = torch.where(signs == 0, first, other)
        is_lower = signs * first <= signs * second
        points = torch.stack(
            [first, second, first.where(is_lower, second), second.where(is_lower, first)]
        )
        expected += reference.lattice_penalty(*model(points).split([2, 1, 1])) / 15
    loss = CMTP2Loss(directions, chunk_size=chunk_size)(model, x)
    assert_same_value_and_grads(loss, expected, model)


def test_random_pairs_estimate_all_pairs():
    model, x = build_mlp(), make_batch(5)
    sampled = CMTP2Loss([1, 0, -1], pairs=40_000)(model, x)
    assert_close(sampled, CMTP2Loss([1, 0, -1])(model, x), rtol=0.03, atol=0)


@pytest.mark.parametrize("loss", [AxisTP2Loss([1, 1, 0]), CMTP2Loss([1, 1, 0], pairs=5)])
def test_loss_is_determined_by_seed(loss):
    model, x, values = build_mlp(), make_batch(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        values.append(loss(model, x))
    assert values[0] == values[1] != values[2]


@pytest.mark.parametrize("loss", LOSSES)
def test_joint_cdf_is_penalized_only_in_wrong_direction(loss):
    model = FunctionModel(
        lambda x: (
            compute_normal_log_cdf(x[:, 0])[:, :, None]
            + compute_normal_log_cdf(x[:, 1])[:, None, 1:]
        )
    )
    assert loss([1, 1])(model, make_batch(8, 2)) < 1e-14
    assert loss([1, -1])(model, make_batch(8, 2)) > 0.01


@pytest.mark.parametrize("loss", [*LOSSES, lambda d: CMTP2Loss(d, pairs=4)])
@pytest.mark.parametrize("row_count", [0, 1])
def test_too_few_rows_give_a_differentiable_zero(loss, row_count):
    model = build_mlp()
    value = loss([-1, 0, 1])(model, make_batch(row_count))
    assert value == 0 and not any(grad.any() for grad in compute_parameter_grads(value, model))


@pytest.mark.parametrize("loss", LOSSES)
def test_invalid_argument_raises(loss):
    for directions in ([2], [0, 0], [], 1, "+-", [[1, 1]]):
        with pytest.raises(ValueError, match="directions"):
            loss(directions)
    with pytest.raises(ValueError, match="3 features, but directions was not given"):
        loss()(build_mlp(), make_batch())
    with pytest.raises(TypeError, match=r"nn\.Module"):
        loss()(lambda x: x, make_batch(4, 1))
    with pytest.raises(ValueError, match="x must have shape"):
        loss()(build_mlp(), torch.zeros(4))
    with pytest.raises(ValueError, match="model must map"):
        loss()(FunctionModel(lambda x: x[:, 0]), make_batch(4, 1))
    with pytest.raises(ValueError, match="floored_log"):
        loss()(FunctionModel(lambda x: compute_normal_log_cdf(x[:, 0]).exp()), make_batch(4, 1))
    assert set(loss().state_dict()) <= {"observed_range.bounds"}


@pytest.mark.parametrize("loss", LOSSES)
def test_training_removes_the_violations(loss):
    model, x, loss = build_mlp(2), make_batch(16, 2), loss([1, -1])
    initial_loss = loss(model, x).item()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        loss(model, x).backward()
        optimizer.step()
    assert loss(model, x) < initial_loss / 50
