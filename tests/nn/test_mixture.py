"""The estimator's model keeps the stochastic order for any weights, and agrees with itself."""

import math

import pytest
import torch
from helpers.targets import draw_targets, get_grid, make_midpoints
from torch.testing import assert_close

from cmtp2_ext import metrics
from cmtp2_ext.distributions.thresholds import build_grid
from cmtp2_ext.nn.mixture import MixtureNetwork
from cmtp2_ext.nn.transformation import compute_intervals

DIRECTIONS = [1, -1, 0]
LEVELS = [1e-9, 0.05, 0.3, 0.5, 0.7, 0.95, 1 - 1e-9]
KINDS = [
    "normal",
    "long tail",
    "zeros",
    "cap",
    "inner point mass",
    "counts",
    "ratings",
    "censored days",
]
every_kind = pytest.mark.parametrize("kind", [*KINDS, "bounded", "bounded counts"])
every_link = pytest.mark.parametrize("component_count", [1, 3])


def build_network(kind, component_count, scale):
    if kind == "bounded":
        grid = build_grid(draw_targets("normal").sigmoid(), 8, None, None, (0, 1))
    elif kind == "bounded counts":
        grid = build_grid(draw_targets("large counts").clamp_max(35), 8, None, None, (1.5, 35))
    else:
        grid = get_grid(kind)
    low, high = grid.bounds
    point_bins = ((low == high) & low.isfinite()).nonzero().flatten().tolist()
    network = MixtureNetwork(
        DIRECTIONS,
        grid,
        component_count=component_count,
        point_mass_bin=point_bins[0] if point_bins else None,
        width=16,
        members=2,
    ).double()
    for parameter in network.parameters():
        parameter.data.normal_(0, scale)
    network.head.slope_factors.log_normal_(0, scale)
    return network.requires_grad_(False)


@every_kind
@every_link
@pytest.mark.parametrize("scale", [0.3, 2])
def test_quantiles_and_mean_are_monotone_for_any_weights(kind, component_count, scale):
    network = build_network(kind, component_count, scale)
    far = torch.logspace(1, 300, 4, dtype=torch.float64)
    values = torch.cat([-far.flip(0), torch.linspace(-3, 3, 25).double(), far])
    for column in (0, 1):
        x = torch.randn(12, 1, 3, dtype=torch.float64)
        x = x.masked_fill(torch.rand(x.shape) < 0.1, math.nan).repeat(1, len(values), 1)
        x[..., column] = values * DIRECTIONS[column]
        distribution = network.head.distribution(network.output(x))
        quantiles, means = metrics.quantiles(distribution, LEVELS), distribution.mean
        low, high = network.head.bounds
        assert ((low[0] <= quantiles) & (quantiles <= high[-1])).all() and means.isfinite().all()
        predictions = torch.cat([quantiles, means[..., None]], -1).clamp_max(1e300)
        assert (predictions.diff(dim=1) >= -1e-9 * predictions[:, 1:].abs().clamp_min(1)).all()
        assert (predictions[..., :-1].diff() >= 0).all()


@every_kind
@every_link
def test_cdf_quantiles_mean_and_likelihood_agree(kind, component_count):
    head = build_network(kind, component_count, 0.15).head
    output = torch.tensor([[-2.0, -1, 1], [0.3, -0.3, -1], [2.5, -1, -4]], dtype=torch.float64)
    output = output[:, : head.in_features]
    distribution, grid = head.distribution(output), head.grid
    assert_close(distribution.cdf(grid.thresholds[:-1, None]).T, head(output)[:, :-1].exp())

    levels = make_midpoints(10_000)[:, None]
    y = distribution.icdf(levels)
    lower, upper = distribution.cdf_jump(y)
    is_rounded = ((y - grid.bounds[0, 0]).abs() < 1e-9) | ((y - grid.bounds[1, -1]).abs() < 1e-9)
    assert ((lower <= levels + 1e-5) & (levels <= upper + 1e-5) | is_rounded).all()
    assert_close(distribution.mean, y.clamp_max(grid.horizon).mean(0), rtol=0.03, atol=0.03)

    y = y[3777::1001]
    lower, upper = distribution.cdf_jump(y)
    density = (distribution.cdf(y + 1e-7) - distribution.cdf(y)) / 1e-7
    expected = torch.where(upper > lower, upper - lower, density)
    assert_close(distribution.log_prob(y).exp(), expected, rtol=1e-3, atol=1e-6)

    y = y[0].clamp_max(1e6)
    masses = torch.nn.functional.pad(head(output).exp(), (1, 0)).diff()
    expected = -masses.gather(1, grid.bins(y)[:, None])[:, 0].log()
    assert_close(head.interval_nll(output, compute_intervals(grid, y, None).double()), expected)


@pytest.mark.parametrize(("kind", "sign"), [("zeros", -1), ("cap", 1), ("inner point mass", 0)])
def test_point_mass_probability_moves_as_its_position_allows(kind, sign):
    x = torch.randn(30, 3, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(build_network(kind, 1, 0.5).output(x)[:, 2].sum(), x)
    assert (gradient[:, 0].sign() == sign).all() and (gradient[:, 1].sign() == -sign).all()
    assert gradient[:, 2].all()
