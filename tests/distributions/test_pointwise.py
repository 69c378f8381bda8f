"""The special functions' kernels, against their reference implementations."""

import math

import pytest
import torch
from helpers.kernel_calls import disable_kernels, expect_kernels
from helpers.tensors import compute_value_and_grads
from torch import distributions as td
from torch.func import vmap
from torch.testing import assert_close

from cmtp2_ext import log_cdf_of
from cmtp2_ext.distributions.location_scale import Normal

FAMILIES = {
    "Normal": td.Normal,
    "StudentT": lambda a, b: td.StudentT(a, 1.0, b),
    "Gamma": td.Gamma,
    "Poisson": lambda a, b: td.Poisson(a * b),
    "NegativeBinomial": lambda a, b: td.NegativeBinomial(a, logits=b.log()),
}
THRESHOLDS = [0.01, 1.0, 3.0, 40.0, 1e4]


def run_kernel_and_reference(monkeypatch, kernel_name, function, *inputs):
    with expect_kernels(kernel_name):
        actual = compute_value_and_grads(function, inputs)
    with torch.no_grad(), expect_kernels(kernel_name):
        assert_close(function(*inputs), actual[0], rtol=0, atol=0, equal_nan=True)
    disable_kernels(monkeypatch)
    with expect_kernels():
        return actual, compute_value_and_grads(function, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_normal_kernel_matches_reference_in_both_tails(variant, monkeypatch, dtype):
    magnitudes = torch.logspace(-3, 9, 1500)
    z = (
        torch.cat([-magnitudes, torch.linspace(-40, 12, 2001), magnitudes[:400]])
        .to(dtype)
        .view(47, 83)
        .T
    )
    actual, expected = run_kernel_and_reference(
        monkeypatch, "normal_log_cdf", Normal.standard_log_cdf, z
    )
    assert_close(actual, expected, rtol=3e-5 if dtype == torch.float32 else 1e-12, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_second_derivative_is_accurate_in_the_left_tail(dtype):
    z = torch.linspace(-45, -3, 200, dtype=dtype, requires_grad=True)
    (grad,) = torch.autograd.grad(Normal.standard_log_cdf(z).sum(), z, create_graph=True)
    (second_derivative,) = torch.autograd.grad(grad.sum(), z)
    exact = z.detach().double()
    hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(exact * -math.sqrt(0.5))
    assert_close(second_derivative.double(), -hazard * (exact + hazard), rtol=1e-3, atol=0)


def test_normal_log_cdf_handles_infinity_and_nan(variant):
    z = torch.tensor([-math.inf, 0, math.inf, math.nan])
    expected = torch.tensor([-math.inf, -math.log(2), 0, math.nan])
    assert_close(Normal.standard_log_cdf(z), expected, equal_nan=True)
    assert_close(Normal.standard_log_cdf(z[1]), expected[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_match_reference_over_many_orders_of_magnitude(variant, monkeypatch, family):
    a, b = (3 * torch.randn(2, 67, dtype=torch.float64)).exp()
    kernel_name = "normal_log_cdf" if family == "Normal" else "quadrature"
    actual, expected = run_kernel_and_reference(
        monkeypatch, kernel_name, lambda a, b: log_cdf_of(FAMILIES[family](a, b), THRESHOLDS), a, b
    )
    assert_close(actual[0], expected[0], rtol=1e-8, atol=1e-300)
    assert_close(actual[1:], expected[1:], rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("family", FAMILIES)
def test_second_derivatives_forward_mode_and_vmap_are_correct(family):
    def compute_log_cdf(values):
        return log_cdf_of(FAMILIES[family](*values.exp()), THRESHOLDS[1:3])

    values = torch.randn(2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        compute_log_cdf, values, check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(compute_log_cdf, values)
    z = values.detach()
    assert_close(vmap(Normal.standard_log_cdf)(z), Normal.standard_log_cdf(z))


def test_same_bits_on_any_number_of_threads_and_beside_any_rows(variant):
    def sum_log_cdfs(a, b):
        return sum(log_cdf_of(make(a, b), THRESHOLDS) for make in FAMILIES.values())

    # Float32 results hide the last bits of torch's own float64 steps, which vary with the index.
    a, b = torch.rand(2, 3000) * 5 + 0.1
    expected = sum_log_cdfs(a, b)
    torch.set_num_threads(3)
    assert torch.equal(sum_log_cdfs(a[5:], b[5:]), expected[5:])
