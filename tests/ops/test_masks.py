"""Entries of -8192 or less: log 0 on the left of the inequality, and numbers on its right."""

import math
from functools import partial

import pytest
import torch
from helpers.tensors import (
    DTYPES,
    assert_chain,
    assert_lattice,
    assert_matches_oracle,
    compute_value_and_grads,
    make_exact_log_cdf,
    make_lattice_inputs,
)
from torch.testing import assert_close

from cmtp2_ext import log_cumulative_softmax, reference
from cmtp2_ext._validation import MASK_THRESHOLD
from cmtp2_ext.ops.chain import compute_chain_penalties

MASKS = [MASK_THRESHOLD, -1e4, -1e9, torch.finfo(torch.float32).min]


def get_chain_shapes(backend):
    """Return a small shape and, for a native backend, shapes that sort along each axis."""
    return [(7, 4)] + backend.supports_large_inputs * [(150, 5), (5, 200), (20, 9, 6)]


def make_log_cdf_near_threshold(*shape, dtype):
    """Return integers, half of them masks, close enough in magnitude to cancel each other."""
    return -torch.randint(-2 * MASK_THRESHOLD, shape).to(dtype)


def test_mask_is_log_zero_only_on_left_side(chain_backend):
    def compute_violation(low, high):  # low[1] and high[0] are on the left
        return chain_backend.chain(torch.tensor([low, high]), None).item() * 4

    assert compute_violation([-1e9, 0], [MASK_THRESHOLD, 0]) == 0
    assert compute_violation([-1e4, 0], [MASK_THRESHOLD + 1.0, 0]) == 1809
    assert (
        compute_violation([-9000.0, -5000], [-5000, 0]) == 0
    )  # a right-side mask with no violation


@pytest.mark.parametrize("mask", MASKS)
def test_left_side_mask_equals_negative_infinity(chain_backend, mask):
    for *batch_shape, row_count, column_count in get_chain_shapes(chain_backend):
        log_cdf = -torch.rand(*batch_shape, row_count, column_count)
        support = (
            torch.arange(column_count)
            > torch.arange(row_count)[:, None] * (column_count - 1) // row_count
        )
        actual, expected = (
            compute_value_and_grads(chain_backend.chain, [log_cdf.where(support, fill)], None)
            for fill in (mask, -math.inf)
        )
        assert 0 < expected[0] < 1
        assert_close(actual, expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("mask", MASKS[1:])
def test_masked_logits_cause_no_spurious_violation(chain_backend, mask):
    row_count = 150 if chain_backend.supports_large_inputs else 9
    a, b = torch.linspace(-2, 2, row_count)[:, None], torch.linspace(-3, 3, 6)
    logits = (a * b).masked_fill(b < a - 1.5, mask)
    assert chain_backend.chain(log_cumulative_softmax(logits, backend="reference"), None) < 1e-7


@pytest.mark.parametrize("mask", MASKS[1:3])
def test_randomly_masked_chain_matches_reference(chain_backend, mask):
    for shape in get_chain_shapes(chain_backend):
        log_cdf = make_exact_log_cdf(*shape).detach().masked_fill(torch.rand(shape) < 0.2, mask)
        assert_chain(chain_backend, log_cdf, torch.randint(shape[-2], shape[:-1]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("has_ties", [False, True])
def test_chain_near_mask_threshold_matches_reference(chain_backend, dtype, has_ties):
    for shape in get_chain_shapes(chain_backend):
        a = torch.randint(4, shape[:-1]) if has_ties else None
        assert_chain(
            chain_backend, make_log_cdf_near_threshold(*shape, dtype=dtype), a, reduction="none"
        )


@pytest.mark.parametrize("grid", [(5,), (2, 3)])
def test_masked_lattice_and_multi_axis_chain_match_reference(backend, grid):
    near_threshold = make_lattice_inputs(make_log_cdf_near_threshold, 5, *grid, dtype=torch.float32)
    far_from_threshold = [
        make_exact_log_cdf(*t.shape).detach().masked_fill(t < 1.6 * MASK_THRESHOLD, -1e9)
        for t in near_threshold
    ]
    for log_cdfs in (near_threshold, far_from_threshold):
        assert_lattice(backend, log_cdfs)
        assert_chain(backend, log_cdfs[0], None, grid_dims=len(grid))


@pytest.mark.parametrize("mask", MASKS)
def test_masked_lattice_column_adds_zero(backend, mask):
    log_cdfs = [t.detach() for t in make_lattice_inputs(make_exact_log_cdf, 5, 4)]
    expected = reference.lattice_penalty(*(t[:, 1:] for t in log_cdfs)) * (3 / 4) ** 2
    for log_cdf in log_cdfs:
        log_cdf[:, 0] = mask
    assert_close(backend.lattice(*log_cdfs), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_skip_inf_excludes_quadruples_with_inf(chain_backend, dtype):
    def compute_penalty_skipping_inf(log_cdf, a, backend):
        return compute_chain_penalties(log_cdf, a, 1, True, backend).mean()

    def compute_penalty_by_column_pairs(log_cdf, a):
        column_pairs = log_cdf[..., torch.combinations(torch.arange(log_cdf.shape[-1]))].movedim(
            -2, 0
        )
        column_pairs = column_pairs.masked_fill(
            column_pairs.isposinf().any(-1, keepdim=True), -math.inf
        )
        return reference.chain_penalty(column_pairs, a) * (
            4 * len(column_pairs) / log_cdf.shape[-1] ** 2
        )

    for shape in [(3, 4, 6), *get_chain_shapes(chain_backend)]:
        log_cdf = make_exact_log_cdf(*shape, dtype=dtype).detach()
        a = torch.randint(9, shape[-2:-1])
        log_cdf[torch.rand(shape) < 0.2], log_cdf[torch.rand(shape) < 0.05] = math.inf, -1e4
        log_cdf[..., -1, -1] = math.inf
        assert_matches_oracle(
            partial(chain_backend.call, compute_penalty_skipping_inf),
            compute_penalty_by_column_pairs,
            [log_cdf],
            a,
        )
        log_cdf[..., 0, 0] = math.nan
        assert chain_backend.call(compute_penalty_skipping_inf, log_cdf, a).isnan()
