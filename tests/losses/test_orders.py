"""Each order against its definition, and on families that distinguish the four."""

import itertools
import math

import pytest
import torch
from helpers.models import FunctionModel, assert_same_value_and_grads, build_mlp
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, NormalHead, floored_log, log_cumulative_softmax
from cmtp2_ext.losses.orders import ORDERS


def compute_penalty_by_definition(order, log_cdf, a):
    cdf = log_cdf.exp()
    cdf_left = torch.cat([torch.zeros_like(cdf[:, :1]), cdf[:, :-1]], 1)
    log_kernel = {"hazard": 1 - cdf_left, "likelihood_ratio": cdf - cdf_left}.get(order, cdf).log()
    column_count, total = log_kernel.shape[1], 0
    for i, j in itertools.permutations(range(len(a)), 2):
        if a[i] < a[j] and order == "stochastic":
            total += (log_kernel[j] - log_kernel[i]).relu().mean()
        elif a[i] < a[j]:
            for l, k in itertools.combinations(range(column_count), 2):
                total += (
                    log_kernel[i, k] + log_kernel[j, l] - log_kernel[i, l] - log_kernel[j, k]
                ).relu() / column_count**2
    return total / math.comb(len(a), 2)


def compute_order_loss(order, log_cdf):
    model = FunctionModel(lambda x: log_cdf[x[:, 0].long()])
    return AxisTP2Loss(order=order)(model, torch.arange(len(log_cdf))[:, None])


@pytest.mark.parametrize("order", ORDERS)
def test_chain_matches_definition(order):
    model, x = build_mlp(1), torch.tensor([[0.5], [-1], [2], [0.5], [-3], [1]]).double()
    for sign in (1, -1):
        loss = AxisTP2Loss([sign], order=order)(model, x)
        expected = compute_penalty_by_definition(order, model(x), sign * x[:, 0])
        assert_same_value_and_grads(loss, expected, model)


@pytest.mark.parametrize("order", ORDERS)
def test_sweeps_of_separate_cdfs_match_definition(order):
    first_model, second_model = build_mlp(2), build_mlp(2)
    model = FunctionModel(lambda x: torch.stack([first_model(x), second_model(x)], 1))
    loss = AxisTP2Loss([1, -1], order=order, grid_dims=1, anchors=2, values=3)
    value = loss(model, torch.randn(20, 2))
    expected = [
        compute_penalty_by_definition(order, submodel(sweep), sign * sweep[:, feature])
        for feature, sign in enumerate([1, -1])
        for sweep in model.calls[0].double().view(2, 2, 3, 2)[feature]
        for submodel in (first_model, second_model)
    ]
    assert_close(value, torch.stack(expected).mean())


@pytest.mark.parametrize(
    ("low", "high", "satisfied_orders"),
    [
        ([4, 3, 2, 1], [1, 2, 3, 4], set(ORDERS)),
        ([6, 1, 2, 1], [1, 2, 1, 6], {"reverse_hazard", "hazard", "stochastic"}),
        ([4, 4, 1, 1], [1, 2, 5, 2], {"reverse_hazard", "stochastic"}),
        ([2, 5, 2, 1], [1, 1, 4, 4], {"hazard", "stochastic"}),
        ([3, 5, 1, 1], [2, 1, 5, 2], {"stochastic"}),
        ([1, 2, 3, 4], [4, 3, 2, 1], set()),
    ],
)
def test_loss_is_zero_exactly_for_satisfied_orders(low, high, satisfied_orders):
    log_cdf = (torch.tensor([low, high]).double().cumsum(1) / 10).log()
    assert {
        order for order in ORDERS if compute_order_loss(order, log_cdf) < 1e-12
    } == satisfied_orders


@pytest.mark.parametrize("order", ["hazard", "likelihood_ratio"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", ["exact", "summed", "floored"])
def test_rounding_causes_no_spurious_violation(order, dtype, form):
    """An exponential family satisfies every order. Its smallest masses are lost to rounding."""
    slope = torch.linspace(-0.5, 0.5, 12, dtype=dtype, requires_grad=True)
    b = torch.linspace(0, 12, 40, dtype=dtype)
    logits = slope[:, None] * b - b**2 / 2 - 12 * (b == b[3]) - 200 * (b == b[6])
    cdf = logits.softmax(1).cumsum(1)
    log_cdf = {
        "exact": log_cumulative_softmax(logits),
        "summed": cdf.log(),
        "floored": floored_log(cdf),
    }[form]
    loss = compute_order_loss(order, log_cdf)
    assert loss < 1e-7 and torch.autograd.grad(loss, slope, retain_graph=True)[0].isfinite().all()
    assert 0.01 < compute_order_loss(order, log_cdf.flip(0)) < 10


@pytest.mark.parametrize("order", ORDERS)
def test_far_tails_give_finite_gradients(order):
    output = torch.linspace(-150, 150, 31)[:, None].mul(torch.tensor([1, 0])).requires_grad_()
    log_cdf = NormalHead(torch.linspace(-20, 20, 41))(output)
    assert compute_order_loss(order, log_cdf) < 1e-7
    reversed_loss = compute_order_loss(order, log_cdf.flip(0))
    assert reversed_loss > 0 and torch.autograd.grad(reversed_loss, output)[0].isfinite().all()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("empty_logit", [-math.inf, -1e9])
def test_empty_bins_add_zero_and_nan_propagates(order, empty_logit):
    logits = torch.tensor([[0, 0, 0, empty_logit], [empty_logit, 0, 1, 2]], requires_grad=True)
    loss = compute_order_loss(order, log_cumulative_softmax(logits))
    assert loss == 0 and not torch.autograd.grad(loss, logits)[0].any()
    assert compute_order_loss(order, torch.tensor([[-1, math.nan, 0], [-2, -1, 0]])).isnan()


def test_invalid_order_raises():
    with pytest.raises(ValueError, match="order must be one of"):
        AxisTP2Loss(order="survival")
    with pytest.raises(ValueError, match="needs one grid axis"):
        compute_order_loss("hazard", torch.zeros(4, 2, 3))
