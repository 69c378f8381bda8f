"""Sizes and data that reach every branch of the sorts, on the native backends."""

import math

import pytest
import torch
from helpers.tensors import (
    DTYPES,
    KEYS,
    assert_chain,
    assert_matches_oracle,
    compute_long_chain_penalty,
    compute_value_and_grads,
    make_exact_log_cdf,
    make_lattice_inputs,
    make_random_log_cdf,
    stack_with_zeros,
)
from torch.testing import assert_close

from cmtp2_ext import chain_penalty, reference
from cmtp2_ext._validation import MASK_THRESHOLD


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", KEYS)
def test_edge_case_keys_match_oracle(native_backend, keys, dtype):
    for row_count in (300, 4097, 16384):
        log_cdf = stack_with_zeros(KEYS[keys](row_count, dtype).clamp_min(MASK_THRESHOLD + 1))
        actual = compute_value_and_grads(native_backend.chain, [log_cdf], None)
        expected = compute_value_and_grads(compute_long_chain_penalty, [log_cdf.double()], None)
        assert_close(actual[1].double(), expected[1], rtol=1e-6, atol=1e-15)
        assert_close(actual[0].double(), expected[0], rtol=1e-5, atol=1e-15)


def test_every_sort_size_class_matches_oracle(native_backend):
    for row_count in [*range(40, 800, 37), *range(800, 14000, 1431)]:
        assert_matches_oracle(
            native_backend.chain,
            compute_long_chain_penalty,
            [make_exact_log_cdf(row_count, 2, levels=2**16)],
            None,
        )


def test_large_int64_feature_matches_oracle(native_backend):
    log_cdf = make_exact_log_cdf(300, 3)
    a = torch.randint(-3, 3, (300,)) * 2**60 + torch.randint(90, (300,))
    assert_matches_oracle(native_backend.chain, compute_long_chain_penalty, [log_cdf], a)


@pytest.mark.parametrize("distinct_count", [1, 2, 10, 700, 10**5, 10**9])
@pytest.mark.parametrize("dtype", DTYPES)
def test_tied_feature_matches_oracle(native_backend, distinct_count, dtype):
    log_cdf = make_exact_log_cdf(2001, 4, dtype=dtype, levels=5000)
    assert_matches_oracle(
        native_backend.chain,
        compute_long_chain_penalty,
        [log_cdf],
        torch.randint(distinct_count, (2001,)),
    )


def test_100000_rows_match_oracle(native_backend):
    assert_matches_oracle(
        native_backend.chain,
        compute_long_chain_penalty,
        [make_exact_log_cdf(100_000, 3, levels=2**16)],
        torch.randn(100_000),
    )


def test_quadruple_count_exceeds_int32(native_backend):
    row_count, column_count = 2048, 64
    log_cdf = -(torch.arange(row_count)[:, None] * torch.arange(column_count)).double() / 16
    distance_sum = math.comb(row_count + 1, 3) * math.comb(
        column_count + 1, 3
    )  # each violation is Δi Δk / 16
    assert native_backend.chain(log_cdf.float(), None).item() == pytest.approx(
        distance_sum / 16 / math.comb(row_count, 2) / 64**2
    )


@pytest.mark.parametrize("shape", [(100_000, 2, 3), (3, 400), (2, 4096)])
def test_many_chains_or_columns_match_oracle(native_backend, shape):
    log_cdf = make_exact_log_cdf(*shape)
    if shape[-1] < 4096:
        assert_chain(native_backend, log_cdf, None)
    else:  # The identity is symmetric, up to the denominator.
        expected = (
            compute_long_chain_penalty(log_cdf.double().T, None) * math.comb(4096, 2) * 4 / 4096**2
        )
        assert_close(native_backend.chain(log_cdf, None), expected.float())


@pytest.mark.parametrize(
    "shape",
    [
        (700, 20),
        (9000, 9),
        (70_000, 9),
        (5, 300, 9),
        (300, 9, 20),
        (7, 40, 30),
        (9, 300),
        (3, 30, 5, 5),
    ],
)
def test_result_is_bitwise_independent_of_thread_count(native_backend, shape):
    grid_dims = 2 if len(shape) == 4 else 1
    log_cdf, a = make_random_log_cdf(*shape), torch.randint(200, shape[:-grid_dims])
    log_cdfs = make_lattice_inputs(make_random_log_cdf, 60, 20)
    results = []
    for thread_count in (1, 1, 2, 4):
        torch.set_num_threads(thread_count)
        results.append(
            compute_value_and_grads(native_backend.chain, [log_cdf], a, grid_dims=grid_dims)
            + compute_value_and_grads(native_backend.lattice, log_cdfs)
        )
        assert_close(results[-1], results[0], rtol=0, atol=0)


@pytest.mark.large
def test_maximum_row_count_matches_oracle(native_backend):
    assert_matches_oracle(
        native_backend.chain,
        compute_long_chain_penalty,
        [make_exact_log_cdf(2**20, 3, levels=2**16)],
        torch.randn(2**20),
    )


@pytest.mark.large
def test_chain_byte_offsets_exceed_int32(native_backend):
    chain_count, last_chain = 2**23 + 1, make_exact_log_cdf(8, 8)
    log_cdf = torch.zeros(chain_count, 8, 8)
    log_cdf[-1] = last_chain.detach()
    value, grad = compute_value_and_grads(native_backend.chain, [log_cdf], None, reduction="sum")
    assert_close(
        (value, grad[-1]), compute_value_and_grads(native_backend.chain, [last_chain], None)
    )
    assert not grad[:-1].any()


@pytest.mark.large
def test_lattice_byte_offsets_exceed_int32(native_backend):
    pair_count = 2**24 + 1
    row_log_cdf, *last_corners = make_lattice_inputs(make_exact_log_cdf, 2, 32)
    meet, join = torch.zeros(2, pair_count, 32)
    meet[-1], join[-1] = (log_cdf.detach() for log_cdf in last_corners)
    pairs = torch.tensor([[0], [1]]).expand(2, pair_count)
    actual = compute_value_and_grads(
        native_backend.lattice, [row_log_cdf, meet, join], pairs, reduction="sum"
    )
    expected = compute_value_and_grads(native_backend.lattice, [row_log_cdf, *last_corners])
    assert_close((actual[0], actual[1], actual[2][-1:], actual[3][-1:]), expected)


@pytest.mark.large
def test_violation_counts_exceed_int32(native_backend):
    pair_count, row = 2**24 + 16, torch.zeros(1, 64)
    # Every quadruple of the row with itself is violated by 2.
    corner_log_cdf = torch.full((pair_count, 64), -1.0)
    pairs = torch.zeros(2, pair_count, dtype=torch.int64)
    row.requires_grad_()
    value = native_backend.lattice(row, corner_log_cdf, corner_log_cdf, pairs)
    assert_close(
        (value, *torch.autograd.grad(value, row)), (torch.tensor(2.0), torch.full_like(row, 2 / 64))
    )


@pytest.mark.parametrize("group_size", [2, 5])
def test_sparse_ties_match_reference_without_gradient(variant, group_size):
    a = torch.arange(400.0)
    for start in (0, 97, 400 - group_size):
        a[start : start + group_size] = start
    log_cdf = -torch.rand(400, 5)
    assert_close(chain_penalty(log_cdf, a), reference.chain_penalty(log_cdf.double(), a).float())
    # Only tied rows are out of order here, and they are not compared.
    tp2_log_cdf = -(a + torch.rand(400) / 2)[:, None] * torch.linspace(0.9, 0, 5)
    tp2_log_cdf[:group_size] = tp2_log_cdf[:group_size].sort(0).values
    assert chain_penalty(tp2_log_cdf, None) > 0 and chain_penalty(tp2_log_cdf, a) == 0
