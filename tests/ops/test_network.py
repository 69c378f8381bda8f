"""The estimators' kernels against the torch modules, which are their reference."""

import math

import pytest
import torch
from helpers.kernel_calls import disable_kernels, expect_kernels
from torch.testing import assert_close

from cmtp2_ext import tail_dense_thresholds
from cmtp2_ext.estimator import _fitting, _trainer
from cmtp2_ext.nn.kernel_args import compute_member_outputs
from cmtp2_ext.nn.mixture import MixtureNetwork
from cmtp2_ext.nn.transformation import compute_intervals
from cmtp2_ext.ops import network as network_ops

ROW_COUNT = 150
CASES = {
    "default": {"width": 32},
    "mixture": {"width": 21, "component_count": 3, "point_mass_bin": 0},
    "wide with two bins": {"width": 112, "bin_count": 2, "ramps": 1},
    "only categories": {"width": 4, "categories": {4: 3, 0: 1, 1: 2, 2: 0, 3: 5}, "signs": [0] * 5},
}
parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def draw_features():
    """Return a continuous, a discrete, a free and a constant column, and a category's codes."""
    x = torch.randn(ROW_COUNT, 5)
    x[:, 1], x[:, 3], x[:, 4] = x[:, 1].round(), 2, torch.randint(-1, 4, (ROW_COUNT,))
    return x.masked_fill(torch.rand(x.shape) < 0.05, math.nan)


def build_network(signs=(1, -1, 0, 1, 0), bin_count=9, **options):
    y = torch.randn(ROW_COUNT).clamp_min(-1)
    options = {"x": draw_features(), "categories": {4: 3}, "members": 3, "ramps": 6} | options
    network = MixtureNetwork(signs, tail_dense_thresholds(y, bin_count), **options)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return network, y


def build_training_state(case):
    torch.manual_seed(0)
    network, y = build_network(**case)
    positions = compute_intervals(network.head.grid, y, torch.rand(ROW_COUNT) < 0.9, 32).float()
    weight, folds = 2 * torch.rand(ROW_COUNT), torch.randint(4, (ROW_COUNT,))
    data = _trainer.TrainingData(draw_features(), positions, weight, folds, ROW_COUNT)
    return _trainer._TrainingState(network, data, torch.arange(3), _trainer.SMALL)


@parametrize_cases
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("group_count", [1, 3])
def test_outputs_match_reference(variant, monkeypatch, case, dtype, group_count):
    network = build_network(**case)[0].to(dtype)
    x = torch.stack([draw_features() for _ in range(group_count)]).to(dtype)
    x[:, :4] *= torch.tensor([1e30, -1e30, 7, math.inf])[:, None]
    with expect_kernels("network_outputs"):
        actual = compute_member_outputs(network, x)
    disable_kernels(monkeypatch)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-7  # The knots are rounded to float32.
    assert_close(actual, compute_member_outputs(network, x), rtol=tolerance, atol=tolerance)


@parametrize_cases
def test_gradient_matches_reference(variant, monkeypatch, case):
    state, row_indices = build_training_state(case), torch.randint(ROW_COUNT, (137,))
    actual, expected = torch.full((2, len(state.gradient)), math.nan)
    with expect_kernels("network_gradient"):
        network_ops.compute_gradient(row_indices, actual, state.gradient_args)
    disable_kernels(monkeypatch)
    network_ops.compute_gradient(row_indices, expected, state.gradient_args)
    sizes = [view.numel() for view in state.gradient_args.views]
    for part, expected_part in zip(actual.split(sizes), expected.split(sizes), strict=True):
        assert_close(part, expected_part, rtol=0, atol=2e-3 * expected_part.abs().max() + 1e-7)


def test_adam_steps_match_reference(variant, monkeypatch):
    def run_steps():
        state = build_training_state(CASES["default"])
        for gradient in torch.randn(5, len(state.gradient)):
            scalars = torch.tensor([0.01, 0.99, 0.005, 0.3])
            network_ops.run_adam_step(gradient, scalars, state.optimizer)
        return state.optimizer

    with expect_kernels("adam_step"):
        actual = run_steps()
    disable_kernels(monkeypatch)
    assert_close(actual, run_steps())


def test_thread_count_does_not_change_training(variant):
    parameters = []
    for thread_count in (1, 2):
        state = build_training_state(CASES["wide with two bins"])
        torch.set_num_threads(thread_count)
        for _ in range(3):
            state.run_step(torch.arange(ROW_COUNT), torch.tensor([0.01, 0.99, 0.005, 0.3]))
        parameters.append(state.optimizer.parameters)
    assert parameters[0].equal(parameters[1])


def test_output_does_not_depend_on_the_batch(variant):
    network, x = build_network(members=10, width=24)[0].double(), draw_features().double()
    expected = _fitting.compute_output(network, x)
    for size in (1, 7, 65):
        actual = torch.cat([_fitting.compute_output(network, rows) for rows in x.split(size)])
        assert actual.equal(expected)


def test_output_is_monotone_between_adjacent_floats_at_each_knot(variant):
    network = build_network(width=16)[0].double()
    basis = network.basis
    knots = basis.knots[0] / basis.gains[0] + basis.centres[0]
    offsets = torch.arange(-30, 30) * torch.tensor([[2e-16], [1e-8]], dtype=torch.float64)
    values = (knots[:, None] * (1 + offsets.flatten())).flatten().sort().values
    x = torch.ones(len(values), 5, dtype=torch.float64)
    x[:, 0] = values
    location, log_scale = _fitting.compute_output(network, x).diff(dim=0).T
    assert (location >= 0).all() and location.any() and not log_scale.any()
