"""A distribution on a grid agrees with itself, in every bin of every kind of grid."""

import math

import pytest
import scoringrules
import torch
import torch.nn.functional as F
from conftest import VARIANTS, activate_backend
from helpers.kernel_calls import disable_kernels, expect_kernels
from helpers.targets import GRIDS, get_grid, make_midpoints, make_random_binned
from scipy import stats
from torch.testing import assert_close

from cmtp2_ext import Binned, floored_log, log_cumulative_softmax, metrics
from cmtp2_ext.distributions import binned
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.thresholds import build_grid

every_grid = pytest.mark.parametrize("kind", GRIDS)


class LogisticPositions(GridDistribution):
    """A minimal subclass."""

    def __init__(self, kind):
        super().__init__(get_grid(kind), torch.Size(), torch.float64)
        self.middle = len(self.grid.thresholds) / 2 - 1

    def expand(self, batch_shape):
        self._batch_shape = batch_shape
        return self

    def _log_cdf_at(self, t):
        return F.logsigmoid(t - self.middle)

    def _log_survival_at(self, t):
        return F.logsigmoid(self.middle - t)

    def _log_density_at(self, t):
        return self._log_cdf_at(t) + self._log_survival_at(t)

    def _position_of(self, p):
        return self.middle + p.logit()


both_distributions = pytest.mark.parametrize(
    "make_distribution", [make_random_binned, LogisticPositions]
)


@every_grid
@both_distributions
def test_cdf_icdf_and_log_prob_agree(kind, make_distribution):
    d, p = make_distribution(kind), make_midpoints(3000)
    y = d.icdf(p)
    assert d.grid.bins(y).unique().numel() == len(d.grid.thresholds) and (y[1:] >= y[:-1]).all()
    cdf_left, cdf_right = d.cdf_jump(y)
    assert (cdf_left <= p + 1e-12).all() and (p <= cdf_right + 1e-12).all()
    assert_close(d.cdf(y), cdf_right)
    assert_close(d.log_survival(y).exp(), 1 - cdf_right)

    jump = cdf_right - cdf_left > 1e-12
    assert_close(d.log_prob(y[jump]).exp(), (cdf_right - cdf_left)[jump])
    p, y = p[~jump], y[~jump]
    density = 2e-7 / (d.icdf(p + 1e-7) - d.icdf(p - 1e-7))
    assert_close(d.log_prob(y).exp(), density, rtol=1e-5, atol=0)


@every_grid
def test_cdf_at_the_thresholds_equals_log_cdf(kind):
    d = make_random_binned(kind, 3)
    assert_close(d.cdf(d.grid.thresholds[:, None]).T, d.log_cdf.exp())
    assert not d.cdf(-math.inf).any()


@every_grid
def test_the_mean_and_the_samples_agree_with_the_quantiles(kind):
    d = make_random_binned(kind)
    values = d.icdf(make_midpoints(100_000)).minimum(d.grid.horizon)
    assert abs(d.mean - values.mean()) < 1e-4 * values.std()
    cdf_left, cdf_right = d.cdf_jump(d.sample((3000,)))
    assert (
        stats.kstest(cdf_left.lerp(cdf_right, torch.rand_like(cdf_left)), "uniform").pvalue > 1e-3
    )


@every_grid
@both_distributions
def test_crps_matches_scoringrules(kind, make_distribution):
    d = make_distribution(kind)
    ensemble = d.icdf(make_midpoints(20_000)).minimum(d.grid.horizon)
    inside = ensemble[[10, 300, 5000, 12_000, 19_000, 19_990]]
    for y in [*inside, *(inside + 0.3), ensemble[0] - 50, ensemble[-1] + 50]:
        capped = y.minimum(d.grid.horizon).item()
        expected = scoringrules.crps_ensemble(
            capped, ensemble.numpy(), estimator="qd", backend="numpy"
        )
        actual = metrics.crps(
            make_distribution(kind) if make_distribution is LogisticPositions else d, y
        ).item()
        assert actual == pytest.approx(
            expected, rel=2e-4 if make_distribution is make_random_binned else 5e-2
        )


@every_grid
def test_ordered_cdfs_give_ordered_quantiles(kind):
    grid = get_grid(kind)
    logits = torch.linspace(-9, 9, 40)[:, None] * torch.arange(len(grid.thresholds))
    q = metrics.quantiles(Binned(log_cumulative_softmax(logits), grid), [1e-6, 0.1, 0.5, 1 - 1e-6])
    assert (q[1:] >= q[:-1]).all() and (q[:, 1:] >= q[:, :-1]).all()


@every_grid
def test_gradients_reach_log_cdf(kind):
    grid = get_grid(kind)
    logits = torch.randn(len(grid.thresholds), dtype=torch.float64, requires_grad=True)
    p = make_midpoints(30)
    y = Binned(log_cumulative_softmax(logits), grid).icdf(p).detach()

    def compute_outputs(logits):
        d = Binned(log_cumulative_softmax(logits), grid)
        return d.log_prob(y), d.cdf(y), d.log_survival(y).exp(), d.mean, d.icdf(p).clamp_max(1e9)

    assert torch.autograd.gradcheck(compute_outputs, logits, fast_mode=True)


def test_plain_thresholds_are_uniform_with_exponential_tails():
    d = Binned(torch.tensor([0.2, 0.2, 0.6, 1.0]).double().log(), [0.0, 1.0, 3.0])
    expected = [-math.inf, -math.log(2), 2, 3 + 2 * math.log(2), math.inf]
    assert d.icdf(torch.tensor([0, 0.1, 0.4, 0.8, 1]).double()).tolist() == pytest.approx(expected)


def test_empty_bins_are_never_drawn():
    d = Binned(torch.tensor([0, 0, 0.5, 0.5, 1, 1]).log(), [0.0, 1, 2, 3, 4])
    assert d.icdf(torch.tensor([0.0, 0.25, 0.75, 1])).tolist() == pytest.approx([1, 1.5, 3.5, 4])
    assert metrics.quantiles(d, [0.25, 0.75]).tolist() == pytest.approx([1.5, 3.5])
    assert d.mean.item() == pytest.approx(2.5)
    assert d.log_prob(0.5) == -math.inf and d.cdf(0.5) == 0


def test_bin_rounded_to_zero_mass_has_finite_log_prob():
    d = Binned(torch.tensor([-2.0, -1.0, -1.0, 0.0]), [0.0, 1.0, 2.0])
    assert -20 < d.log_prob(1.5) < -15


def test_far_tails_do_not_underflow():
    d = Binned(log_cumulative_softmax(torch.tensor([-500.0, 0, -60])), [0.0, 1.0])
    assert d.log_prob(-1000.0).item() == pytest.approx(-1500)
    assert d.log_survival(1001.0).item() == pytest.approx(-1060)


def test_shapes_match_torch_distributions():
    d, normal = make_random_binned("zeros", 2, 3), torch.distributions.Normal(torch.zeros(2, 3), 1)
    assert d.batch_shape == (2, 3) and d.event_shape == () and d.mean.shape == (2, 3)
    assert d.sample((5, 4)).shape == (5, 4, 2, 3) and d.expand((7, 2, 3)).sample().shape == (
        7,
        2,
        3,
    )
    for shape in [(), (3,), (2, 1), (4, 1, 1), (4, 2, 3)]:
        value = torch.rand(shape)
        for method in ("cdf", "icdf", "log_prob"):
            actual = getattr(d, method)(value)
            assert actual.shape == getattr(normal, method)(value).shape
            row = getattr(Binned(d.log_cdf[1, 2], d.grid), method)
            assert_close(actual[..., 1, 2], row(value.expand_as(actual)[..., 1, 2]))
    assert torch.distributions.Independent(d, 1).log_prob(d.sample()).shape == (2,)


def test_empty_batch_gives_empty_results():
    d = make_random_binned("counts", 0)
    assert d.mean.shape == d.sample().shape == (0,) and metrics.quantiles(d).shape == (0, 19)


@every_grid
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernels_agree_with_torch(kind, variant, monkeypatch):
    activate_backend(variant, monkeypatch)
    monkeypatch.setattr(binned, "CHUNK_SIZE", 500)
    for dtype, size, threads in ((torch.float32, 8, 1), (torch.float64, 37, 2)):
        torch.set_num_threads(threads)
        grid = get_grid(kind, size)
        logits = 3 * torch.randn(len(grid.thresholds), 3, 301, dtype=dtype)
        logits[1:, 0, ::2][torch.rand(len(logits) - 1, 151) < 0.5] = -math.inf
        log_cdf = log_cumulative_softmax(logits.movedim(0, -1))
        d = Binned(log_cdf.mT.contiguous().mT[0] if threads == 2 else log_cdf, grid)
        levels, y = torch.rand(11).double(), d.sample().roll(1).clamp_max(1e4).to(dtype)
        y[..., ::3] += 5 * torch.randn(101)
        with expect_kernels("quantiles", "crps"):
            actual = metrics.quantiles(d, levels), d.crps(y)
        with monkeypatch.context() as patch, expect_kernels():
            disable_kernels(patch)
            assert_close(actual[0], metrics.quantiles(Binned(d.log_cdf, grid), levels))
            error = 100 * torch.finfo(dtype).eps
            assert_close(actual[1], d.crps(y), rtol=error, atol=error * actual[1].mean())


def test_per_sample_gradients_match_autograd():
    grid, logits, y = get_grid("zeros"), torch.randn(5, 8), torch.rand(5)

    def compute_loss(logits, y):
        return Binned(log_cumulative_softmax(logits), grid).log_prob(y).sum()

    per_sample = torch.func.vmap(torch.func.grad(compute_loss))(logits, y)
    assert_close(
        per_sample, torch.autograd.grad(compute_loss(logits.requires_grad_(), y), logits)[0]
    )


def test_results_follow_dtype_and_meta_device():
    log_cdf = torch.tensor([0.2, 0.6, 1.0]).log()
    d = Binned(log_cdf.half(), torch.tensor([0.0, 1.0]))
    assert d.sample().dtype == d.mean.dtype == d.cdf(0.5).dtype == torch.float32
    assert Binned(log_cdf, [1e9, 1e9 + 1]).icdf(0.4).item() == pytest.approx(1e9 + 0.5, abs=1e-5)
    d = Binned(log_cdf.to("meta"), [0.0, 1.0])
    assert all(x.is_meta for x in (d.mean, d.sample(), d.cdf(0.5), d.icdf(0.5), d.log_prob(0.5)))


def test_rounding_in_log_cdf_is_repaired():
    cdf = torch.tensor([0.5, 0.5 - 1e-7, 1.0, 1.0], dtype=torch.float64)
    d = Binned(floored_log(cdf), [0.0, 1.0, 2.0])
    assert (d.log_cdf.diff() >= 0).all() and d.cdf(math.inf) == 1


@pytest.mark.parametrize(
    ("log_cdf", "match"),
    [
        ([0.2, 0.6, 1.0], "floored_log"),
        ([-1.0, -2.0, 0.0], "must not fall"),
        ([-3.0, -2.0, -1.0], "last column"),
        ([-1.0, 0.0], "last column"),
        ([math.nan, -1.0, 0.0], "NaN"),
    ],
)
def test_invalid_log_cdf_raises(log_cdf, match):
    with pytest.raises(ValueError, match=f"log_cdf must.*{match}|log_cdf {match}"):
        Binned(torch.tensor(log_cdf), [0.0, 1.0])


def test_invalid_level_or_target_raises():
    d = make_random_binned("plain")
    for call in (lambda: d.icdf(1.5), lambda: d.icdf(math.nan), lambda: d.cdf(math.nan)):
        with pytest.raises(ValueError, match="value must"):
            call()


def test_truncated_upper_tail_has_consistent_quantiles_and_crps():
    grid = build_grid(torch.rand(500).double(), 8, None, None, bounds=(0, 1))
    distribution = Binned(torch.linspace(0.05, 1, 8).double().pow(2).log(), grid)
    levels = (torch.arange(4000).double() + 0.5) / 4000
    quantiles = distribution.quantiles(levels)
    torch.testing.assert_close(distribution.cdf(quantiles), levels)

    y = torch.tensor(0.99).double()
    pinball_losses = (quantiles - y) * ((quantiles > y).double() - levels)
    assert distribution.crps(y).item() == pytest.approx(2 * pinball_losses.mean().item(), rel=1e-5)
