"""The losses check the shape, the size and the values of the model's output."""

import pytest
import torch
import torch.nn.functional as F
from helpers.models import (
    FunctionModel,
    build_additive_model,
    build_diagnosis_loss,
    compute_normal_log_cdf,
)
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, CMTP2Loss, reference
from cmtp2_ext.losses.output_validation import validate_log_cdf_output

LOSSES = [AxisTP2Loss, CMTP2Loss]


def compute_horizon_log_cdfs(x):
    return compute_normal_log_cdf(
        x[:, :1] * torch.tensor([1.0, 2, 0.5]) + torch.tensor([0, 1.0, -1])
    )


@pytest.mark.parametrize("loss", [*LOSSES, build_diagnosis_loss])
@pytest.mark.parametrize("column_count", [1, 2])
def test_separate_cdfs_need_grid_dims_and_are_averaged(loss, column_count):
    x = torch.randn(8, column_count)
    assert loss({0: 1}, grid_dims=1)(FunctionModel(compute_horizon_log_cdfs), x) < 1e-14
    for output_fn in (
        compute_horizon_log_cdfs,
        lambda x: compute_horizon_log_cdfs(x) - 0.02,
        lambda x: compute_horizon_log_cdfs(x).mT,
    ):
        with pytest.raises(ValueError, match=r"grid_dims=1.*grid_dims=2"):
            loss({0: 1})(FunctionModel(output_fn), x)

    def compute_loss(output_fn, **options):
        torch.manual_seed(0)
        return float(loss({0: -1}, **options)(FunctionModel(output_fn), x))

    horizon_losses = [
        compute_loss(lambda x, h=h: compute_horizon_log_cdfs(x)[:, h]) for h in range(3)
    ]
    assert compute_loss(compute_horizon_log_cdfs, grid_dims=1) == pytest.approx(
        sum(horizon_losses) / 3
    )


def test_joint_cdf_with_rare_outcome_is_accepted():
    model = FunctionModel(lambda x: torch.tensor([[-0.02], [0]]) + compute_normal_log_cdf(x))
    assert AxisTP2Loss()(model, torch.randn(8, 1)) < 1e-14


def compute_log_pmf(x):
    return compute_normal_log_cdf(x[:, 0]).exp().diff(prepend=torch.zeros_like(x[:, :1])).log()


INVALID_OUTPUTS = {
    r"shape \[\d+, 1\].*F.pad": lambda x: F.logsigmoid(x[:, :1] + 9),
    "likelihood_ratio": compute_log_pmf,
    'order="hazard"': lambda x: (-compute_normal_log_cdf(x[:, 0]).expm1()).log(),
    "F.pad": lambda x: compute_normal_log_cdf(x[:, 0])[:, :2],
    "within 0.05, got -0.06": lambda x: compute_normal_log_cdf(x[:, 0]) - 0.06,
    "floored_log": lambda x: compute_normal_log_cdf(x[:, 0]).exp(),
}


@pytest.mark.parametrize("loss", [*LOSSES, build_diagnosis_loss])
@pytest.mark.parametrize("message", INVALID_OUTPUTS)
def test_invalid_output_raises_with_suggested_fix(loss, message):
    with pytest.raises(ValueError, match=message):
        loss([1, 0])(FunctionModel(INVALID_OUTPUTS[message]), torch.randn(8, 2))


@pytest.mark.parametrize("loss", LOSSES)
def test_last_column_within_tolerance_is_accepted(loss):
    x, model = torch.randn(8, 1), FunctionModel(lambda x: compute_normal_log_cdf(-x[:, 0]) - 0.04)
    assert_close(loss()(model, x), reference.chain_penalty(model.eval()(x), x))


class AcceleratorTensor(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize(
    ("output_fn", "is_invalid"),
    [
        (compute_log_pmf, True),
        (compute_horizon_log_cdfs, True),
        (lambda x: compute_normal_log_cdf(x[:, 0]), False),
    ],
)
def test_invalid_cdf_returns_nan_on_accelerator(output_fn, is_invalid):
    x = torch.randn(8, 1).double()
    factor = validate_log_cdf_output(output_fn(x).as_subclass(AcceleratorTensor), None)
    assert factor.isnan() if is_invalid else factor == 1


def build_zero_model(*grid):
    return FunctionModel(lambda x: x.new_zeros(()).expand(len(x), *grid))


@pytest.mark.parametrize(
    ("loss", "row_count", "grid"),
    [
        (AxisTP2Loss(), 2**20 + 1, (4,)),
        (AxisTP2Loss(), 2**20, (4096,)),
        (AxisTP2Loss(), 20_000, (2, 2)),
        (AxisTP2Loss(), 1000, (4097,)),
        (AxisTP2Loss(span={0: (0, 1)}, anchors=1000), 10, (100, 100)),
        (CMTP2Loss(), 20_000, (4,)),
        (CMTP2Loss(), 100, (4097,)),
        (build_diagnosis_loss(), 2**20 + 1, (4,)),
        (build_diagnosis_loss(span={0: (0, 1)}), 100, (4097,)),
    ],
)
def test_size_limit_raises_before_forward(loss, row_count, grid):
    model = build_zero_model(*grid)
    with pytest.raises(ValueError, match="past the limit"):
        loss(model, torch.rand(row_count, 1))
    assert sum(map(len, model.calls)) <= 2


def test_output_shape_is_probed_once_per_model():
    model, loss, x = build_additive_model(1), AxisTP2Loss(), torch.randn(600, 1)
    loss(model, x), loss(model, x)
    assert list(map(len, model.calls)) == [2, 602, 602]  # with the two extremes
