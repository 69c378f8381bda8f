import itertools
import math

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scoringrules
import torch
from helpers.kernel_calls import disable_kernels
from helpers.targets import GRIDS, draw_targets, fit_marginal, get_grid, make_random_binned
from scipy import integrate, stats
from torch import distributions as td
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from cmtp2_ext import (
    Binned,
    CumulativeSoftmaxHead,
    LogisticHead,
    NormalHead,
    TransformationHead,
    _dtypes,
    log_cdf_of,
    metrics,
    tail_dense_thresholds,
)
from cmtp2_ext.metrics.censoring import compute_censoring_weights

COARSE = [0.0, 1.0, 3.0]


def make_normal(mean, log_scale=0.0, head=NormalHead):
    return head(COARSE).distribution(torch.stack([mean, torch.full_like(mean, log_scale)], -1))


def test_quantiles_match_scipy_in_float64():
    mean, levels = torch.randn(2, 3).double(), [0.01, 0.5, 0.9]
    for d in (make_normal(mean), td.Normal(mean, 1)):
        assert_close(metrics.quantiles(d, levels).numpy(), stats.norm(mean[..., None]).ppf(levels))
    assert (
        metrics.quantiles(make_random_binned("plain", 2, dtype=torch.float32)).dtype
        == torch.float64
    )


def test_results_have_no_gradient():
    d = make_normal(torch.zeros(3, requires_grad=True))
    assert (
        not metrics.quantiles(d).requires_grad and not metrics.nll(d, torch.ones(3)).requires_grad
    )


def test_scores_of_the_true_count_distribution_match_poisson():
    y = torch.poisson(torch.full((20_000,), 0.1))
    d = fit_marginal(y)
    assert metrics.quantiles(d, [0.05, 0.95]).tolist() == [0, 1]
    expected = scoringrules.crps_poisson(y.numpy(), 0.1, backend="numpy").mean()
    assert metrics.crps(d, y).item() == pytest.approx(expected, rel=1e-3)
    assert metrics.nll(d, y).item() == pytest.approx(-stats.poisson(0.1).logpmf(y).mean(), rel=2e-3)
    assert metrics.calibration_error(d, y) < 1e-3


def test_crps_of_a_binary_target_is_the_brier_score():
    y = (torch.arange(100) < 30).float()
    grid, probabilities = tail_dense_thresholds(y), torch.arange(1, 20).double() / 20
    scores = [metrics.crps(Binned(torch.tensor([1 - p, 1]).log(), grid), y) for p in probabilities]
    assert_close(torch.stack(scores), (probabilities[:, None] - y).square().mean(1))


def test_nll_equals_head_nll_plus_log_bin_width():
    head, logits, y = CumulativeSoftmaxHead(COARSE), torch.randn(200, 4), 3 * torch.rand(200)
    logits[:, -1] -= 40
    expected = head.nll(logits, y) + (y > 1).float().mean() * math.log(2)
    assert_close(metrics.nll(head.distribution(logits), y).float(), expected)


def test_censored_nll_matches_scipy():
    y, event, weight = (
        draw_targets("positive", 200),
        torch.rand(200) < 0.6,
        torch.randint(1, 4, (200,)),
    )
    weibull = stats.weibull_min(1.3, scale=2.5)
    log_likelihood = np.where(event, weibull.logpdf(y), weibull.logsf(y))
    d = td.Weibull(*torch.tensor([2.5, 1.3], dtype=torch.float64))
    actual = metrics.nll(d, y, event=event, weight=weight)
    assert actual.item() == pytest.approx(-np.average(log_likelihood, weights=weight))


@pytest.mark.parametrize(
    ("make_distribution", "score"),
    [
        (lambda m: make_normal(m, 0.5), "crps_normal"),
        (lambda m: make_normal(m, 0.5, LogisticHead), "crps_logistic"),
        (lambda m: td.Normal(m, math.exp(0.5)), "crps_normal"),
        (lambda m: td.Laplace(m, math.exp(0.5)), "crps_laplace"),
        (lambda m: td.LogNormal(m, math.exp(0.5)), "crps_lognormal"),
    ],
)
def test_crps_matches_scoringrules(make_distribution, score):
    mean, y = torch.randn(20).double(), torch.cat([torch.rand(19) * 3, torch.tensor([30.0])])
    expected = getattr(scoringrules, score)(
        y.double().numpy(), mean.numpy(), math.exp(0.5), backend="numpy"
    )
    assert metrics.crps(make_distribution(mean), y).item() == pytest.approx(
        expected.mean(), rel=1e-4
    )


def test_calibration_and_tail_coverage_detect_a_wrong_model():
    mean = torch.randn(20_000).double()
    y = mean + torch.randn(20_000)
    assert metrics.calibration_error(make_normal(mean), y) < 0.01
    too_sharp = metrics.calibration_error(
        make_normal(mean, -1), y, [0.1, 0.9]
    )  # one gap of each sign
    assert too_sharp.item() == pytest.approx(0.22, abs=0.02)

    coverage = metrics.tail_coverage(make_normal(mean), y, mean)
    assert_close(coverage, torch.tensor([[0.05, 0.95]] * 4).double(), rtol=0, atol=0.012)
    ignoring = make_normal(0 * mean, math.log(2) / 2)  # right on average, wrong given the mean
    coverage = metrics.tail_coverage(ignoring, y, mean > 0, groups=2)
    assert coverage[0, 0] > 0.08 and coverage[1, 0] < 0.01


@pytest.mark.parametrize("kind", GRIDS)
def test_a_distribution_is_calibrated_on_its_own_samples(kind):
    d = make_random_binned(kind, 5000)
    assert metrics.calibration_error(d, d.sample().clamp_max(1e9)) < 0.012


def test_groups_are_equal_and_keep_ties_together():
    y, d = torch.tensor([0.9, 0.1, 0.1, 0.1, 0.9, 0.9]), td.Uniform(0.0, 1.0)
    by = torch.tensor([5, 0, 1, 2, 3, 4])
    assert metrics.tail_coverage(d, y, by, groups=3, levels=[0.5]).tolist() == [[1], [0.5], [0]]
    tied = metrics.tail_coverage(d, y, by * 0, groups=3, levels=[0.5])[:, 0]
    assert tied.isnan().tolist() == [True, False, True] and tied[1] == 0.5


def test_brier_matches_scipy_kaplan_meier():
    time, end = (torch.randint(1, 30, (400,)).double() for _ in range(2))  # with ties
    y, event, times = time.minimum(end), time <= end, [3.0, 10.0, 17.5]
    d = td.Exponential(torch.rand(400).double() / 5)
    # Moving the events a little earlier makes them win ties.
    censoring_survival = stats.ecdf(
        stats.CensoredData.right_censored(y - 0.1 * event, event)
    ).sf.evaluate
    expected = []
    for t in times:
        alive = 1 - d.cdf(torch.tensor(t)).numpy()
        died = (event & (y <= t)).numpy() * alive**2 / censoring_survival(y.numpy() - 0.05)
        expected.append(
            np.mean(died + (y > t).numpy() * (1 - alive) ** 2 / censoring_survival(t).item())
        )
    assert metrics.brier(d, y, times, event=event).tolist() == pytest.approx(expected)


def test_censoring_does_not_bias_brier():
    d = td.Exponential(torch.rand(40_000).double() + 0.5)
    time, end, times = d.sample(), 3 * torch.rand(40_000), [0.5, 2.0]
    actual = metrics.brier(d, time.minimum(end), times, event=time <= end)
    assert_close(actual, metrics.brier(d, time, times), rtol=0, atol=3e-3)


SCORES = {
    "nll": lambda d, y, **weight: metrics.nll(d, y, event=y.frac() < 0.7, **weight),
    "crps": metrics.crps,
    "censored crps": lambda d, y, **weight: metrics.crps(d, y, event=y.frac() < 0.7, **weight),
    "calibration_error": metrics.calibration_error,
    "tail_coverage": lambda d, y, **weight: metrics.tail_coverage(d, y, y.frac(), **weight),
    "brier": lambda d, y, **weight: metrics.brier(d, y, [0.5, 1], event=y.frac() < 0.7, **weight),
}


@pytest.mark.parametrize("score", SCORES)
def test_a_weight_repeats_a_row(score):
    d, weight = make_random_binned("zeros", 5, 20), torch.randint(4, (5, 20))
    y, rows = d.sample(), torch.arange(100).repeat_interleave(weight.flatten())
    expected = SCORES[score](Binned(d.log_cdf.flatten(0, 1)[rows], d.grid), y.flatten()[rows])
    assert_close(SCORES[score](d, y.masked_fill(weight == 0, -1e30), weight=weight), expected)
    assert_close(SCORES[score](d, y[..., None], weight=weight[..., None] / 8), expected)


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64, op
        return result


@pytest.mark.parametrize("head", [CumulativeSoftmaxHead, NormalHead])
def test_metrics_run_on_a_device_without_float64(head, monkeypatch):
    head = head(get_grid("zeros"))
    output, y = torch.randn(50, head.in_features) / 2, draw_targets("zeros", 50).float()

    def compute_results():
        d = head.distribution(output)
        results = [metrics.quantiles(d), metrics.crossing_between_rows(d, y), d.mean]
        results += [metrics.crossing_within_rows(head(output)), head.nll(output, y.long())]
        return results + [score(d, y) for score in SCORES.values()]

    expected = compute_results()
    monkeypatch.setattr(_dtypes, "DEVICES_WITHOUT_FLOAT64", ("cpu",))
    disable_kernels(monkeypatch)
    head.to("cpu")
    with NoFloat64():
        actual = compute_results()
    assert_close(actual, expected, check_dtype=False, rtol=1e-3, atol=1e-4, equal_nan=True)


def test_crossing_within_rows_counts_decreasing_cdfs():
    log_cdf = torch.tensor(
        [[0.1, 0.5, 1.0], [0.5, 0.4, 1.0], [0.0, 0.0, 1.0], [0.3, 0.3, 1.0]]
    ).log()
    assert metrics.crossing_within_rows(log_cdf) == 0.25


@pytest.mark.parametrize("distinct", [3, 1000])
@pytest.mark.parametrize("kind", ["plain", "counts", "inner point mass", "censored"])
def test_crossing_between_rows_matches_loop_oracle(kind, distinct):
    d, a = make_random_binned(kind, 2, 11), torch.randint(distinct, (2, 11))
    q, raised = (metrics.quantiles(d, [p + up for p in metrics.LEVELS]) for up in (0, 0.01))
    pairs = itertools.product(range(2), range(11), range(11))
    crossings = [q[c, i] > raised[c, j] for c, i, j in pairs if a[c, i] < a[c, j]]
    actual = metrics.crossing_between_rows(d, a, tolerance=0.01)
    assert_close(actual, torch.stack(crossings).double().mean())


def test_ordered_rows_do_not_cross():
    assert metrics.crossing_between_rows(make_normal(torch.arange(5.0)), None) == 0
    assert metrics.crossing_between_rows(make_normal(-torch.arange(5.0)), None) == 1
    assert metrics.crossing_between_rows(make_normal(-1e-6 * torch.arange(5.0)), None) == 0


@pytest.mark.parametrize("shift", [0, 1e9])
def test_a_long_tail_or_a_shift_hides_no_crossing(shift):
    grid = tail_dense_thresholds((4 * torch.randn(5000)).double().exp() + shift)
    logits = -torch.linspace(-0.1, 0.1, 8)[:, None] * torch.arange(32)
    assert (
        metrics.crossing_between_rows(CumulativeSoftmaxHead(grid).distribution(logits), None) == 1
    )


def test_tensor_in_place_of_a_distribution_raises():
    for metric in (metrics.quantiles, metrics.nll, metrics.crps, metrics.crossing_between_rows):
        with pytest.raises(TypeError, match=r"head\.distribution\(output\) or Binned"):
            metric(torch.zeros(3, 4), COARSE, torch.zeros(3))


def test_invalid_arguments_raise():
    d, y = make_normal(torch.zeros(3)), torch.arange(3.0)
    for call, match in (
        (lambda: metrics.nll(d, y[:2]), "y must have one value a row"),
        (lambda: metrics.calibration_error(d, y / 0), "y must be finite"),
        (lambda: metrics.crps(d, y, weight=y - 1), "weight must be finite and at least 0"),
        (lambda: metrics.tail_coverage(d, y, y / 0), "by must be finite"),
        (lambda: metrics.quantiles(d, [5, 95]), "levels"),
        (lambda: metrics.quantiles(d, [0.0]), "levels"),
        (lambda: metrics.brier(d, y, [math.nan]), "times must be a list"),
        (lambda: metrics.brier(d, y, [2.5], event=y < 2), "times must be below 2"),
        (lambda: metrics.crossing_between_rows(d, y / 0), "a must be finite"),
        (lambda: metrics.crossing_within_rows(torch.tensor([math.nan])), "NaN"),
        (lambda: metrics.nll(td.Independent(d, 1), y), "one number a row"),
    ):
        with pytest.raises(ValueError, match=match):
            call()


def test_small_decreases_within_a_row_accumulate():
    log_cdf = torch.tensor([[0.5, 0.44, 0.38, 1.0], [0.5, 0.44, 0.5, 1.0]]).log()
    assert metrics.crossing_within_rows(log_cdf, tolerance=0.1) == 0.5


def test_a_target_between_two_counts_is_on_no_jump():
    d, y = torch.distributions.Poisson(1.0), torch.tensor([1.5])  # P(Y <= 1.5) is 0.736
    covered = metrics.tail_coverage(d, y, y, groups=1, levels=[0.7, 0.75])
    assert covered.tolist() == [[0, 1]]


def test_arrays_and_series_score_as_tensors_do():
    d, y = torch.distributions.Exponential(torch.rand(4) + 1), torch.tensor([1, 4, 2, 3])
    series, weight = pd.Series([1, 4, 2, 3], [9, 8, 7, 6], "Int64"), np.arange(4.0)[::-1]
    actual = metrics.brier(d, series, np.array([2.5]), event=series != 2, weight=weight)
    assert actual == metrics.brier(d, y, [2.5], event=y != 2, weight=torch.tensor([3.0, 2, 1, 0]))


@pytest.mark.parametrize("convert", [list, pl.Series, pa.array, pl.DataFrame, np.ma.array])
def test_lists_polars_and_arrow_score_as_tensors_do(convert):
    d = td.Exponential(torch.rand(4) + 1)
    values = {"y": [1.5, 4.0, 2.0, 3.0], "event": [True, False, True, True], "weight": [1, 2, 0, 1]}
    for score in (metrics.nll, metrics.crps, metrics.calibration_error):
        expected = score(d, **{name: torch.tensor(part) for name, part in values.items()})
        assert score(d, **{name: convert(part) for name, part in values.items()}) == expected


def test_durations_are_seconds_and_a_missing_one_raises():
    d, y = td.Exponential(0.01), pd.Series(pd.to_timedelta([1, 2, None], "min"))
    assert metrics.brier(d, y[:2], y[:1]) == metrics.brier(d, [60, 120], [60])
    for missing in (y, pl.Series([1, None]), np.ma.masked_equal([1, 2], 2)):
        with pytest.raises(ValueError, match="y must be finite"):
            metrics.crps(d, missing)


def test_a_censored_time_may_lie_outside_the_support():
    assert metrics.nll(td.Weibull(1.0, 2.0), [0, 1], event=[0, 1]) == pytest.approx(
        0.1534, abs=5e-5
    )
    assert metrics.nll(td.Poisson(1.0), [0.5], event=[0]) == pytest.approx(-math.log1p(-1 / math.e))
    uniform = td.Uniform(torch.tensor([2.0, 5]), torch.tensor([4.0, 6]))
    assert metrics.nll(uniform, [3, 1], event=[1, 0]) == pytest.approx(math.log(2) / 2)
    with pytest.raises(ValueError, match="support"):
        metrics.nll(td.Weibull(1.0, 2.0), [0, 1], event=[1, 0])


@pytest.mark.parametrize("kind", ["exponential", "counts", "censored"])
def test_censored_crps_is_the_integral_of_brier(kind):
    rates = torch.rand(40).double() + 0.5
    d = td.Exponential(rates) if kind == "exponential" else make_random_binned(kind, 40)
    time = d.sample()
    limit = 2 * time[time.isfinite()].max()
    end = limit * torch.rand(40)
    y, event = time.minimum(end), time <= end
    edges = torch.linspace(0, y.max(), 601).double()
    expected = metrics.brier(d, y, (edges[1:] + edges[:-1]) / 2, event=event).mean() * y.max()
    assert_close(metrics.crps(d, y, event=event), expected, rtol=0.01, atol=0)
    assert metrics.crps(d, y, event=y > -1) == metrics.crps(d, y)


def test_censored_scores_rank_the_true_distribution_first():
    scale = (2 * torch.rand(4000).double()).exp()
    time, end = td.Exponential(1 / scale).sample(), 5 * torch.rand(4000)
    y, event = time.minimum(end), time <= end
    mean_of_y = scale * (1 + scale / 5 * (-5 / scale).expm1())  # as a fit that ignores event has
    candidates = [td.Exponential(1 / mean) for mean in (scale, mean_of_y, 1.5 * scale)]
    for score in (metrics.crps, metrics.calibration_error):
        assert np.argmin([score(d, y, event=event) for d in candidates]) == 0
        assert np.argmin([score(d, y) for d in candidates]) == 1
    coverage = metrics.tail_coverage(candidates[0], y, scale, groups=2, event=event)
    assert_close(coverage, torch.tensor([[0.05, 0.95]] * 2).double(), rtol=0, atol=0.015)
    cut, weight, cutoff = compute_censoring_weights(y, event, torch.ones_like(y))
    assert weight.max() <= 10 and weight.mean() == pytest.approx(1)
    assert (cut * weight).mean() == pytest.approx(time.minimum(cutoff).mean().item(), rel=0.03)


def make_affine(base, loc, scale=1.0):
    return td.TransformedDistribution(base, td.AffineTransform(loc, scale))


def make_mixture(components):
    return td.MixtureSameFamily(td.Categorical(torch.tensor([0.3, 0.7]).double()), components)


def mix_cdfs(first, second):
    return lambda t: 0.3 * first.cdf(t) + 0.7 * second.cdf(t)


# Each distribution, and its CDF by scipy.
WRAPPED = {
    "shifted": (lambda: make_affine(td.Exponential(1.0), 2.0), stats.expon(2).cdf),
    "reflected": (
        lambda: make_affine(td.Gamma(2.0, 1.0), 3.0, -1.0),
        lambda t: stats.gamma(2).sf(3 - t),
    ),
    "scaled counts": (
        lambda: make_affine(td.Poisson(3.0), -0.3, 0.1),
        lambda t: stats.poisson(3).cdf(10 * t + 3 + 1e-5),
    ),
    "exp of gamma": (
        lambda: td.TransformedDistribution(td.Gamma(2.0, 5.0), td.ExpTransform()),
        lambda t: stats.gamma(2, scale=0.2).cdf(np.log(np.maximum(t, 1))),
    ),
    "pareto": (lambda: td.Pareto(2.0, 4.0), stats.pareto(4, scale=2).cdf),
    "gumbel": (lambda: td.Gumbel(1.0, 2.0), stats.gumbel_r(1, 2).cdf),
    "normal mixture": (
        lambda: make_mixture(td.Normal(torch.tensor([-2.0, 3]), torch.tensor([0.5, 2]))),
        mix_cdfs(stats.norm(-2, 0.5), stats.norm(3, 2)),
    ),
    "count mixture": (
        lambda: make_mixture(td.Poisson(torch.tensor([0.1, 6]))),
        mix_cdfs(stats.poisson(0.1), stats.poisson(6)),
    ),
    "binomial": (lambda: td.Binomial(9, torch.tensor(0.3)), stats.binom(9, 0.3).cdf),
    "bernoulli": (lambda: td.Bernoulli(0.3), stats.bernoulli(0.3).cdf),
    "geometric": (lambda: td.Geometric(0.3), stats.geom(0.3, -1).cdf),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_wrapped_distributions_match_scipy(name):
    make_distribution, cdf = WRAPPED[name]
    d, t = make_distribution(), np.arange(-40.0005, 60, 0.001)
    for y in (-4.0, 0.0, 2.5):
        expected = integrate.trapezoid((cdf(t) - (y <= t)) ** 2, t)
        assert metrics.crps(d, [y]) == pytest.approx(expected, rel=2e-4)
        if cdf(y) < 1 - 1e-9:
            assert metrics.nll(d, [y], event=[0]) == pytest.approx(-np.log1p(-cdf(y)), abs=1e-6)
    levels = np.array([0.02, 0.41, 0.93])
    quantiles = metrics.quantiles(d, levels).numpy()
    assert (cdf(quantiles - 1e-4) < levels).all() and (levels <= cdf(quantiles + 1e-4)).all()
    assert metrics.calibration_error(d, d.sample((5000,))) < 0.015


@pytest.mark.parametrize("kind", ["counts", "zeros", "inner point mass", "censored"])
def test_mixture_of_binned_scores_as_its_mixed_cdf(kind):
    components = make_random_binned(kind, 60, 2)
    log_cdf = (components.log_cdf + torch.tensor([[0.3], [0.7]]).double().log()).logsumexp(1)
    mixture, expected = make_mixture(components), Binned(log_cdf, components.grid)
    y = expected.sample().clamp_max(1e9)
    for score in (metrics.calibration_error, metrics.nll, metrics.crps):
        assert_close(score(mixture, y), score(expected, y), rtol=2e-3, atol=1e-6)
    assert_close(metrics.quantiles(mixture), metrics.quantiles(expected), rtol=1e-5, atol=1e-6)
    assert_close(mixture.variance, expected.variance, rtol=1e-5, atol=0)


@pytest.mark.parametrize("total_count", [3.0, 2e4, 1e7, 1e15])
@pytest.mark.parametrize("parameter", ["logits", "probs"])
def test_a_large_total_count_loses_no_precision(total_count, parameter):
    value = math.log(5 / total_count) if parameter == "logits" else 5 / (5 + total_count)
    d = td.NegativeBinomial(torch.tensor(total_count), **{parameter: torch.tensor(value)})
    assert d.mean > 0 and d.probs > 0  # These fill torch's caches, in float32.
    with mpmath.workdps(40):
        r = mpmath.mpf(total_count)
        p = 5 / (5 + r)
        masses = [float(mpmath.binomial(r + k - 1, k) * (1 - p) ** r * p**k) for k in range(6)]
    assert metrics.nll(d, [5]) == pytest.approx(-math.log(masses[5]), abs=1e-5)
    assert log_cdf_of(d, [5])[0] == pytest.approx(math.log(sum(masses)), abs=1e-5)
    assert metrics.quantiles(d, [sum(masses) - 1e-3, sum(masses) + 1e-3]).tolist() == [5, 6]


@pytest.mark.parametrize(
    ("d", "y", "expected"),
    [
        (td.Poisson(1e7), 1e7, stats.poisson(1e7).logpmf(1e7)),
        (td.Binomial(10**7, torch.tensor(5e-8)), 1, stats.binom(10**7, 5e-8).logpmf(1)),
        (td.Gamma(1e7, 1e7), 1, stats.gamma(1e7, scale=1e-7).logpdf(1)),
        (td.StudentT(1e7), 1, stats.norm.logpdf(1)),
    ],
)
def test_nll_is_accurate_for_large_float32_parameters(d, y, expected):
    assert metrics.nll(d, torch.tensor([float(y)])) == pytest.approx(-expected, abs=1e-5)


@pytest.mark.parametrize("kind", GRIDS)
@pytest.mark.parametrize("head", [CumulativeSoftmaxHead, TransformationHead])
def test_variance_is_that_of_the_quantiles(kind, head):
    head = head(get_grid(kind)).double()
    output = torch.randn(3, head.in_features).double().div(2).requires_grad_()
    d = head.distribution(output)
    u = torch.linspace(-25, 25, 50_001).double()
    weights = (u.sigmoid() * (-u).sigmoid() / 1000)[:, None]
    values = d.icdf(u.sigmoid()[:, None]).minimum(d.grid.horizon).detach()
    expected = (weights * (values - (weights * values).sum(0)).square()).sum(0)
    assert_close(d.variance, expected, rtol=5e-3, atol=0)
    assert torch.autograd.grad(d.stddev.sum(), output)[0].isfinite().all()


def test_the_default_of_validate_args_applies(monkeypatch):
    calls = [
        lambda: Binned(torch.tensor([0.6, 0.2, 0.7, 1]).log(), COARSE),
        lambda: make_random_binned("plain").expand([2]).cdf(math.nan),
        lambda: make_normal(torch.tensor([math.nan])),
        lambda: make_normal(torch.zeros(1), head=LogisticHead).expand([2]).icdf(2.0),
    ]
    for call in calls:
        with pytest.raises(ValueError):
            call()
    monkeypatch.setattr(td.Distribution, "_validate_args", True)  # to restore it afterwards
    td.Distribution.set_default_validate_args(False)
    for call in calls:
        call()
    with pytest.raises(ValueError, match="must not fall"):
        Binned(torch.tensor([0.6, 0.2, 0.7, 1]).log(), COARSE, validate_args=True)
