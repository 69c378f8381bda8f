"""log_cdf_of against mpmath, and the metrics on torch's own distributions against SciPy."""

import itertools
import math

import mpmath as mp
import pytest
import scoringrules
import torch
from scipy import stats
from torch import distributions as td
from torch.testing import assert_close

from cmtp2_ext import Grid, log_cdf_of, metrics


def compute_gamma_tails(a, x):
    if x < a:
        lower = mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)) * mp.hyp1f1(
            1, a + 1, x, maxterms=10**6
        )
        return lower, 1 - lower
    upper = mp.gammainc(a, x, mp.inf, regularized=True)
    return 1 - upper, upper


def compute_beta_tails(a, b, logit):
    if logit > mp.log((a + 1) / (b + 1)):
        return compute_beta_tails(b, a, -logit)[::-1]
    x, term, total, n = mp.sigmoid(logit), mp.mpf(1), 0, 0
    while term > total * 1e-13:
        total, term, n = total + term, term * x * (a + b + n) / (a + 1 + n), n + 1
    lower = x**a * mp.sigmoid(-logit) ** b / (a * mp.beta(a, b)) * total
    return lower, 1 - lower


def compute_student_tails(df, loc, scale, b):
    z = (b - loc) / scale
    tail = compute_beta_tails(df / 2, mp.mpf(0.5), mp.log(df / z**2))[0] / 2 if z else mp.mpf(0.5)
    return (tail, 1 - tail)[:: 1 if z < 0 else -1]


def compute_normal_tails(loc, scale, b):
    return mp.ncdf((b - loc) / scale), mp.ncdf((loc - b) / scale)


REAL = [-1e6, -300.0, -9.0, -1.0, 0.0, 0.4, 3.0, 25.0]
POSITIVE = [1e-200, 1e-9, 0.02, 0.9, 1.5, 7.0, 55.0, 950.0, 3100.0]
COUNTS = [0, 1, 2.5, 9, 60, 1000, 2900]
# Each family, values for each parameter, thresholds, and the probability on both sides of one.
CASES = {
    "Normal": (td.Normal, [[0, 40], [0.1, 3]], REAL, compute_normal_tails),
    "LogNormal": (
        td.LogNormal,
        [[0, 9], [0.1, 3]],
        POSITIVE,
        lambda m, s, b: compute_normal_tails(m, s, mp.log(b)),
    ),
    "StudentT": (td.StudentT, [[0.2, 1, 4.5, 300], [0, 2], [0.3]], REAL, compute_student_tails),
    "Gamma": (
        td.Gamma,
        [[1e-3, 0.3, 1, 6, 50, 3000], [1, 0.2]],
        POSITIVE,
        lambda a, r, b: compute_gamma_tails(a, r * b),
    ),
    "Exponential": (
        td.Exponential,
        [[0.01, 2]],
        POSITIVE,
        lambda r, b: (-mp.expm1(-r * b), mp.exp(-r * b)),
    ),
    "Weibull": (
        td.Weibull,
        [[2], [0.4, 3]],
        POSITIVE,
        lambda s, k, b: compute_gamma_tails(1, (b / s) ** k),
    ),
    "Poisson": (
        td.Poisson,
        [[1e-6, 0.1, 2, 55, 3000, 1e7]],
        COUNTS,
        lambda r, b: compute_gamma_tails(mp.floor(b) + 1, r)[::-1],
    ),
    "NegativeBinomial": (
        lambda r, logits: td.NegativeBinomial(r, logits=logits),
        [[1e-3, 0.4, 3, 2000], [-12, -2, 0.3, 4, 30]],
        COUNTS,
        lambda r, logits, b: compute_beta_tails(r, mp.floor(b) + 1, -logits),
    ),
}
every_family = pytest.mark.parametrize("family", CASES)


def make_parameters(family):
    rows = list(itertools.product(*CASES[family][1]))
    return rows, torch.tensor(rows, dtype=torch.float64).requires_grad_()


@every_family
@mp.workdps(30)
def test_log_cdf_matches_mpmath(family):
    (make, _, thresholds, compute_tails), (rows, values) = CASES[family], make_parameters(family)
    log_cdf = log_cdf_of(make(*values.T), thresholds)
    assert not log_cdf[:, -1].any() and (log_cdf.diff() >= 0).all()
    for row, actual in zip(rows, log_cdf.tolist(), strict=True):
        for b, entry in zip(thresholds, actual[:-1], strict=True):
            lower, upper = compute_tails(*map(mp.mpf, row), mp.mpf(b))
            expected = float(mp.log(lower) if lower < upper else mp.log1p(-upper))
            assert entry == pytest.approx(expected, rel=1e-5, abs=1e-300), (row, b)


@every_family
def test_gradients_reach_every_parameter(family):
    (make, _, thresholds, _), (_, values) = CASES[family], make_parameters(family)
    step = 1e-6 * values.detach().abs().clamp_min(1e-5) + 1e-6 * (values == 0)
    for k in range(len(thresholds)):
        (actual,) = torch.autograd.grad(log_cdf_of(make(*values.T), thresholds)[:, k].sum(), values)
        for i, h in enumerate(torch.eye(values.shape[1])[:, None] * step):
            up, down = (log_cdf_of(make(*v.T), thresholds)[:, k] for v in (values + h, values - h))
            expected = (up - down) / (2 * step[:, i])
            assert (
                (actual[:, i] - expected).abs()
                <= 1e-4 * expected.abs() + 1e-11 * (1 + up.abs()) / step[:, i]
            ).all()


@pytest.mark.parametrize("family", [td.LogNormal, td.Gamma, td.Weibull, td.NegativeBinomial])
def test_thresholds_below_the_support_give_minus_infinity(family):
    values = torch.tensor([2.0, 0.5], requires_grad=True)
    log_cdf = log_cdf_of(family(*values), [-3.0, -0.5, 1.0])
    assert log_cdf.dtype == torch.float32 and log_cdf[:2].tolist() == [-math.inf] * 2
    (gradient,) = torch.autograd.grad(log_cdf, values, torch.ones(4))
    assert gradient.isfinite().all() and gradient.all()


def test_zero_rate_gives_a_point_mass_at_zero():
    assert log_cdf_of(td.Poisson(torch.zeros(1)), [0, 5]).tolist() == [[0, 0, 0]]


def test_all_forms_of_thresholds_give_the_same_log_cdf():
    d, grid = td.Gamma(torch.rand(2, 3) + 1, 1.0), Grid([1.0, 2.0])
    expected = d.cdf(torch.tensor([1.0, 2.0, math.inf])[:, None, None]).log().movedim(0, -1)
    for thresholds in (grid, grid.thresholds, [1, 2], torch.tensor([1, 2]), [1, 2, math.inf]):
        assert_close(log_cdf_of(d, thresholds), expected)


@pytest.mark.parametrize("top", [[], [math.inf]])
def test_compile_matches_eager(top):
    thresholds = torch.tensor([0.5, 2.5, 7.5, *top])

    def compute_log_cdf(output):
        d = td.NegativeBinomial(output[:, 0].exp(), logits=output[:, 1])
        return log_cdf_of(d, thresholds) + log_cdf_of(td.Normal(output[:, 0], 2), [0, 1, 2, *top])

    torch.compiler.reset()
    # Dynamo cannot trace torch's validation, and disables it only on its first use in a process.
    td.Distribution.set_default_validate_args(False)
    output = torch.randn(5, 2, requires_grad=True)
    actual, expected = (
        torch.compile(compute_log_cdf, fullgraph=True, backend="eager")(output),
        compute_log_cdf(output),
    )
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(result.sum(), output) for result in (actual, expected)))


def test_unsupported_family_raises_with_its_name():
    with pytest.raises(TypeError, match="got VonMises"):
        log_cdf_of(td.VonMises(0.0, 1.0), [0.0])
    for metric in (metrics.crps, metrics.calibration_error):
        with pytest.raises(TypeError, match="VonMises has none"):
            metric(td.VonMises(0.0, 1.0), torch.zeros(3))


SHAPES = torch.tensor([0.05, 0.7, 4.0, 300.0], dtype=torch.float64)
SCIPY_PAIRS = {
    "Poisson": (td.Poisson(SHAPES), stats.poisson(SHAPES[:, None])),
    "NegativeBinomial": (td.NegativeBinomial(SHAPES, 0.75), stats.nbinom(SHAPES[:, None], 0.25)),
    "Gamma": (td.Gamma(SHAPES, 2.0), stats.gamma(SHAPES[:, None], scale=0.5)),
    "StudentT": (td.StudentT(SHAPES + 0.5, 1.0, 2.0), stats.t(SHAPES[:, None] + 0.5, 1, 2)),
}


@pytest.mark.parametrize("family", SCIPY_PAIRS)
def test_metrics_match_scipy_where_torch_has_no_cdf_or_icdf(family):
    (d, oracle), levels = SCIPY_PAIRS[family], [1e-7, 0.05, 0.5, 0.9, 1 - 1e-7]
    assert_close(metrics.quantiles(d, levels).numpy(), oracle.ppf(levels), rtol=1e-6, atol=1e-9)
    y = 3 * d.sample()
    assert metrics.nll(d, y, event=y < y).item() == pytest.approx(-oracle.logsf(y[:, None]).mean())
    d = d.expand((1000, 4))
    assert metrics.calibration_error(d, d.sample()) < 0.012


@pytest.mark.parametrize("y", [0.0, 3.0, 100.0])
def test_poisson_crps_matches_scoringrules(y):
    expected = scoringrules.crps_poisson(y, SHAPES.numpy(), backend="numpy").mean()
    assert metrics.crps(td.Poisson(SHAPES), torch.full((4,), y)).item() == pytest.approx(
        expected, rel=1e-5
    )


def test_gamma_crps_matches_scoringrules():
    y = torch.tensor([0.3, 0.0, 9.0, 150.0], dtype=torch.float64)
    expected = scoringrules.crps_gamma(y.numpy(), SHAPES.numpy(), 2.0, backend="numpy").mean()
    assert metrics.crps(td.Gamma(SHAPES, 2.0), y).item() == pytest.approx(expected, rel=1e-5)
