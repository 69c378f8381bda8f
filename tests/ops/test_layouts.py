"""The C++ kernels read strided inputs without a copy, and skip gradients that are not required."""

import math

import pytest
import torch
from helpers.tensors import (
    DTYPES,
    compute_value_and_grads,
    make_exact_log_cdf,
    make_lattice_inputs,
    make_random_log_cdf,
)
from torch.testing import assert_close

from cmtp2_ext import chain_penalty, lattice_penalty
from cmtp2_ext.backends.cpp.chain import compute_chain_backward

HALF_DTYPES = [torch.bfloat16, torch.float16]
CHAIN_SHAPES = [(40, 3, 5), (19, 6, 37), (2, 170, 3), (170, 21), (3, 4, 170), (2, 3, 5, 4)]


def iter_layouts(log_cdf):
    """Yield equal tensors: contiguous, transposed, with reversed axes, and with stride 2."""
    axes = tuple(reversed(range(log_cdf.dim())))
    yield log_cdf
    yield log_cdf.mT.contiguous().mT
    yield log_cdf.permute(axes).contiguous().permute(axes)
    yield torch.stack([log_cdf, log_cdf + math.nan], -1)[..., 0]


def assert_bitwise_equal(actual, expected):
    assert_close(actual[0], expected[0], rtol=0, atol=0)
    assert_close(actual[1:], tuple(x.to(actual[1].dtype) for x in expected[1:]), rtol=0, atol=0)


def promote_half(log_cdf):
    return log_cdf.to(torch.promote_types(log_cdf.dtype, torch.float32))


@pytest.mark.parametrize("dtype", DTYPES + HALF_DTYPES)
@pytest.mark.parametrize("shape", CHAIN_SHAPES)
def test_chain_result_is_independent_of_layout(variant, dtype, shape):
    log_cdf = make_random_log_cdf(*shape, dtype=dtype).detach()
    a = torch.randn(*shape[:-1], 2)[..., 0]
    for feature in (None, a, a[..., :1].expand(a.shape)):
        expected = compute_value_and_grads(
            chain_penalty,
            [promote_half(log_cdf)],
            feature if feature is None else feature.contiguous(),
        )
        for view in iter_layouts(log_cdf):
            assert_bitwise_equal(compute_value_and_grads(chain_penalty, [view], feature), expected)


@pytest.mark.parametrize("dtype", DTYPES + HALF_DTYPES)
@pytest.mark.parametrize("grid", [(3,), (37,), (3, 6)])
def test_lattice_result_is_independent_of_layout(variant, dtype, grid):
    log_cdfs = [t.detach() for t in make_lattice_inputs(make_random_log_cdf, 9, *grid, dtype=dtype)]
    expected = compute_value_and_grads(lattice_penalty, map(promote_half, log_cdfs))
    for views in zip(*map(iter_layouts, log_cdfs), strict=True):
        assert_bitwise_equal(compute_value_and_grads(lattice_penalty, views), expected)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_every_half_precision_value_converts_exactly(variant, dtype):
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    log_cdf = torch.zeros(2**16, 2, 2, dtype=dtype)
    log_cdf[:, 0, 0] = numbers.where(~(numbers.float() > 0.05) | numbers.isinf(), 0)
    actual, expected = (
        chain_penalty(t, None, reduction="none") for t in (log_cdf, log_cdf.float())
    )
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="floored_log"):
        chain_penalty(torch.full((2, 2), 0.05002, dtype=dtype), None)


def test_negative_bit_view_is_resolved():
    log_cdf = make_random_log_cdf(5, 3).detach()
    view = torch.complex(log_cdf, -log_cdf).conj().imag
    assert view.is_neg() and chain_penalty(view, None) == chain_penalty(log_cdf, None)


@pytest.mark.parametrize("shape", [*CHAIN_SHAPES, (20_000, 3)])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_chain_value_is_unchanged_under_no_grad(variant, shape, thread_count):
    torch.set_num_threads(thread_count)
    log_cdf, a = make_exact_log_cdf(*shape, levels=1000), torch.randint(shape[-2] * 5, shape[:-1])
    masked = log_cdf.masked_fill(torch.rand(shape) < 0.1, -1e4)
    for inputs in ((log_cdf, None), (log_cdf, a), (masked, None), (log_cdf.double(), None)):
        expected = chain_penalty(*inputs, reduction="none")
        with torch.no_grad():
            assert_close(chain_penalty(*inputs, reduction="none"), expected, rtol=1e-7, atol=0)


def test_lattice_and_multi_axis_values_are_unchanged_under_no_grad(variant):
    log_cdfs = make_lattice_inputs(make_random_log_cdf, 9, 3, 4)
    expected = lattice_penalty(*log_cdfs), chain_penalty(log_cdfs[0], None, grid_dims=2)
    with torch.no_grad():
        assert expected == (
            lattice_penalty(*log_cdfs),
            chain_penalty(log_cdfs[0], None, grid_dims=2),
        )


def test_forward_mode_ad_raises():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        chain_penalty(torch.autograd.forward_ad.make_dual(*torch.zeros(2, 3, 3)), None)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_gradients_round_as_torch_does(variant, dtype):
    """Covers every value, each midpoint between two, and the midpoint's float32 neighbors."""
    numbers = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    midpoints = ((numbers[:-1] + numbers[1:]) / 2).float()
    neighbors = [midpoints.nextafter(torch.tensor(end)) for end in (0.0, math.inf)]
    overflow_values = torch.tensor([65519.99, 65520, 1e5, 3.39e38, 3.4e38, math.nan])
    grad = torch.cat([numbers.float(), midpoints, *neighbors, overflow_values]).expand(2, 1, -1)
    grad_output = torch.tensor([1.0, -1.0])
    expected = (grad * grad_output.view(2, 1, 1)).to(dtype)
    assert_close(
        compute_chain_backward(grad_output, grad, dtype), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_per_chain_grad_output_applies_in_half_precision(backend, dtype):
    def compute_weighted_penalties(log_cdf):
        return backend.chain(log_cdf, None, reduction="none") * torch.arange(-3.0, 3).view(3, 2).T

    log_cdf = make_exact_log_cdf(2, 3, 4, 5).detach()
    assert_bitwise_equal(
        compute_value_and_grads(compute_weighted_penalties, [log_cdf.to(dtype)]),
        compute_value_and_grads(compute_weighted_penalties, [log_cdf]),
    )
