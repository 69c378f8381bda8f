"""Empty input, ties, infinities and NaN, for both ops."""

import math

import pytest
import torch
from helpers.tensors import (
    DTYPES,
    assert_chain,
    assert_lattice,
    compute_value_and_grads,
    make_exact_log_cdf,
    make_lattice_inputs,
    make_random_log_cdf,
)
from torch.testing import assert_close

from cmtp2_ext import reference


def get_chain_shapes(backend):
    """Return a small shape and, for a native backend, shapes that sort along each axis."""
    return [(6, 4)] + backend.supports_large_inputs * [(150, 4), (4, 200)]


def assert_all_zero(results):
    assert all(not result.any() for result in results)


@pytest.mark.parametrize("shape", [(0, 3), (1, 3), (4, 1), (4, 0), (0, 4, 3), (2, 0, 3)])
def test_chain_without_quadruples_is_zero(chain_backend, shape):
    for a in (None, torch.randn(shape[:-1])):
        assert_all_zero(
            compute_value_and_grads(chain_backend.chain, [make_random_log_cdf(*shape)], a)
        )
    assert (
        chain_backend.chain(make_random_log_cdf(*shape), None, reduction="none").shape == shape[:-2]
    )


def test_lattice_without_quadruples_is_zero(backend):
    no_pairs = torch.zeros(2, 0, dtype=torch.int64)
    for row_count, column_count, pairs in (
        (0, 3, None),
        (1, 3, None),
        (3, 3, no_pairs),
        (3, 0, None),
    ):
        log_cdfs = make_lattice_inputs(make_random_log_cdf, row_count, column_count, pairs=pairs)
        assert_all_zero(compute_value_and_grads(backend.lattice, log_cdfs, pairs))


def test_tied_rows_count_in_denominator(chain_backend):
    log_cdf = torch.tensor([[-3.0, 0.0], [-2.0, 0.0], [-1.0, 0.0]])
    assert chain_backend.chain(log_cdf, torch.tensor([0.0, -0.0, 1.0])).item() == (2 + 1) / 3 / 4
    assert_all_zero(compute_value_and_grads(chain_backend.chain, [log_cdf], torch.ones(3)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_repeated_rows_and_signed_zeros_have_no_gradient(chain_backend, dtype):
    for row_count, column_count in get_chain_shapes(chain_backend):
        log_cdf = make_random_log_cdf(1, column_count, dtype=dtype).detach().repeat(row_count, 1)
        log_cdf[:, -2:] = torch.randn(row_count, 2).sign() * 0.0
        assert_all_zero(compute_value_and_grads(chain_backend.chain, [log_cdf], None))
        log_cdf[-1, -2] = -1  # so that this pair of columns is not skipped as already in order
        log_cdf[0, -1] = -1
        assert_chain(chain_backend, (log_cdf * 8).round() / 8, None)


def test_penalty_is_nonnegative(chain_backend):
    """An additive log-CDF has only rounding errors, whose sum can have either sign."""
    log_cdf = make_random_log_cdf(300, 4, 1) + make_random_log_cdf(300, 1, 4)
    values = chain_backend.chain(log_cdf, None, reduction="none")
    assert values.min() >= 0 and 0 < values.max() < 1e-14


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_ties", [False, True])
def test_bounded_support_matches_reference(chain_backend, dtype, has_ties):
    for row_count, column_count in get_chain_shapes(chain_backend):
        a = torch.arange(row_count) // (2 if has_ties else 1)
        log_cdf = make_exact_log_cdf(row_count, column_count, dtype=dtype).detach()
        log_cdf[
            torch.arange(column_count) <= a[:, None] * (column_count - 1) // row_count
        ] = -math.inf
        log_cdf[1] = -math.inf
        order = torch.randperm(row_count)
        assert 0 < reference.chain_penalty(log_cdf, a) < math.inf
        assert_chain(chain_backend, log_cdf[order], a[order])


def test_zero_probability_column_matches_reference(backend):
    for grid in ((4,), (3, 3)):
        log_cdfs = [t.detach() for t in make_lattice_inputs(make_exact_log_cdf, 4, *grid)]
        for log_cdf in log_cdfs:
            log_cdf[:, 0] = -math.inf
        assert_lattice(backend, log_cdfs)
        assert_chain(backend, log_cdfs[0], None, grid_dims=len(grid))


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, -math.inf])
def test_nan_propagates_only_within_chain(chain_backend, invalid_value):
    for row_count, column_count in get_chain_shapes(chain_backend):
        log_cdf = make_exact_log_cdf(2, row_count, column_count).detach()
        log_cdf[0, 0, 0] = invalid_value  # -inf here is on the right of the inequality
        value, grad = compute_value_and_grads(
            chain_backend.chain, [log_cdf], None, reduction="none"
        )
        assert value[0] == math.inf if invalid_value < 0 else value[0].isnan()
        assert grad[0].isnan().all()
        assert_close(
            (value[1], grad[1]),
            compute_value_and_grads(reference.chain_penalty, [log_cdf[1]], None),
        )


def test_nan_propagates_from_every_index(chain_backend):
    for shape in [(3, 2), (1, 2), (2, 1)]:
        for index in range(math.prod(shape)):
            log_cdf = torch.zeros(shape)
            log_cdf.view(-1)[index] = math.nan
            assert chain_backend.chain(log_cdf, torch.zeros(shape[0])).isnan()


def test_nan_in_a_propagates_only_within_chain(chain_backend):
    for row_count, column_count in get_chain_shapes(chain_backend):
        a = torch.randn(2, row_count)
        a[0, 2] = math.nan
        value, grad = compute_value_and_grads(
            chain_backend.chain,
            [make_random_log_cdf(2, row_count, column_count)],
            a,
            reduction="none",
        )
        assert value.isnan().tolist() == [True, False]
        assert grad[0].isnan().all() and grad[1].isfinite().all()


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("input_index", range(3))
@pytest.mark.parametrize("grid", [(3,), (2, 2)])
def test_invalid_entry_propagates_in_lattice(backend, invalid_value, input_index, grid):
    pairs = torch.tensor([[0, 1], [1, 2]])  # No pair uses the last row.
    log_cdfs = [t.detach() for t in make_lattice_inputs(make_random_log_cdf, 4, *grid, pairs=pairs)]
    log_cdfs[input_index].view(-1)[-1] = invalid_value
    value, *grads = compute_value_and_grads(backend.lattice, log_cdfs, pairs)
    if invalid_value < 0 and input_index == 0:
        assert_lattice(backend, log_cdfs, pairs)
    else:
        assert value == math.inf if invalid_value < 0 else value.isnan()
        assert all(grad.isnan().all() for grad in grads)
