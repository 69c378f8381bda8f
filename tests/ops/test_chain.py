"""chain_penalty on ordinary input."""

import pytest
import torch
from helpers.tensors import (
    DTYPES,
    assert_chain,
    compute_value_and_grads,
    make_exact_log_cdf,
    make_random_log_cdf,
)
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cmtp2_ext import chain_penalty, reference

BOUNDARY_SIZES = [1, 2, 3, 15, 16, 17, 33, 257]
FEATURE_FACTORIES = {
    "absent": lambda *shape: None,
    "shuffled": torch.randn,
    "tied": lambda *shape: torch.randint(3, shape),
    "shared": lambda *shape: torch.randn(shape[-1], dtype=torch.float64),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("feature", FEATURE_FACTORIES)
def test_matches_reference(chain_backend, dtype, feature):
    shapes = [(2, 9, 4)] + chain_backend.supports_large_inputs * [
        (37, 7, 19),
        (3, 150, 5),
        (3, 5, 150),
        (2, 3, 4, 5),
    ]
    shapes += chain_backend.supports_large_inputs * [
        (37, 18, 2),
        (21, 7, 3),
        (3, 70, 2),
        (2, 70, 4),
    ]
    for shape in shapes:
        a = FEATURE_FACTORIES[feature](*shape[:-1])
        assert_chain(chain_backend, make_exact_log_cdf(*shape, dtype=dtype), a, reduction="none")
    assert_chain(
        chain_backend, make_random_log_cdf(9, 4, dtype=dtype), FEATURE_FACTORIES[feature](9)
    )


@pytest.mark.parametrize("size", BOUNDARY_SIZES)
def test_padding_does_not_affect_result(chain_backend, size):
    shapes = [
        (size, other)
        for other in BOUNDARY_SIZES
        if size * other < 4400 and chain_backend.supports_large_inputs
    ]
    if not chain_backend.supports_large_inputs:
        shapes = [(min(size, 65), 2), (2, min(size, 33))]
    for shape in shapes:
        assert_chain(chain_backend, make_exact_log_cdf(*shape), torch.randperm(shape[0]))


@pytest.mark.parametrize("grid", [(3, 2), (1, 4), (4, 1), (2, 3, 2), (2, 17)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_multi_axis_grid_matches_reference(backend, grid, dtype):
    row_count = 11 if backend.supports_large_inputs else 4
    a = torch.randint(6, (2, row_count))
    log_cdf = make_exact_log_cdf(2, row_count, *grid, dtype=dtype)
    assert_chain(backend, log_cdf, a, grid_dims=len(grid), reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reductions_match_reference(chain_backend, reduction):
    assert_chain(
        chain_backend, make_exact_log_cdf(2, 2, 4, 3), torch.randn(2, 2, 4), reduction=reduction
    )


def test_gradient_passes_gradcheck(chain_backend):
    log_cdf, a = make_random_log_cdf(2, 4, 3), torch.randn(2, 4)
    assert torch.autograd.gradcheck(
        lambda t: chain_backend.chain(t, a, reduction="none"),
        log_cdf,
        fast_mode=not chain_backend.supports_large_inputs,
    )


def test_multi_axis_gradient_passes_gradcheck(backend):
    assert torch.autograd.gradcheck(
        lambda t: backend.chain(t, None, grid_dims=2),
        make_random_log_cdf(3, 2, 3),
        fast_mode=not backend.supports_large_inputs,
    )


def test_gradient_scales_with_grad_output(chain_backend):
    log_cdf, weights = make_random_log_cdf(3, 4, 3), torch.tensor([0.5, -2.0, 0.0])
    actual, expected = (
        torch.autograd.grad((weights * op(log_cdf, None, reduction="none")).sum(), log_cdf)
        for op in (chain_backend.chain, reference.chain_penalty)
    )
    assert_close(actual, expected)


def test_second_backward_accumulates_and_preserves_inputs(chain_backend):
    log_cdf, a = make_random_log_cdf(5, 3), torch.randn(5)
    original_inputs = log_cdf.detach().clone(), a.clone()
    value = chain_backend.chain(log_cdf, a)
    (value + log_cdf.square().sum()).backward(retain_graph=True)
    (3 * value).backward()
    _, grad = compute_value_and_grads(reference.chain_penalty, [log_cdf], a)
    assert_close(log_cdf.grad, 4 * grad + 2 * log_cdf)
    assert_close((log_cdf, a), original_inputs, rtol=0, atol=0)


def test_strided_input_matches_reference(chain_backend):
    base, a = make_exact_log_cdf(8, 4), torch.randn(16)
    for view in (base.T, base[::2], base[:1].expand(5, 4), base[1:, 1:], base.expand(2, 8, 4)):
        assert_chain(chain_backend, view, a[::2][: view.shape[-2]], reduction="none")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_computes_in_float32(chain_backend, dtype):
    log_cdf = make_random_log_cdf(
        1024 if chain_backend.supports_large_inputs else 12, 4, dtype=dtype
    )
    value, grad = compute_value_and_grads(chain_backend.chain, [log_cdf], None)
    expected = compute_value_and_grads(reference.chain_penalty, [log_cdf.double()], None)
    assert (value.dtype, grad.dtype) == (torch.float32, dtype)
    assert_close(value.double(), expected[0], rtol=1e-5, atol=0)
    assert_close(grad, expected[1].to(dtype))


@pytest.mark.parametrize(
    "a",
    [
        torch.tensor([2, 0, 1], dtype=torch.uint8),
        torch.tensor([2, 0, 1], dtype=torch.bfloat16),
        torch.tensor([2, 0, 1]) + 2**62,
        torch.tensor([2**64 - 1, 0, 2**63], dtype=torch.uint64),
        torch.tensor([2e-12, 0, 1e-12], dtype=torch.float64) + 1,
        torch.tensor([torch.inf, -torch.inf, 0]),
        torch.tensor([[2.0], [0.0], [1.0]], requires_grad=True),
    ],
    ids=str,
)
def test_penalty_depends_only_on_order_of_a(chain_backend, a):
    log_cdf = make_random_log_cdf(3, 3, dtype=torch.float32)
    assert_close(chain_backend.chain(log_cdf, a), reference.chain_penalty(log_cdf[[1, 2, 0]], None))


def test_boolean_a_matches_integer_a(chain_backend):
    log_cdf, a = make_random_log_cdf(4, 3), torch.tensor([True, False, True, False])
    assert_close(chain_backend.chain(log_cdf, a), reference.chain_penalty(log_cdf, a.long()))


SHAPES_AND_SEEDS = st.tuples(st.integers(2, 9), st.integers(2, 4), st.integers(0, 2**16))


@given(SHAPES_AND_SEEDS)
def test_penalty_is_invariant_to_row_and_column_offsets(chain_backend, case):
    row_count, column_count, seed = case
    torch.manual_seed(seed)
    log_cdf, a = make_exact_log_cdf(row_count, column_count), torch.randint(5, (row_count,))
    shifted = log_cdf + make_exact_log_cdf(row_count, 1) + make_exact_log_cdf(1, column_count)
    results = [compute_value_and_grads(chain_backend.chain, [t], a) for t in (log_cdf, shifted)]
    assert_close(*results, rtol=0, atol=0)


@given(SHAPES_AND_SEEDS)
def test_penalty_is_invariant_to_row_permutation(chain_backend, case):
    row_count, column_count, seed = case
    torch.manual_seed(seed)
    log_cdf = make_exact_log_cdf(row_count, column_count)
    a = torch.randint(5, (row_count,))
    order = torch.randperm(row_count)
    value, grad = compute_value_and_grads(chain_backend.chain, [log_cdf], a)
    assert_close(
        compute_value_and_grads(chain_backend.chain, [log_cdf[order]], a[order]),
        (value, grad[order]),
        rtol=0,
        atol=0,
    )


@pytest.mark.parametrize("column_count", [2, 3, 4])
def test_few_columns_match_reference_when_transposed_or_half(variant, column_count):
    log_cdf = -torch.randint(64, (19, 13, column_count)) / 16
    expected = compute_value_and_grads(reference.chain_penalty, [log_cdf], None)
    for view in (log_cdf.mT.contiguous().mT, log_cdf.bfloat16(), log_cdf.half()):
        actual = compute_value_and_grads(chain_penalty, [view], None)
        assert_close(actual, expected, rtol=1e-2, atol=1e-7, check_dtype=False)
