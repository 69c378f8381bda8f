"""What a grid reads from the targets."""

import math

import numpy as np
import pytest
import torch
from helpers.targets import KINDS, draw_targets, fit_marginal, get_grid, make_midpoints
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtp2_ext import Binned, Grid, metrics, tail_dense_thresholds
from cmtp2_ext.distributions.sorted_targets import SortedTargets


def count_bins(y, size):
    grid = tail_dense_thresholds(y, size).thresholds
    assert grid[-1] == math.inf and (grid.diff() > 0).all()
    return torch.bucketize(y, grid).bincount(minlength=len(grid))


def test_the_grid_is_dense_in_the_tails():
    expected = (1 - torch.cos(torch.arange(33) * math.pi / 32)).diff() / 2
    assert_close(count_bins(torch.randn(10_000).double(), 32) / 10_000, expected, rtol=0, atol=2e-4)


def test_a_spike_draws_no_thresholds_from_the_other_targets():
    y = torch.cat([-torch.rand(5000), torch.zeros(30_000), torch.rand(5000)]).double()
    cuts = count_bins(y, 12).cumsum(0)[:-1]
    levels = torch.where(cuts > 5000, cuts - 30_000, cuts) / 10_000
    expected = (1 - torch.cos(torch.arange(1, 10) * math.pi / 10)) / 2
    assert_close(
        levels[levels.sub(0.5).abs() > 0.01],
        expected[expected.sub(0.5).abs() > 0.01],
        rtol=0,
        atol=2e-4,
    )


@pytest.mark.parametrize(
    ("y", "bins"),
    [
        (torch.arange(33.0), 32),
        (torch.arange(1000) % 5, 5),
        ((torch.arange(1000.0) - 900).relu(), 32),
        (torch.tensor([1.0, 1 + 2**-23, 1 + 2**-22]), 3),
        (torch.arange(10) + 2**30, 10),
        (torch.tensor([0.25, 0.5]).half(), 2),
    ],
)
def test_no_bin_is_empty(y, bins):
    counts = count_bins(y, 32)
    assert len(counts) == bins and counts.all()


@settings(max_examples=150)
@given(
    counts=st.lists(st.sampled_from([1, 1, 1, 2, 3, 40]), min_size=2, max_size=25),
    size=st.integers(2, 20),
    unit=st.sampled_from([1.0, 3.0, 0.1, 1e-9]),
    start=st.integers(-5, 2),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_targets_get_a_grid_that_can_hold_them(counts, size, unit, start, dtype):
    values = ((torch.arange(len(counts)).double() + start) * unit).to(dtype)
    y = values.repeat_interleave(torch.tensor(counts))
    bins = count_bins(y, size)
    assert len(bins) == min(size, len(values)) and bins.all()
    d = fit_marginal(y, size)
    assert d.log_prob(y).isfinite().all() and d.mean.isfinite() and metrics.crps(d, y) >= 0
    spikes = [(v, n) for v, n in zip(values, counts, strict=True) if n > 1 and n * size >= len(y)]
    for value, count in spikes if 2 * len(spikes) < size else []:
        assert d.log_prob(value).exp().item() == pytest.approx(count / len(y))


def test_heaviest_point_mass_keeps_its_bin():
    y = torch.cat([torch.rand(10) * 4, torch.tensor([0.5] * 30 + [1.5] * 40 + [2.5] * 28)])
    low, high = tail_dense_thresholds(y, 4).bounds
    assert low[low == high].tolist() == [1.5]


@pytest.mark.parametrize(("count", "is_spike"), [(100, True), (99, False)])
def test_value_among_ties_is_a_spike_from_a_fraction_of_one_over_size(count, is_spike):
    y = torch.cat([torch.full((count,), 10.25), torch.arange(1000 - count) % 30 + 0.5])
    low, high = tail_dense_thresholds(y, 10).bounds
    assert (low == high).any() == is_spike


@pytest.mark.parametrize(("value", "count"), [(0.0, 2), (0.0, 20), (0.7, 20), (-9.0, 5)])
def test_small_point_mass_keeps_its_probability(value, count):
    y = torch.cat([torch.full((count,), value), torch.randn(1000 - count)])
    lower, upper = fit_marginal(y).cdf_jump(torch.tensor(value))
    assert (upper - lower).item() == pytest.approx(count / 1000)


@pytest.mark.parametrize("kind", ["zeros", "counts", "cap", "ratings"])
def test_weights_give_the_grid_of_repeated_rows(kind):
    y = draw_targets(kind, 20_000).double()
    counts = torch.randint(4, y.shape)
    actual = tail_dense_thresholds(y, 12, weight=counts)
    assert_close(actual.state(), tail_dense_thresholds(y.repeat_interleave(counts), 12).state())


@pytest.mark.parametrize("kind", ["normal", "long tail", "inner point mass"])
@pytest.mark.parametrize("outliers", [[1e12], [1e12, 2e12, 1e15], [-1e12]])
def test_outliers_do_not_move_the_thresholds(kind, outliers):
    y = draw_targets(kind, 400).double()
    actual = tail_dense_thresholds(torch.cat([y, torch.tensor(outliers)]))
    expected = tail_dense_thresholds(y)
    assert_close(actual.thresholds[1:], expected.thresholds[1:])
    assert actual.tail_scales[1] == expected.tail_scales[1]


def test_outlier_beyond_a_point_mass_gets_its_own_bin():
    y = torch.cat([draw_targets("zeros", 400), torch.tensor([-1e12])])
    assert fit_marginal(y).log_prob(0.0).exp().item() == pytest.approx(
        (y == 0).double().mean().item()
    )
    assert fit_marginal(y).log_prob(y).isfinite().all()


@pytest.mark.parametrize("shape", [1.1, 2.0])
def test_pareto_tail_seldom_has_outliers(shape):
    samples = np.random.default_rng(0).pareto(shape, (200, 500))
    assert sum(any(SortedTargets.sort(y).count_outliers()) for y in samples) <= 0.05 * 200


@pytest.mark.parametrize("kind", ["counts", "large counts", "signed integers"])
def test_integer_targets_give_integer_support(kind):
    y = draw_targets(kind)
    d, numbers = fit_marginal(y), torch.arange(-3000.0, 3000)
    for values in (d.sample((2000,)), d.icdf(make_midpoints(2000))):
        assert (values == values.round()).all()
    assert d.log_prob(numbers).exp().sum().item() == pytest.approx(1, abs=1e-9)
    assert d.log_prob(y.max() + 5) > -30 and d.log_prob(3.5) == -math.inf
    assert d.log_prob(y.min() - 1).isfinite() == (y.min() != 0)


def test_counts_keep_mass_past_a_greatest_value_that_repeats():
    y = torch.tensor([0] * 900 + [1] * 95 + [2] * 5)
    assert fit_marginal(y).log_prob(3).isfinite()
    assert fit_marginal(y).icdf(make_midpoints(10_000)).unique().tolist() == [0, 1, 2]


@pytest.mark.parametrize("values", [[1, 2, 3, 4, 5], [0.5, 1, 4.5], [10, 20, 50], [0, 1]])
def test_ratings_give_only_their_values(values):
    d = fit_marginal(torch.tensor(values).repeat(20))
    assert d.sample((500,)).unique().tolist() == values
    assert d.icdf(torch.linspace(0, 1, 99)).unique().tolist() == values


def test_a_value_seen_once_is_no_rating():
    d = fit_marginal(torch.tensor([0.5, 0.5, 1.5, 1.5, 2.7]))
    assert d.icdf(0.99) > 2.7 and d.log_prob(2.0).isfinite()


def test_zero_inflated_amounts():
    y = draw_targets("zeros")
    d = fit_marginal(y)
    assert not metrics.quantiles(d, [1e-9, 0.05, 0.5, 0.68]).any() and d.icdf(0.72) > 0
    assert d.log_prob(0.0).exp().item() == pytest.approx((y == 0).double().mean().item())
    assert d.log_prob(1e-12).isfinite()  # less than any amount in training


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_spike_is_found_in_the_targets_own_precision(dtype):
    y = torch.randn(1000).double().clamp_max(0.1)
    d, fraction = fit_marginal(y), (y == 0.1).double().mean().item()
    assert d.icdf(0.99) == 0.1
    assert d.log_prob(torch.tensor(0.1, dtype=dtype)).exp().item() == pytest.approx(fraction)
    assert d.cdf(torch.tensor(0.1 - 1e-6, dtype=dtype)).item() == pytest.approx(
        1 - fraction, abs=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
def test_targets_that_are_never_negative_stay_so(kind):
    grid = get_grid(kind)
    d = Binned(torch.zeros(len(grid.thresholds)), grid)  # all mass in the lowest bin
    assert (d.icdf(0.0) >= 0) == (draw_targets(kind).min() >= 0)


def test_the_open_bins_follow_their_targets():
    y = torch.distributions.StudentT(2.5).sample((50_000,)).double() + 0.3
    grid = tail_dense_thresholds(y)
    k = grid.bins(y)
    assert_close(grid.means[[0, -1]], torch.stack([y[k == 0].mean(), y[k == 31].mean()]))
    d = fit_marginal(y)
    assert d.icdf(1e-300) < y.min() and d.log_prob(y.max() * 2).isfinite()


@pytest.mark.parametrize("kind", ["long tail", "large counts", "positive"])
def test_the_bin_at_the_floor_follows_its_targets(kind):
    y = draw_targets(kind, 50_000).double() * (1 if kind != "long tail" else 0.1)
    y = y.sqrt() if kind == "positive" else y
    grid = tail_dense_thresholds(y, 8)
    assert grid.means[0].item() == pytest.approx(y[grid.bins(y) == 0].mean().item(), rel=0.03)


def test_one_close_extreme_does_not_cut_the_tail_short():
    y = torch.randn(200).double()
    y = torch.cat([y, y.max()[None] + 1e-9])
    assert tail_dense_thresholds(y).tail_scales[1] > 0.1


@pytest.mark.parametrize(("unit", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9)])
def test_quantiles_follow_units(unit, shift):
    y = draw_targets("normal")
    moved = metrics.quantiles(fit_marginal(y * unit + shift), [0.001, 0.5, 0.9999])
    assert_close(
        (moved - shift) / unit,
        metrics.quantiles(fit_marginal(y), [0.001, 0.5, 0.9999]),
        rtol=0,
        atol=1e-5,
    )


def test_censored_grid_ends_at_the_last_event():
    time = torch.empty(2000).double().exponential_(0.357)
    y, event = time.clamp_max(1), time <= 1  # 70% outlive the study
    d, last = fit_marginal(y, event=event), y[event].max()
    assert len(d.grid.thresholds) == 32 and d.grid.horizon == last
    assert d.icdf(0.5) == math.inf and d.icdf(0.2) < last
    assert d.sample((4000,)).isinf().double().mean().item() == pytest.approx(0.7, abs=0.03)
    assert d.mean.item() == pytest.approx(time.clamp_max(last).mean().item(), rel=1e-3)
    assert d.cdf(50.0) == d.cdf(last) and d.cdf(math.inf) == 1
    assert d.log_prob(50.0).exp().item() == pytest.approx((~event).double().mean().item())


def test_events_alone_are_not_censored():
    y = draw_targets("positive")
    assert_close(tail_dense_thresholds(y, event=y > 0).state(), tail_dense_thresholds(y).state())


def test_python_floats_keep_float64():
    grid = Grid([0.1, 0.7])
    assert grid.thresholds.tolist() == [0.1, 0.7, math.inf]
    for dtype in (torch.float32, torch.float64):
        assert grid.bins(torch.tensor([0.1, 0.7, 0.71], dtype=dtype)).tolist() == [0, 1, 2]
    assert Grid(np.array([1, 2], np.float32)).thresholds.dtype == torch.float32


def test_one_plain_threshold_has_no_scale():
    with pytest.raises(ValueError, match="no scale"):
        Binned(torch.tensor([-1.0, 0]), [0.5])


@pytest.mark.parametrize(
    ("y", "event", "match"),
    [
        (torch.ones(5), None, "y must have at least two"),
        (torch.tensor([0, 1, math.nan]), None, "y must be finite"),
        (torch.tensor([0, 1, -math.inf]), None, "y must be finite"),
        (torch.tensor([0, 1, math.nan]), torch.tensor([1, 1, 0]), "y must be finite"),
        (torch.zeros(0), None, "not empty"),
        (torch.eye(3), None, "y must have shape"),
        (torch.arange(3), torch.zeros(3), "event must be true in at least"),
        (torch.arange(3), torch.tensor([1, 2, 2]), "event must be true or 1"),
        (torch.arange(3), torch.ones(2), "event must have one value a row"),
    ],
)
def test_invalid_targets_raise(y, event, match):
    with pytest.raises(ValueError, match=match):
        tail_dense_thresholds(y, event=event)


@pytest.mark.parametrize("values", [[], [1, 1], [2, 1], [math.nan], [[1.0]], [-math.inf, 0]])
def test_invalid_thresholds_raise(values):
    with pytest.raises(ValueError, match="thresholds must"):
        Grid(values)
