"""Each Triton kernel in isolation, with tiles so small that a small input spans several."""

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
    stack_with_zeros,
)
from torch.testing import assert_close

from cmtp2_ext import reference
from cmtp2_ext._validation import MASK_THRESHOLD
from cmtp2_ext.backends.allocation import allocate_chain_result
from cmtp2_ext.backends.interface import ChainArgs

pytest.importorskip("triton")

from cmtp2_ext.backends.triton import chain, chain_sort, pairwise, reduction, sorting
from cmtp2_ext.backends.triton.chain import compute_chain
from cmtp2_ext.backends.triton.lattice import compute_lattice_backward

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
triton_only = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture
def tiles_of_64(monkeypatch):
    for name, value in {
        "MIN_THREADS": 32,
        "DEPTH": 2,
        "MAX_TILE_BYTES": 256,
        "MERGED_TILE": 64,
    }.items():
        monkeypatch.setattr(sorting, name, value)


@pytest.fixture
def use_pairwise(monkeypatch):
    monkeypatch.setattr(chain, "_select_method", lambda args: "pairwise")


def count_by_sorting(log_cdf, a, max_key_count=2**20):
    """Return the sort kernels' gradient counts for ``[chain_count, row_count, column_count]``."""
    chain_count, row_count, column_count = log_cdf.shape
    log_cdf, a = log_cdf.detach().to(DEVICE), None if a is None else a.to(DEVICE)
    counts = reduction.allocate_zero_counts(log_cdf, chain_count, torch.int32)
    args = ChainArgs(log_cdf, a, chain_count, row_count, (column_count,), 1, True)
    row_order, is_transposed = chain_sort.count_chains(args, counts, max_key_count)
    result = allocate_chain_result(log_cdf, 1, is_summed=True)
    reduction.reduce_counts(
        torch.zeros_like(log_cdf),
        counts,
        result,
        1,
        a=a,
        row_order=row_order,
        is_transposed=is_transposed,
    )
    return result.grad.cpu().long()


def count_by_comparing(log_cdf, a):
    """Return the counts by brute force, on axes [chain, earlier row, later row, l, k]."""
    log_cdf, (_, row_count, column_count) = log_cdf.detach(), log_cdf.shape
    a = torch.arange(row_count) if a is None else a
    left = log_cdf.masked_fill(log_cdf <= MASK_THRESHOLD, -math.inf)
    later = (left[..., :, None] - log_cdf[..., None, :])[:, None]
    earlier = (log_cdf[..., :, None] - left[..., None, :])[:, :, None]
    is_ordered = (a[..., :, None] < a[..., None, :])[..., None, None]
    is_violated = (
        (later > earlier) & is_ordered & torch.ones(column_count, column_count).triu(1).bool()
    )
    count_deltas = is_violated.sum(1) - is_violated.sum(2)
    return count_deltas.sum(3) - count_deltas.sum(2)


def test_counts_match_docstring_example():
    log_cdf = stack_with_zeros(torch.tensor([5.0, 6, 8, 0, 7]))[None]
    log_cdf[0, 3] = -math.inf
    counts = count_by_sorting(log_cdf, torch.tensor([1, 2, 2, 3, 4]))
    assert counts[0].T.tolist() == [[-3, 0, 1, 0, 2], [3, 0, -1, 0, -2]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_sort_keys_preserve_float_order(dtype):
    eps, subnormal = torch.finfo(dtype).eps, torch.finfo(dtype).tiny / 4
    keys = [
        0.0,
        -0.0,
        0.0,
        subnormal,
        -subnormal,
        -1,
        -1 - eps,
        -1 + eps,
        -1,
        0.03,
        -8000,
        -math.inf,
    ]
    log_cdf = stack_with_zeros(torch.tensor(keys, dtype=dtype))[None]
    log_cdf = torch.cat([log_cdf, log_cdf.flip(2)], 1)[:, torch.randperm(2 * len(keys))]
    assert torch.equal(count_by_sorting(log_cdf, None), count_by_comparing(log_cdf, None))


@pytest.mark.parametrize(
    "make_feature",
    [
        lambda shape: None,
        lambda shape: torch.zeros(shape[1]),
        lambda shape: torch.randint(2, shape[1:2]),
        lambda shape: torch.randint(7, shape[:2]),
    ],
    ids=["absent", "all tied", "two groups", "groups for each chain"],
)
@pytest.mark.parametrize("shape", [(3, 130, 2), (2, 3, 70), (2, 9, 7)], ids=str)
def test_ties_and_masks_match_across_tiles_and_chunks(make_feature, shape, tiles_of_64):
    """A line takes 3, 2 or 1/4 tiles. Each shape takes one full chunk and one partial chunk."""
    log_cdf, a = make_exact_log_cdf(*shape, levels=5).detach(), make_feature(shape)
    log_cdf[torch.rand(shape) < 0.3] = -math.inf
    assert torch.equal(count_by_sorting(log_cdf, a, 512), count_by_comparing(log_cdf, a))


@pytest.mark.parametrize("column", [0, 1])
def test_masked_key_that_ties_with_unmasked_key_is_counted_correctly(column, tiles_of_64):
    # The mask's E is -4000, as is the last row's, in another tile. Equal is not violated.
    log_cdf = torch.tensor([[-9000.0, -5000], *[[-1, 0], [-2, 0], [-3, 0]] * 22, [-4000, 0]])
    log_cdf = (log_cdf.flip(0, 1) if column else log_cdf)[None]
    for a in (None, torch.arange(1, 69) // 2):
        expected = count_by_comparing(log_cdf, a)
        assert torch.equal(count_by_sorting(log_cdf, a), expected)
        assert not torch.equal(
            count_by_comparing(log_cdf.where(log_cdf > -9000, -math.inf), a), expected
        )


def test_separable_masks_use_sort_path(monkeypatch, tiles_of_64):
    """The pairwise fallback gives the same counts, so a shift of the ranks detects the sort."""

    def merge_and_shift_ranks(runs, ranks, line_length, run_length, line_flags):
        sorting.merge_runs(runs, ranks, line_length, run_length, line_flags)
        if line_flags is not None:  # Shift every rank by one.
            ranks += 1

    monkeypatch.setattr(chain_sort, "merge_runs", merge_and_shift_ranks)
    log_cdf = make_exact_log_cdf(1, 70, 3).detach()
    log_cdf[torch.rand(log_cdf.shape) < 0.3], a = -1e4, torch.arange(70) // 2
    assert (
        count_by_sorting(log_cdf, a) - count_by_comparing(log_cdf, a) == torch.tensor([2, 0, -2])
    ).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row_count", [40, 600], ids=["within warps", "between warps"])
def test_every_digit_of_a_key_affects_its_rank(dtype, row_count):
    """The keys differ in one bit of the mantissa each, and many are equal."""
    bit_count = round(-math.log2(torch.finfo(dtype).eps))
    keys = -1 - 2.0 ** -torch.randint(bit_count + 1, (row_count,)).to(dtype)
    log_cdf = stack_with_zeros(keys)[None]
    assert torch.equal(count_by_sorting(log_cdf, None), count_by_comparing(log_cdf, None))


@triton_only
@pytest.mark.parametrize("method", ["short", "pairwise", "sort"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 16, 33), torch.float32), ((9, 7, 5), torch.float64)]
)
def test_methods_agree_on_ties_and_masks(backend, method, shape, dtype, monkeypatch):
    monkeypatch.setattr(chain, "_select_method", lambda args: method)
    shape = (1, 4, shape[2]) if method != "short" and DEVICE == "cpu" else shape
    log_cdf = make_exact_log_cdf(*shape).detach().to(dtype)
    log_cdf[torch.rand(shape) < 0.2], a = -1e4, torch.randint(9, shape[:2])
    grad = compute_value_and_grads(backend.chain, [log_cdf], a, reduction="sum")[1]
    quadruple_count = math.comb(shape[1], 2) * shape[2] ** 2
    assert torch.equal((grad * quadruple_count).round().long(), count_by_comparing(log_cdf, a))


@triton_only
def test_last_axis_is_split_into_strips(backend, use_pairwise, monkeypatch):
    monkeypatch.setattr(pairwise, "MAX_BYTES_PER_LANE", 4)
    assert pairwise.Tiling.from_shape(torch.empty(0), 1, (33,))[:3] == (1, 17, 2)
    assert_chain(backend, make_exact_log_cdf(3, 33), None)
    assert_lattice(backend, make_lattice_inputs(make_exact_log_cdf, 3, 33))


@triton_only
def test_pairs_are_split_across_launches(backend, monkeypatch):
    monkeypatch.setattr(pairwise, "MAX_PROGRAMS", 2)
    assert_chain(backend, make_exact_log_cdf(5, 3, 3), None, grid_dims=2)
    assert_lattice(backend, make_lattice_inputs(make_exact_log_cdf, 3, 3, 2))


@pytest.mark.parametrize(
    ("shape", "expected_pair_count"), [((1, 2**20, 1), 0), ((2049, 11585, 2, 2), 2049 * 67100320)]
)
def test_largest_inputs_stay_within_the_grid_limit(shape, expected_pair_count, monkeypatch):
    launches = []
    for module in (pairwise, reduction):
        monkeypatch.setattr(
            module, "launch", lambda *args, **kwargs: launches.append((args, kwargs))
        )
    compute_chain(torch.empty(shape, device="meta"), None, len(shape) - 2, "sum", False)
    assert all(
        program_count * thread_count < 2**32 for (_, program_count, thread_count, _), _ in launches
    )
    assert max(kwargs.get("pair_count", 0) for _, kwargs in launches) == expected_pair_count


@triton_only
@pytest.mark.parametrize("shape", [(5, 3, 3), (2, 9, 5)], ids=["in chain blocks", "in tiles"])
def test_chains_are_summed_across_programs(backend, shape, use_pairwise, monkeypatch):
    monkeypatch.setattr(reduction, "TILE", 32)
    log_cdf = make_exact_log_cdf(*shape).detach()
    assert_chain(backend, log_cdf, None)
    log_cdf[-1, -1, -1] = math.nan
    value, grad = compute_value_and_grads(backend.chain, [log_cdf], None, reduction="none")
    assert value[-1].isnan() and grad[-1].isnan().all()
    expected = compute_value_and_grads(
        reference.chain_penalty, [log_cdf[:-1]], None, reduction="none"
    )
    assert_close((value[:-1], grad[:-1]), expected)


@pytest.mark.parametrize(("row_count", "pair_count"), [(2, 300), (300, 2)])
def test_lattice_backward_scales_full_and_partial_blocks(row_count, pair_count):
    grad, count_scale, grad_output = (
        torch.randn(shape, device=DEVICE) for shape in ((row_count, 7), (), ())
    )
    meet, join = torch.randint(-13, 1, (2, pair_count, 7), dtype=torch.int8, device=DEVICE)
    actual = compute_lattice_backward(grad_output, grad, count_scale, meet, join, torch.float32)
    expected = (
        grad * grad_output,
        meet * (count_scale * grad_output),
        join * (count_scale * grad_output),
    )
    assert_close(actual, expected, rtol=0, atol=0)
