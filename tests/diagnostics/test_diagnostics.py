import io
import itertools
import math

import matplotlib.pyplot as plt
import pytest
import torch
from helpers.models import (
    GRID,
    FunctionModel,
    build_additive_model,
    build_mlp,
    compute_normal_log_cdf,
)
from helpers.tensors import make_random_log_cdf
from torch import nn

from cmtp2_ext import diagnose, diagnose_model, reference
from cmtp2_ext.diagnostics import diagnose as diagnose_module
from cmtp2_ext.diagnostics import model as model_module

plt.switch_backend("agg")


def compute_violation_at(log_cdf, chain, rows, thresholds):
    (low, high), (b, c) = log_cdf[chain][list(rows)], thresholds
    return reference.violation(
        low[b], high[c], low[tuple(map(min, b, c))], high[tuple(map(max, b, c))]
    ).item()


@pytest.mark.parametrize("grid", [(4,), (2, 3)])
def test_report_matches_loop_oracle(grid):
    log_cdf, a = make_random_log_cdf(2, 5, *grid), torch.randint(4, (2, 5))
    points = list(itertools.product(*map(range, grid)))
    values = [
        compute_violation_at(log_cdf, c, (i, j), thresholds)
        for c, i, j in itertools.product(range(2), range(5), range(5))
        for thresholds in itertools.product(points, points)
        if a[c, i] < a[c, j]
    ]
    total = 2 * 10 * len(points) ** 2
    report = diagnose(log_cdf, a, grid_dims=len(grid), tolerance=0.5)
    worst = report.worst
    assert report.exact and report.standard_error == 0
    assert report.mean_violation == pytest.approx(sum(values) / total)
    assert report.violation_rate == pytest.approx(sum(v > 0.5 for v in values) / total)
    assert (
        worst.violation
        == max(values)
        == compute_violation_at(log_cdf, worst.chain, worst.rows, worst.thresholds)
    )
    assert worst.a == tuple(a[worst.chain][list(worst.rows)].tolist())
    (mesh,) = report.plot().axes[0].collections
    assert mesh.get_array().tolist() == report.local_violations.T.tolist()


@pytest.mark.parametrize("grid", [(6,), (3, 2)])
def test_sampled_rate_matches_exact_rate(monkeypatch, grid):
    log_cdf, a = make_random_log_cdf(3, 20, *grid).detach(), torch.randint(8, (3, 20))
    log_cdf[:, :, 0] = -math.inf
    exact = diagnose(log_cdf, a, grid_dims=len(grid))
    monkeypatch.setattr(diagnose_module, "MAX_ENUMERATED", 0)
    first, again, other = (
        diagnose(log_cdf, a, grid_dims=len(grid), samples=20_000, seed=s) for s in (0, 0, 1)
    )
    assert first == again != other and "sampled" in str(first)
    assert abs(first.violation_rate - exact.violation_rate) < 4 * first.standard_error < 0.02
    assert len(grid) > 1 or first.worst == exact.worst


def test_mean_is_sampled_past_the_pair_limit():
    row_count = 20_000  # copies of four rows, so a quarter of the pairs are ties
    distinct_rows = make_random_log_cdf(4, 2, 3).detach()
    a = torch.arange(row_count) * 4 // row_count
    report = diagnose(distinct_rows[a], a, grid_dims=2)
    expected = diagnose(distinct_rows, None, grid_dims=2).mean_violation * 6 / 8
    assert report.mean_violation == pytest.approx(expected, rel=0.02)


def test_the_stochastic_order_ignores_ties():
    log_cdf = torch.tensor([[0.5, 1], [0.7, 1], [0.4, 1]]).log()
    assert diagnose(log_cdf, torch.tensor([0, 0, 1])).rises_stochastically
    assert diagnose(log_cdf, None).largest_cdf_rise == pytest.approx(0.2)


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (4, 3), (0, 4, 3)])
def test_input_without_pairs_is_not_checked(shape):
    report = diagnose(torch.zeros(shape), torch.ones(shape[-2]))
    assert (report.violation_rate, report.worst, report.rises_stochastically) == (0, None, None)
    assert "not checked" in str(report) and report.plot().axes[0].get_title() == "not checked"


def test_infinite_violation_is_reported_and_plotted():
    report = diagnose(torch.tensor([[-math.inf, 0], [-1, 0]]), None)
    assert report.mean_violation == report.worst.violation == math.inf
    (mesh,) = report.plot().axes[0].collections
    assert mesh.get_array().max() == mesh.norm.vmax < math.inf


def test_local_violations_locate_the_decrease():
    a = torch.linspace(0, 10, 500)[torch.randperm(500)]
    dip = a - 2 * (a - 6).clamp(0, 1)  # The location falls from 6 to 7.
    report = diagnose(torch.special.log_ndtr(GRID * 3 - dip[:, None]), a)
    positions = report.positions[:-1][report.local_violations.any(1)]
    assert 5.7 < positions.min() < 6.1 and 6.6 < positions.max() < 7


def test_model_report_separates_features():
    x = torch.randn(100, 3)
    x[:, 1] = x[:, 1] > 0
    result = diagnose_model(
        build_additive_model(1, 1, 1), x, [1, -1, 0], names=["area", "age", "zip"]
    )
    area, age = result.features.values()
    assert list(result.features) == ["area", "age"]
    assert area.violation_rate == 0 and area.rises_stochastically
    assert age.violation_rate > 0.3 and age.worst.a == (1, 0) and not age.rises_stochastically
    assert result.violation_rate == age.violation_rate / 2
    assert "falls stochastically:  no" in str(result) and "lattice" not in str(result)


def test_lattice_rate_matches_chain_rate_only_for_one_feature():
    x, model = torch.randn(60, 1), FunctionModel(build_mlp(1))
    result = diagnose_model(model, x)  # With one feature, the lattice is the chain.
    assert (
        0
        < abs(result.lattice_violation_rate - result.violation_rate)
        < 4 * result.lattice_standard_error
    )
    both = diagnose_model(build_additive_model(1, 1), torch.randn(60, 2), [1, 1])
    assert both.violation_rate == 0 and both.lattice_violation_rate > 0.01


def test_diagnosis_is_seeded_and_has_no_side_effects():
    model, x = build_mlp(extra=nn.BatchNorm1d), torch.randn(50, 3).double()
    state = torch.get_rng_state()
    assert diagnose_model(model, x, [1, 1, 0]) == diagnose_model(model, x, [1, 1, 0])
    assert torch.equal(torch.get_rng_state(), state)
    assert model[1].training and model[1].num_batches_tracked == 0


def test_plot_renders_names_literally():
    name = "price_$_per_$m2"
    figure = diagnose_model(build_mlp(1), torch.randn(30, 1).double(), names=[name]).plot()
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    assert f">{name}<" in svg.getvalue()


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="NaN"):
        diagnose(torch.full((3, 2), math.nan), None)
    with pytest.raises(ValueError, match="floored_log"):
        diagnose(torch.ones(3, 2), None)
    with pytest.raises(ValueError, match="names"):
        diagnose_model(build_mlp(), torch.randn(9, 3), [1, 1, 1], names=["a", "a", "b"])
    x = torch.randn(9, 3).double()
    with pytest.raises(ValueError, match="no NaN or"):
        diagnose_model(build_mlp(), x.masked_fill(x > 1, math.nan), [1, 0, 0])
    with pytest.raises(TypeError, match="args must be a tuple"):
        diagnose_model(build_mlp(), x, [1, 0, 0], args=x)


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo().min])
@pytest.mark.parametrize("enumerated", [0, 2**27])
def test_a_finite_mask_counts_as_minus_infinity(mask, enumerated, monkeypatch):
    monkeypatch.setattr(diagnose_module, "MAX_ENUMERATED", enumerated)
    log_cdf, reports = torch.randn(3, 40, 6).log_softmax(2).logcumsumexp(2), []
    for value in (mask, -math.inf):
        log_cdf[:, :, 0] = log_cdf[:, 20:, 1] = value
        reports.append(diagnose(log_cdf, None, samples=10_000))
    masked, expected = reports
    assert (masked.violation_rate, masked.worst) == (expected.violation_rate, expected.worst)
    assert masked.mean_violation == pytest.approx(expected.mean_violation) and expected.worst


def test_the_worst_is_found_in_a_chain_with_few_violations():
    log_cdf = compute_normal_log_cdf(
        torch.arange(12.0).expand(40, 12) % 2 / 2
    )  # Each has five small falls.
    log_cdf[29] = compute_normal_log_cdf(torch.tensor([1.0] * 4 + [0] * 8))
    assert diagnose(log_cdf, None).worst.chain == (29,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [2, 9, 19])
def test_worst_quadruple_respects_ties_and_masks(variant, dtype, columns):
    for _ in range(5):
        log_cdf, a = -torch.rand(3, 7, columns, dtype=dtype), torch.randint(4, (3, 7))
        log_cdf[torch.rand(3, 7) < 0.3, 0] = -9000
        low, high = log_cdf[:, :, None, :, None], log_cdf[:, None, :, :, None]
        sizes = reference.violation(low.mT, high, low, high.mT).triu(1)
        worst = diagnose(log_cdf, a).worst
        assert worst.violation == pytest.approx(sizes[a[:, :, None] < a[:, None]].max().item())
        located_violation = compute_violation_at(log_cdf, worst.chain, worst.rows, worst.thresholds)
        assert located_violation == pytest.approx(worst.violation) and worst.a[0] < worst.a[1]


def test_a_rare_chain_is_counted_exactly(monkeypatch):
    monkeypatch.setattr(diagnose_module, "MAX_ENUMERATED", 10_000)
    log_cdf = compute_normal_log_cdf(torch.arange(8.0).expand(500, 8))
    log_cdf[123] = log_cdf[123].flip(0)
    report = diagnose(log_cdf, None)
    assert report.exact and report.worst.chain == (123,)
    assert report.violation_rate == pytest.approx(diagnose(log_cdf[123], None).violation_rate / 500)
    log_cdf[:50] = log_cdf[123]
    sampled = diagnose(log_cdf, None, samples=4000)
    error = abs(sampled.violation_rate - 51 * report.violation_rate)
    assert error < 4 * sampled.standard_error < 0.004


@pytest.mark.parametrize("sign", [1, -1])
def test_rises_stochastically_is_none_unless_input_is_a_cdf(sign):
    log_cdf = compute_normal_log_cdf(torch.linspace(-1, 1, 5) * sign)
    cdf = log_cdf.exp()
    assert diagnose(log_cdf, None).rises_stochastically is (sign > 0)
    assert diagnose(log_cdf[:, :-2], None).rises_stochastically is (sign > 0)
    rising_masses = torch.stack([cdf[:, 0] / 50, 1 - cdf[:, 0] / 50], 1)
    for other in (1 - cdf, 1 - cdf[:, :-1] / 50, cdf.diff(prepend=cdf[:, :1] * 0), rising_masses):
        report = diagnose(other.log(), None)
        assert report.rises_stochastically is None and "unknown" in str(report)


def test_a_rare_row_is_always_found():
    model = FunctionModel(lambda x: compute_normal_log_cdf(x[:, 0] * x[:, 1]))
    for row in (0, 517, 999):
        x = torch.stack([torch.randn(1000), torch.ones(1000)], 1)
        x[row, 1] = -1
        report = diagnose_model(model, x, {0: 1}, pairs=2).features["x[0]"]
        assert report.rises_stochastically is False and report.worst.chain == (row,)
    assert diagnose_model(model, x, {0: 1}, anchors=5).violation_rate == 0


def test_violation_next_to_a_point_mass_is_always_found():
    x = torch.rand(500, 2, dtype=torch.float64)
    x[:150, 0] = 0
    x[150:152, 0] = torch.tensor([0.001, 0.002], dtype=torch.float64)
    x[152:, 0] += 0.002
    model = FunctionModel(lambda x: compute_normal_log_cdf(x[:, 0].where(x[:, 0] > 0, 0.0015)))
    report = diagnose_model(model, x, {0: 1}, anchors=1).features["x[0]"]
    assert report.rises_stochastically is False and report.worst.a == (0, 0.001)


@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("value", [3, math.nan])
def test_a_constant_feature_is_not_checked(columns, value):
    model = nn.Sequential(FunctionModel(torch.nan_to_num), build_mlp(columns))
    result = diagnose_model(model, torch.full((9, columns), value), {0: 1})
    assert result.features["x[0]"].rises_stochastically is None
    assert "not checked" in str(result) and "rises" not in str(result)
    assert [ax.get_title() for ax in result.plot().axes] == ["not checked"]


def test_missing_values_are_not_swept():
    x = torch.tensor([[math.nan, 1], [0, math.nan], [2, 1]])
    model = nn.Sequential(FunctionModel(torch.nan_to_num), build_additive_model(-1, 0))
    expected = reference.chain_penalty(model.eval()(x[1:]), None)
    assert diagnose_model(model, x, [1, 0]).mean_violation == pytest.approx(expected)
    model[1] = build_additive_model(-1)
    chain = diagnose_model(model, x[:, :1]).features["x[0]"]
    assert chain.mean_violation == pytest.approx(expected) and chain.worst.rows == (1, 2)


class Forecaster(nn.Module):
    def forward(self, price, slopes, *, level):
        return compute_normal_log_cdf(level + price * slopes)


def test_extra_inputs_separate_cdfs_and_span_are_supported():
    slopes = -torch.ones(30, 3)
    options = {"args": (slopes,), "kwargs": {"level": torch.randn(30, 1)}, "grid_dims": 1}
    price = torch.rand(30, 1)
    right = diagnose_model(Forecaster(), price, [-1], **options)
    assert right.violation_rate == right.lattice_violation_rate == 0
    slopes[11, 2] = 1
    wrong = diagnose_model(Forecaster(), price, [-1], span={0: (-1, 2)}, **options)
    worst = wrong.features["x[0]"].worst
    assert worst.chain == (11, 2) and worst.a == (2, -1) and wrong.lattice_violation_rate > 0


def test_report_does_not_depend_on_chunk_size(monkeypatch):
    model, x = build_mlp(), torch.randn(50, 3).double()
    unchunked = diagnose_model(model, x, {1: -1}, pairs=2).features["x[1]"]
    monkeypatch.setattr(model_module, "MAX_ENTRIES_PER_CHUNK", 7 * 16 * 5)
    chunked = diagnose_model(model, x, {1: -1}, pairs=2).features["x[1]"]
    assert chunked.worst.chain == unchunked.worst.chain and chunked.exact
    for name in "mean_violation", "violation_rate", "largest_cdf_rise", "local_violations":
        torch.testing.assert_close(getattr(chunked, name), getattr(unchunked, name))
    torch.testing.assert_close(chunked.positions, unchunked.positions)
