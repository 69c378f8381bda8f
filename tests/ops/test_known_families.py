"""Families that are known to satisfy the inequality, or to violate it."""

import pytest
import torch
from scipy import stats
from torch.nn.functional import logsigmoid, pad
from torch.special import log_ndtr, ndtri

from cmtp2_ext import diagnose, floored_log, lattice_points


def make_linspace(start, end, steps):
    return torch.linspace(start, end, steps, dtype=torch.float64)


A, B = make_linspace(-3, 3, 7)[:, None], make_linspace(-6, 6, 5)
U, V = make_linspace(0.05, 0.95, 7)[:, None], make_linspace(0.05, 0.95, 5)
WIDENING_A = make_linspace(0, 3, 7)[:, None]


def compute_gamma_log_cdf():
    a = make_linspace(1, 4, 7)[:, None]
    return torch.tensor(
        stats.gamma.logcdf(make_linspace(1, 40, 5), 2 + (a + 1) ** 2, scale=1 - (-10 * a).exp())
    )


def compute_gaussian_copula(rho):
    return log_ndtr((ndtri(V) - rho * ndtri(U)) / (1 - rho**2) ** 0.5)


def compute_fgm_copula(theta):
    return (V + theta * V * (1 - V) * (1 - 2 * U)).log()


def compute_clayton_copula(theta):
    return (U ** (-theta - 1) * (U**-theta + V**-theta - 1) ** (-1 / theta - 1)).log()


def compute_frank_copula(theta):
    u, v, one = ((-theta * x).expm1() for x in (U, V, torch.ones((), dtype=torch.float64)))
    return ((u + 1) * v / (one + u * v)).log()


CAUCHY = (0.5 + (B - A).atan() / torch.pi).log()
TP2_FAMILIES = {
    "normal": log_ndtr(B - A),
    "logistic": logsigmoid(B - A),
    "gamma": compute_gamma_log_cdf(),
    "gaussian copula": compute_gaussian_copula(0.6),
    "fgm": compute_fgm_copula(0.8),
    "clayton": compute_clayton_copula(2),
    "frank": compute_frank_copula(4),
    "widening normal from 2 on": log_ndtr(
        (make_linspace(2, 8, 5) - WIDENING_A) / (1 + WIDENING_A / 2)
    ),
}
NON_TP2_FAMILIES = {
    "gaussian copula": compute_gaussian_copula(-0.6),
    "fgm": compute_fgm_copula(-0.8),
    "frank": compute_frank_copula(-4),
    "cauchy": CAUCHY,
    "widening normal": log_ndtr((B - WIDENING_A) / (1 + WIDENING_A / 2)),
    "floored normal": floored_log(log_ndtr(B - A).exp()),
}


@pytest.mark.parametrize("family", TP2_FAMILIES)
def test_tp2_family_has_zero_penalty(chain_backend, family):
    assert chain_backend.chain(pad(TP2_FAMILIES[family], (0, 1)), None) < 1e-14


@pytest.mark.parametrize("family", NON_TP2_FAMILIES)
def test_non_tp2_family_has_positive_penalty(chain_backend, family):
    assert chain_backend.chain(pad(NON_TP2_FAMILIES[family], (0, 1)), None) > 1e-3


def test_cauchy_is_stochastically_increasing_but_not_tp2():
    report = diagnose(pad(CAUCHY, (0, 1)), None)
    assert report.rises_stochastically and report.violation_rate > 0


def test_floor_causes_spurious_violation_above_11():
    log_cdf = floored_log(
        log_ndtr(make_linspace(-6, 6, 49) - make_linspace(-3, 3, 25)[:, None]).exp()
    )
    assert diagnose(log_cdf, None).worst.violation > 11


def compute_model_penalty(backend, model, a):
    return backend.lattice(*map(model, (a, *lattice_points(a))))


def test_lattice_penalty_separates_additive_from_mtp2_models(backend):
    a = torch.randn(6, 2, dtype=torch.float64)

    def compute_additive_log_cdf(x):
        return log_ndtr(B - x.sum(1, keepdim=True))

    assert (
        compute_model_penalty(backend, lambda x: log_ndtr(B - x[:, :1]) + log_ndtr(B - x[:, 1:]), a)
        < 1e-13
    )
    assert (
        compute_model_penalty(backend, lambda x: log_ndtr(B - x.amax(1, keepdim=True)), a) < 1e-13
    )
    assert compute_model_penalty(backend, compute_additive_log_cdf, a) > 1e-3
    assert backend.chain(compute_additive_log_cdf(a * torch.tensor([1, 0]) + 0.3), a[:, 0]) < 1e-13


def test_additive_counterexample_has_known_penalty(backend):
    value = compute_model_penalty(
        backend, lambda x: log_ndtr(1 - x.sum(1, keepdim=True)), torch.eye(2)
    )
    assert value.item() == pytest.approx(0.62748, abs=1e-5)


def test_two_independent_outcomes_have_zero_penalty(backend):
    joint = log_ndtr(B - A)[:, :, None] + logsigmoid(B[:3] - A)[:, None, :]
    assert backend.chain(joint, None, grid_dims=2) < 1e-13
    assert backend.chain(joint.flip(0), None, grid_dims=2) > 1e-3
