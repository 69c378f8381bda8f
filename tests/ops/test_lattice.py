"""lattice_points and lattice_penalty on ordinary input."""

import pytest
import torch
from helpers.tensors import (
    DTYPES,
    assert_lattice,
    assert_matches_oracle,
    compute_value_and_grads,
    make_exact_log_cdf,
    make_lattice_inputs,
    make_random_log_cdf,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtp2_ext import chain_penalty, floored_log, lattice_penalty, lattice_points, reference


def test_lattice_points_returns_meet_and_join():
    a = torch.tensor([[0.0, 5.0], [2.0, 1.0], [1.0, 3.0]])
    meet, join = lattice_points(a)
    assert meet.tolist() == [[0, 1], [0, 3], [1, 1]]
    assert join.tolist() == [[2, 5], [1, 5], [2, 3]]
    meet, join = lattice_points(a, torch.tensor([[2, 1], [0, 1]], dtype=torch.int32))
    assert (meet.tolist(), join.tolist()) == ([[0, 3], [2, 1]], [[1, 5], [2, 1]])
    assert lattice_points(a[:1])[0].shape == (0, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("grid", [(1,), (5,), (17,), (3, 4), (2, 1), (2, 3, 2)])
def test_matches_reference(backend, grid, dtype):
    row_count = 13 if backend.supports_large_inputs else 4
    assert_lattice(backend, make_lattice_inputs(make_exact_log_cdf, row_count, *grid, dtype=dtype))
    assert_lattice(
        backend, make_lattice_inputs(make_random_log_cdf, 3, *grid, dtype=dtype), reduction="sum"
    )


@pytest.mark.parametrize("size", [1, 2, 3, 15, 16, 17, 33, 257])
def test_padding_does_not_affect_result(backend, size):
    for row_count, column_count in ((size, 2), (3, size)):
        if not backend.supports_large_inputs:
            row_count, column_count = min(row_count, 17), min(column_count, 33)
        assert_lattice(backend, make_lattice_inputs(make_exact_log_cdf, row_count, column_count))


@pytest.mark.parametrize("column_count", [64, 65])
def test_largest_counts_do_not_overflow(backend, column_count):
    log_cdf = torch.zeros(2, column_count)
    assert_lattice(backend, [log_cdf, log_cdf[:1] - 1, log_cdf[:1] - 1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_repeated_swapped_and_diagonal_pairs_match_reference(backend, dtype):
    pairs = torch.tensor([[0, 1], [3, 1], [0, 1], [2, 2], [1, 0]]).T
    for grid in ((4,), (2, 3)):
        log_cdfs = make_lattice_inputs(make_exact_log_cdf, 5, *grid, pairs=pairs)
        expected = compute_value_and_grads(reference.lattice_penalty, log_cdfs, pairs)
        assert_close(compute_value_and_grads(backend.lattice, log_cdfs, pairs.to(dtype)), expected)


@pytest.mark.parametrize("grid", [(3,), (2, 2)])
def test_gradient_passes_gradcheck(backend, grid):
    log_cdfs = make_lattice_inputs(make_random_log_cdf, 3, *grid)
    assert torch.autograd.gradcheck(
        backend.lattice, log_cdfs, fast_mode=not backend.supports_large_inputs
    )


def test_strided_input_supports_repeated_scaled_backward(backend):
    log_cdf = make_exact_log_cdf(3, 4)
    meet = make_exact_log_cdf(12, 3)
    join = make_exact_log_cdf(1, 3)
    original_inputs = [t.detach().clone() for t in (log_cdf, meet, join)]
    views = log_cdf.T, meet[::2], join.expand(6, 3)
    value, expected = backend.lattice(*views), reference.lattice_penalty(*views)
    for weight in (1.0, -2.5):
        grads = [
            torch.autograd.grad(weight * v, (log_cdf, meet, join), retain_graph=True)
            for v in (value, expected)
        ]
        assert_close(*grads)
    assert_close([log_cdf, meet, join], original_inputs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_computes_in_float32(backend, dtype):
    log_cdfs = make_lattice_inputs(
        make_random_log_cdf, 100 if backend.supports_large_inputs else 4, 4, dtype=dtype
    )
    value, *grads = compute_value_and_grads(backend.lattice, log_cdfs)
    expected, *expected_grads = compute_value_and_grads(
        reference.lattice_penalty, [t.double() for t in log_cdfs]
    )
    assert_close(value, expected.float(), rtol=1e-5, atol=0)
    assert_close(grads, [g.to(dtype) for g in expected_grads])


@given(st.integers(2, 6), st.sampled_from([(2,), (5,), (2, 3)]), st.integers(0, 2**16))
def test_single_feature_equals_chain_penalty(backend, row_count, grid, seed):
    torch.manual_seed(seed)
    log_cdf, a = make_exact_log_cdf(row_count, *grid), torch.randperm(row_count)
    meet, join = (points[:, 0] for points in lattice_points(a[:, None]))
    actual = compute_value_and_grads(lambda t: backend.lattice(t[a], t[meet], t[join]), [log_cdf])
    assert_close(
        actual,
        compute_value_and_grads(lambda t: backend.chain(t[a], a, grid_dims=len(grid)), [log_cdf]),
    )


def test_monte_carlo_estimate_converges_to_penalty(backend):
    def compute_cdf(a, b):
        return torch.special.ndtr((b - a.sum(-1)) / (1 + a[..., 0]))

    a, grid = torch.rand(6, 2, dtype=torch.float64) * 2, torch.linspace(-6, 4, 5)
    exact = backend.lattice(
        *(floored_log(compute_cdf(x[:, None], grid)) for x in (a, *lattice_points(a)))
    )

    draw_count = 400_000
    i = torch.randint(6, (draw_count,))
    x = a[i]
    y = a[(i + torch.randint(1, 6, (draw_count,))) % 6]
    b, c = grid[torch.randint(5, (2, draw_count))]
    corners = (x, b), (y, c), (x.minimum(y), b.minimum(c)), (x.maximum(y), b.maximum(c))
    first, second, meet, join = ((compute_cdf(*corner) + 1e-6).log() for corner in corners)
    sampled = (first + second - meet - join).relu()
    standard_error = sampled.std() / draw_count**0.5
    assert standard_error < exact / 100
    assert abs(sampled.mean() - exact) < 4 * standard_error


@pytest.mark.parametrize("column_count", [17, 32, 70])
def test_early_exit_finds_isolated_violations(variant, column_count):
    """The kernel stops where no later column can be violated."""
    steps = torch.arange(column_count, 0, -1) / -8
    tp2_log_cdf = torch.arange(1, 4)[:, None] * steps
    for _ in range(30):
        log_cdfs = [tp2_log_cdf.clone(), tp2_log_cdf[[0, 0, 1]], tp2_log_cdf[[1, 2, 2]]]
        for log_cdf in log_cdfs:
            log_cdf.view(-1)[torch.randint(log_cdf.numel(), ())] = (
                -torch.randint(8 * column_count, ()) / 8
            )
        assert_matches_oracle(lattice_penalty, reference.lattice_penalty, log_cdfs)
        assert_matches_oracle(
            chain_penalty, reference.chain_penalty, [log_cdfs[0].expand(20, 3, -1)], None
        )
