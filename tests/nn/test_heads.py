"""Log-CDF functions and heads."""

import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch as safetensors
import torch
from helpers.kernel_calls import disable_kernels, expect_kernels
from helpers.targets import GRIDS, get_grid
from scipy import stats
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import (
    CumulativeSoftmaxHead,
    Grid,
    LogisticHead,
    NormalHead,
    floored_log,
    log_cumulative_softmax,
    metrics,
    tail_dense_thresholds,
)

GRID = [-1.0, 0.5, 2.0]
HEADS = [CumulativeSoftmaxHead, NormalHead, LogisticHead]
SCIPY_PAIRS = [(NormalHead, stats.norm), (LogisticHead, stats.logistic)]


def test_floored_log_adds_eps_in_float32():
    cdf = torch.tensor([0.0, 0.3, 1.0])
    assert torch.equal(floored_log(cdf), (cdf + 1e-6).log())
    assert torch.equal(floored_log(cdf.half()), (cdf.half().float() + 1e-6).log())


@pytest.mark.parametrize("spread", [1, 30, 300, 3000])
@pytest.mark.parametrize("bin_count", [1, 2, 5, 32, 33])
def test_log_cumulative_softmax_matches_logcumsumexp(spread, bin_count):
    logits, grad_output = (
        (spread * torch.randn(50, bin_count)).requires_grad_(),
        torch.randn(50, bin_count),
    )
    actual, expected = (
        log_cumulative_softmax(logits),
        logits.double().log_softmax(-1).logcumsumexp(-1),
    )
    assert not actual[:, -1].any() and (actual <= 0).all()
    assert_close(actual, expected.float(), rtol=1e-5, atol=1e-10)
    assert_close(
        *(torch.autograd.grad(y, logits, grad_output.to(y.dtype)) for y in (actual, expected))
    )


def test_the_upper_tail_keeps_its_mass():
    assert log_cumulative_softmax(torch.tensor([0.0, -50.0]))[0].item() == pytest.approx(
        -math.exp(-50), rel=1e-5, abs=0
    )


def test_empty_bins_have_zero_gradient():
    logits = torch.tensor([-math.inf, 0, -math.inf, 0, -math.inf], requires_grad=True)
    log_cdf = log_cumulative_softmax(logits)
    assert_close(log_cdf.exp(), torch.tensor([0, 0.5, 0.5, 1, 1]))
    log_cdf[1:].sum().backward()
    assert_close(logits.grad, torch.tensor([0.0, 1, 0, -1, 0]))


@pytest.mark.parametrize("head", HEADS)
def test_first_and_second_derivatives_pass_gradcheck(head):
    head = head(GRID)
    output = torch.randn(3, head.in_features, dtype=torch.float64, requires_grad=True)
    grad_output = torch.tensor([[0.0, 1, 0, 2]], dtype=torch.float64).repeat(3, 1).requires_grad_()
    assert torch.autograd.gradcheck(head, output, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(head, output, grad_output)


@pytest.mark.parametrize(("head", "oracle"), SCIPY_PAIRS)
def test_location_scale_log_cdf_and_nll_match_scipy(head, oracle):
    head, output, y = head(GRID), torch.randn(9, 2, dtype=torch.float64), torch.randn(9)
    oracle = oracle(output[:, :1].numpy(), output[:, 1:].exp().numpy())
    assert_close(head(output).numpy(), oracle.logcdf([*GRID, np.inf]))
    assert head.nll(output, y).item() == pytest.approx(-oracle.logpdf(y[:, None]).mean())


def test_normal_gradient_is_accurate_in_far_tails():
    output = torch.tensor([[1e5, 0.0], [-1e5, 0.0], [0.0, 0.0]], requires_grad=True)
    log_cdf = NormalHead([0.0])(output)
    log_cdf.sum().backward()
    assert not log_cdf[:, -1].any()
    assert_close(output.grad[:, 0], torch.tensor([-1e5, 0.0, -math.sqrt(2 / math.pi)]))


@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 3e-5), (torch.float64, 1e-12)])
def test_normal_matches_scipy_across_formula_boundaries(dtype, rtol):
    z = (torch.arange(-200, 48, dtype=dtype) / 4).requires_grad_()
    actual = NormalHead([0.0])(torch.stack([-z, 0 * z.detach()], -1))[:, 0]
    exact = z.detach().double().numpy()
    expected = stats.norm.logcdf(exact)
    assert_close(actual.detach().double().numpy(), expected, rtol=rtol, atol=0)
    grad = torch.autograd.grad(actual.sum(), z)[0].double().numpy()
    assert_close(grad, np.exp(stats.norm.logpdf(exact) - expected), rtol=rtol, atol=0)


def test_softmax_nll_and_roughness_match_closed_forms():
    head, mass = CumulativeSoftmaxHead(GRID), torch.tensor([0.1, 0.2, 0.3, 0.4])
    logits, y = mass.log().expand(4, 4), torch.tensor([-1.0, -0.9, 2.0, 99.0])
    for targets in (y, y[:, None], y.double()):
        assert_close(head.nll(logits, targets), -mass.log().mean())
    assert head.nll(logits, y * math.nan).isnan()
    assert head.roughness(torch.tensor([[0.0, 1, 4, 9]])) == 4
    assert CumulativeSoftmaxHead([0]).roughness(torch.ones(3, 2)) == 0


@pytest.mark.parametrize("head", HEADS)
def test_weight_repeats_a_row_under_each_reduction(head):
    head, y, counts = head(GRID), torch.randn(6), torch.tensor([1, 0, 3, 2, 0, 1])
    output = torch.randn(6, head.in_features, requires_grad=True)
    for event in (None, torch.tensor([1, 1, 0, 1, 0, 0])):
        rows = torch.arange(6).repeat_interleave(counts)
        repeated = {"y": y[rows], "event": None if event is None else event[rows]}
        weighted = {"y": y.masked_fill(counts == 0, math.inf), "event": event, "weight": counts}
        for reduction in ("mean", "sum"):
            actual = head.nll(output, **weighted, reduction=reduction)
            expected = head.nll(output[rows], **repeated, reduction=reduction)
            assert_close(actual, expected)
            assert_close(*(torch.autograd.grad(loss, output) for loss in (actual, expected)))
        row_losses = head.nll(output, y, event=event, reduction="none")
        assert_close(head.nll(output, **weighted, reduction="none"), row_losses * counts)


@pytest.mark.parametrize("kind", GRIDS)
def test_a_censored_row_counts_its_survival(kind):
    head = CumulativeSoftmaxHead(get_grid(kind))
    logits = torch.randn(300, head.in_features, dtype=torch.float64, requires_grad=True)
    d, event = head.distribution(logits), torch.rand(300) < 0.3
    y = d.sample().clamp_max(1e6)
    actual = head.nll(logits, y, event=event, reduction="none")
    assert_close(actual[event], head.nll(logits, y, reduction="none")[event])
    assert_close(actual[~event], -d.log_survival(y)[~event])
    assert (
        torch.autograd.grad(actual[actual.isfinite()].sum(), logits)[0][actual.isfinite()]
        .isfinite()
        .all()
    )


@pytest.mark.parametrize(("head", "oracle"), SCIPY_PAIRS)
def test_location_scale_distribution_matches_scipy(head, oracle):
    head, output = head(GRID), torch.randn(9, 2, dtype=torch.float64)
    d, oracle = head.distribution(output), oracle(output[:, 0].numpy(), output[:, 1].exp().numpy())
    y, event = 9 * torch.randn(9).double(), torch.arange(9) < 4
    assert_close(d.cdf(y).numpy(), oracle.cdf(y), rtol=1e-9, atol=0)
    assert_close(d.log_prob(y).numpy(), oracle.logpdf(y))
    assert_close(d.icdf(1e-9).numpy(), oracle.ppf(1e-9))
    assert_close((d.mean.numpy(), d.variance.numpy()), oracle.stats())
    assert stats.kstest(d.cdf(d.sample((300,))).flatten(), "uniform").pvalue > 1e-3
    expected = -np.where(event, oracle.logpdf(y), oracle.logsf(y)).mean()
    assert head.nll(output, y, event=event).item() == pytest.approx(expected)
    assert metrics.nll(d, y, event=event).item() == pytest.approx(expected)


def test_a_parametric_head_is_exact_beyond_its_grid():
    d = NormalHead(torch.linspace(-4.5, 4.5, 31)).distribution(torch.tensor([4.71, 0.0]))
    assert isinstance(d, torch.distributions.Normal)
    assert metrics.quantiles(d, [0.95]).item() == pytest.approx(6.3549, abs=1e-4)


@pytest.mark.parametrize("uses_kernel", [True, False])
def test_the_normal_has_no_kink_on_a_threshold(monkeypatch, uses_kernel):
    if not uses_kernel:  # as on a GPU
        disable_kernels(monkeypatch)
    for name in ("clamp", "clamp_min", "clamp_max", "relu", "abs"):  # as if torch chose 0 there
        monkeypatch.setattr(torch.Tensor, name, detach_at_zero(getattr(torch.Tensor, name)))
    output = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    with expect_kernels("normal_log_cdf") if uses_kernel else expect_kernels():
        NormalHead([0.0])(output)[0].backward()
    assert output.grad[0].item() == pytest.approx(-math.sqrt(2 / math.pi))


def detach_at_zero(method):
    return lambda x, *args: method(torch.where(x == 0, x.detach(), x), *args)


def test_python_floats_put_a_target_in_the_bin_that_it_ends():
    head, logits = CumulativeSoftmaxHead([0.1, 0.7]), torch.tensor([0.2, 0.3, 0.5]).log()
    for y in (torch.tensor(0.7, dtype=torch.float64), torch.tensor(0.7)):
        assert head.nll(logits, y).item() == pytest.approx(-math.log(0.3))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("assign", [False, True])
def test_format_1_loads_as_plain_thresholds(head, assign):
    """The file is nn.Sequential(nn.Identity(), NormalHead(GRID)).state_dict() at commit 4290534."""
    stored = torch.load(Path(__file__).parents[1] / "data/head_format_1.pt", weights_only=True)
    model = nn.Sequential(nn.Identity(), head(tail_dense_thresholds(torch.arange(9), 4)))
    model.load_state_dict(stored, assign=assign)
    assert_close(model[1].grid.state(), Grid(torch.tensor(GRID)).state())
    assert list(stored) == ["1.thresholds"]
    assert model(torch.zeros(2, model[1].in_features).bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("assign", [False, True])
def test_format_2_loads_with_its_bin_shapes(head, assign):
    """Commit 47411e1 wrote the file, from a Sequential of Identity and a head for counts."""
    stored = torch.load(Path(__file__).parents[1] / "data/head_format_2.pt", weights_only=True)
    model = nn.Sequential(nn.Identity(), head([0.0, 1.0, 2.0, 3.0]))
    model.load_state_dict(stored, assign=assign)
    grid = model[1].grid
    assert grid.thresholds.tolist() == [0.5, 1.5, 5.5, 17.5, math.inf]
    assert grid.bounds.tolist() == [[0, 1, 2, 6, 18], [0, 1, 5, 17, math.inf]]
    uniform = CumulativeSoftmaxHead(grid).distribution(torch.zeros(5, dtype=torch.float64))
    assert uniform.mean.item() == pytest.approx(8.125)
    assert metrics.quantiles(uniform, [0.1, 0.5, 0.99]).tolist() == [0, 3, 39]


@pytest.mark.parametrize("kind", ["zeros", "cap", "counts", "censored"])
def test_a_state_loads_into_a_head_built_from_other_data(kind):
    trained, fresh = CumulativeSoftmaxHead(get_grid(kind)), CumulativeSoftmaxHead(torch.arange(7.0))
    state = safetensors.load(safetensors.save(trained.state_dict()))
    assert sorted(state) == ["bounds", "step", "tail_scales", "thresholds"]
    fresh.load_state_dict(state)
    assert_close(fresh.grid.state(), get_grid(kind).state(), rtol=0, atol=0)


def test_loading_does_not_modify_the_original_grid():
    grid = Grid(GRID)
    NormalHead(grid).load_state_dict(NormalHead([4.0, 5, 6]).state_dict())
    assert grid.thresholds.tolist() == [*GRID, math.inf]


def test_mismatched_state_raises():
    head = NormalHead(GRID)
    with pytest.raises(RuntimeError, match="size mismatch"):
        head.load_state_dict(NormalHead(torch.arange(5.0)).state_dict())
    assert head.thresholds.dtype == torch.float64
    with pytest.raises(RuntimeError, match=r"Missing.*tail_scales"):
        head.load_state_dict({"thresholds": head.thresholds, "bounds": head.bounds})


@pytest.mark.parametrize("cast", ["float", "half", "bfloat16"])
def test_casting_never_rounds_the_grid(cast):
    model = getattr(nn.Sequential(NormalHead(get_grid("normal"))), cast)()
    assert_close(model[0].grid.state(), get_grid("normal").state(), rtol=0, atol=0)
    assert NormalHead(torch.tensor(GRID)).double().thresholds.dtype == torch.float64


@pytest.mark.parametrize("head", HEADS)
def test_head_built_on_meta_device_recovers_its_grid(head):
    grid = get_grid("zeros")
    with torch.device("meta"):
        heads = head(grid), head(list(range(7))), head(torch.arange(7.0))
        for built in heads:
            assert built.thresholds.is_meta
            assert built(torch.zeros(3, built.in_features)).shape == (3, 8)
    assert_close(heads[0].to_empty(device="cpu").grid.state(), grid.state())
    heads[1].load_state_dict(grid.state(), assign=True)
    heads[2].to_empty(device="cpu").load_state_dict(grid.state())
    for built in heads:
        assert_close(built.grid.state(), grid.state())


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"y": torch.zeros(4)}, "y must have one value a row"),
        ({"weight": torch.tensor([1.0, -1])}, "weight must be finite and at least 0"),
        ({"weight": torch.tensor([1.0, math.nan])}, "weight must be finite"),
        ({"weight": torch.zeros(2)}, "weight must be above 0"),
        ({"weight": torch.ones(3)}, "weight must have one value a row"),
        ({"event": torch.tensor([1, 2])}, "event must be true or 1"),
        ({"reduction": "max"}, "reduction must be one of"),
    ],
)
def test_invalid_nll_arguments_raise(head, options, match):
    head = head(GRID)
    with pytest.raises(ValueError, match=match):
        head.nll(torch.zeros(2, head.in_features), **{"y": torch.zeros(2), **options})


def test_wrong_input_width_raises():
    with pytest.raises(ValueError, match="in_features"):
        CumulativeSoftmaxHead(GRID)(torch.zeros(5, 3))
