"""The values that the sweeps of AxisTP2Loss sample."""

import math
import re
from unittest import mock

import pytest
import torch
from helpers.models import FunctionModel, build_additive_model, compute_normal_log_cdf
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss
from cmtp2_ext._data.directions import Directions
from cmtp2_ext.backends.reference import sweeps as reference_sweeps
from cmtp2_ext.backends.reference.sweeps import compute_pool
from cmtp2_ext.losses.sampling import SweepSampler


def sample_sweeps(column, anchor_count=8, value_count=8, span=None):
    x = torch.stack([column, torch.arange(len(column)).to(column.dtype)], 1)
    sweeps = SweepSampler(Directions([1, 0]), anchor_count, value_count, span)(x)
    return sweeps.points[:, 0].view(anchor_count, value_count), sweeps


@given(
    st.lists(st.integers(-1, 40), min_size=1, max_size=80), st.integers(1, 9), st.integers(2, 12)
)
def test_sweeps_ascend_with_minimal_repetition(numbers, anchor_count, value_count):
    column = torch.tensor([3, 3, 3, *numbers]).double()
    column[column < 0] = math.nan
    present_values = column[~column.isnan()].unique()
    swept_values, sweeps = sample_sweeps(column, anchor_count, value_count)
    assert torch.isin(swept_values, present_values).all()
    assert_close(swept_values.diff().sign(), sweeps.a.diff().sign().double())
    for sweep in swept_values:
        assert (
            len(sweep.unique()) == min(len(present_values), value_count)
            and (sweep.diff() >= 0).all()
        )
        pair_count = max((sweep[:, None] < sweep).sum().item(), 1)
        expected = math.comb(len(sweep), 2) / pair_count / len(sweeps.a)
        assert sweeps.weights.tolist() == pytest.approx([expected] * len(sweeps.a))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_every_step_reaches_the_extremes(dtype):
    column = (torch.randn(1000) * 100).to(dtype)
    for _ in range(10):
        swept_values, _ = sample_sweeps(column)
        assert swept_values.min() == column.min() and swept_values.max() == column.max()


def assert_kernel_matches_reference(sampler, x, backend):
    x, results = x.to(backend.device), []
    with mock.patch.object(reference_sweeps, "compute_pool", wraps=compute_pool) as spy:
        for name in (backend.name, "reference"):
            torch.manual_seed(1)
            results.append(sampler(x, name))
    assert spy.call_count == 1  # Only the second call ran the reference.
    assert_close(*results, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernel_matches_reference(dtype, kernel_backend, monkeypatch):
    if not kernel_backend.supports_large_inputs:  # The interpreter sorts slowly.
        monkeypatch.setattr("cmtp2_ext.backends.triton.sweeps.MIN_BLOCK", 16)
    for seed in range(60 if kernel_backend.supports_large_inputs else 6):
        torch.manual_seed(seed)
        row_count, anchor_count, value_count = (
            int(torch.randint(2, maximum, ())) for maximum in (90, 12, 12)
        )
        x = (torch.randn(4, row_count, dtype=dtype) * 4 ** torch.rand(4, 1).mul(4).sub(1)).round().T
        x[torch.rand(row_count, 4) < seed % 3 / 3] = math.nan
        span = {3: (-3, 50)} if seed % 2 else None
        sampler = SweepSampler(Directions([1, 0, -1, 1]), anchor_count, value_count, span)
        assert_kernel_matches_reference(sampler, x, kernel_backend)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_count", [1, 5000])
def test_triton_kernel_handles_long_pools_and_wide_rows(backend, dtype, row_count):
    x = torch.randn(row_count, 40).relu().to(dtype)
    x[:, 20], x[::3, 39] = math.nan, math.inf
    sampler = SweepSampler(Directions({0: 1, 20: 1, 39: -1}), 9, 8)
    assert_kernel_matches_reference(sampler, x, backend)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(("span", "launch_count"), [(None, 5), ({0: (0, 1), 1: (0, 2)}, 8)])
def test_sweeps_take_few_launches(backend, span, launch_count, monkeypatch):
    launches = []
    monkeypatch.setattr(
        "cmtp2_ext.backends.triton.sweeps.launch", lambda *_, **__: launches.append("kernel")
    )
    loss = AxisTP2Loss([1, -1, 0], span=span, backend="triton")
    x = torch.randn(256, 3, device=backend.device)
    loss._sample_sweeps(x)
    launches.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        loss._sample_sweeps(x)
    operators = [event.name for event in profiler.events() if event.cpu_parent is None]
    launches += [name for name in operators if re.match("aten::(?!.*empty|split|detach)", name)]
    assert len(launches) == launch_count, launches


def test_smallest_sweep_is_random():
    assert len({sample_sweeps(torch.arange(100.0), 1, 2)[0].sum().item() for _ in range(10)}) > 5


@pytest.mark.parametrize(
    ("point_mass", "row_count"), [(0, 60), (1, 10), (100, 10), (198, 10), (199, 60)]
)
def test_every_step_crosses_both_sides_of_point_mass(point_mass, row_count):
    column = torch.arange(200.0)
    column[torch.arange(2, 198)[column[2:198] != point_mass][10:][: row_count - 1]] = point_mass
    distinct_values = column.unique().tolist()
    index = distinct_values.index(point_mass)
    expected = {
        tuple(distinct_values[i : i + 2])
        for i in (index - 1, index)
        if 0 <= i < len(distinct_values) - 1
    }
    for _ in range(20):
        swept_values = sample_sweeps(column)[0]
        assert expected <= set(map(tuple, swept_values.unfold(1, 2, 1).flatten(0, 1).tolist()))


def test_violation_at_point_mass_is_detected_in_every_step():
    for _ in range(20):
        x = torch.rand(128, 2, dtype=torch.float64)
        x[:38, 0] = 0
        zero_location = (
            x[38:, 0].sort().values[:2].mean()
        )  # above the next value, below the one after
        model = FunctionModel(
            lambda x, zero_location=zero_location: compute_normal_log_cdf(
                x[:, 0].where(x[:, 0] > 0, zero_location)
            )
        )
        assert AxisTP2Loss([1, 0])(model, x) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_sweeps_cover_span_and_data(dtype):
    swept_values, _ = sample_sweeps(torch.arange(40).to(dtype), span={0: (100, 200.5)})
    assert swept_values.min() == 0 and swept_values.max() == torch.tensor(200.5).to(dtype)
    assert not ((swept_values > 39) & (swept_values < 100)).any()
    assert (
        len(swept_values[(swept_values > 100) & (swept_values < 200)].unique())
        > 10
        < len(swept_values[swept_values < 40].unique())
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_span_does_not_affect_other_features(dtype):
    x = torch.randint(9, (30, 2)).to(dtype)
    points = SweepSampler(Directions([1, -1], ["a", "b"]), 8, 8, {"b": (-5, 20)})(x).points.view(
        2, -1, 2
    )
    assert torch.isin(points[0], x).all() and points[1, ..., 1].aminmax() == (-5, 20)


@pytest.mark.parametrize("shape", [(30, 1), (30, 2), (1, 2)])
def test_violation_outside_data_range_needs_span(shape):
    model = FunctionModel(lambda x: compute_normal_log_cdf(-(x[:, 0] - 2).abs()))
    x = torch.rand(shape)
    assert AxisTP2Loss({0: 1})(model, x) < 1e-15
    assert AxisTP2Loss({0: 1}, span={0: (0, 5)})(model, x) > 0.01


def test_invalid_span_raises():
    for span, message in [
        ({0: (1, 0)}, "low < high"),
        ({0: (0, math.inf)}, "finite"),
        ({0: 3}, "two finite numbers"),
        ({1: (0, 1)}, "which is free"),
        ({"area": (0, 1)}, "span names 'area'"),
        ((0, 1), "must map"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            AxisTP2Loss([1, 0], span=span)
    with pytest.raises(ValueError, match="cannot hold"):
        AxisTP2Loss([1, 0], span={0: (-1, 9)})(build_additive_model(1, 1), torch.ones(4, 2).byte())


def test_gradient_for_x_passes_gradcheck():
    def compute_loss(x):
        torch.manual_seed(0)
        return AxisTP2Loss([1, 0])(build_additive_model(-1, 1), x)

    assert torch.autograd.gradcheck(compute_loss, torch.randn(5, 2).double().requires_grad_())
