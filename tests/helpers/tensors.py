"""Input tensors for the tests, and comparisons with the reference."""

import math

import torch
from torch.testing import assert_close

from cmtp2_ext import reference

RTOL = {torch.float32: 1e-5, torch.float64: 1e-10}
DTYPES = list(RTOL)

# Key distributions that are edge cases for a sort.
KEYS = {
    "uniform": lambda n, dtype: -torch.rand(n, dtype=dtype),
    "both signs": lambda n, dtype: torch.rand(n, dtype=dtype) * 0.08 - 0.04,
    "many octaves": lambda n, dtype: -(torch.randn(n, dtype=dtype) * 15).exp(),
    "clusters": lambda n, dtype: (
        -1 - torch.randint(40, (n,)) - torch.randint(9, (n,)).to(dtype) * 8 * torch.finfo(dtype).eps
    ),
    "one outlier": lambda n, dtype: torch.cat(
        [torch.randn(n - 1, dtype=dtype) * 1e-9, torch.tensor([-1e6])]
    ),
    "subnormal": lambda n, dtype: (
        torch.randint(-99, 99, (n,)).to(dtype) * torch.finfo(dtype).tiny / 64
    ),
    "one crowd": lambda n, dtype: torch.cat(
        [-1 - torch.randint(50, (n - 1,)).to(dtype) * torch.finfo(dtype).eps, torch.zeros(1)]
    ),
    "two values": lambda n, dtype: -torch.randint(2, (n,)).to(dtype),
    "constant": lambda n, dtype: -torch.ones(n, dtype=dtype),
    "ascending": lambda n, dtype: torch.arange(-n, 0, dtype=dtype),
    "descending": lambda n, dtype: -torch.arange(n, dtype=dtype),
}


def make_random_log_cdf(*shape, dtype=torch.float64):
    return (-3 * torch.rand(shape, dtype=torch.float64)).to(dtype).requires_grad_()


def make_exact_log_cdf(*shape, dtype=torch.float32, levels=24):
    """Return multiples of 1/8, whose sums are exact, and which often tie."""
    return (torch.randint(levels, shape).to(dtype) / -8).requires_grad_()


def make_lattice_inputs(make_log_cdf, row_count, *grid, pairs=None, **options):
    pair_count = row_count * (row_count - 1) // 2 if pairs is None else pairs.shape[1]
    return [make_log_cdf(n, *grid, **options) for n in (row_count, pair_count, pair_count)]


def stack_with_zeros(column):
    """Return ``[column, 0]``, a log-CDF whose differences between columns are exact."""
    return torch.stack([column, torch.zeros_like(column)], 1)


def compute_value_and_grads(op, inputs, *args, grad_output=None, **options):
    """Return ``op``'s value, then its gradient for each input. ``grad_output`` defaults to ones."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    value = op(*inputs, *args, **options)
    if grad_output is None:
        return value.detach(), *torch.autograd.grad(value.sum(), inputs)
    return value.detach(), *torch.autograd.grad(value, inputs, grad_output.to(value.dtype))


def assert_matches_oracle(op, oracle, log_cdfs, *args, **options):
    """Compare the value and the gradients with those of ``oracle`` in float64."""
    actual_results = compute_value_and_grads(op, log_cdfs, *args, **options)
    float64_inputs = [log_cdf.double() for log_cdf in log_cdfs]
    expected_results = compute_value_and_grads(oracle, float64_inputs, *args, **options)
    rtol = RTOL[log_cdfs[0].dtype]
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.dtype == log_cdfs[0].dtype
        assert_close(actual.double(), expected, rtol=rtol, atol=1e-15)


def assert_chain(backend, log_cdf, a, **options):
    assert_matches_oracle(backend.chain, reference.chain_penalty, [log_cdf], a, **options)


def assert_lattice(backend, log_cdfs, pairs=None, **options):
    assert_matches_oracle(backend.lattice, reference.lattice_penalty, log_cdfs, pairs, **options)


def compute_long_chain_penalty(log_cdf, a):
    """Return the penalty of one finite chain by the sort identity, for any number of rows."""
    row_count, column_count = log_cdf.shape
    a, order = (torch.arange(row_count) if a is None else a).sort()
    log_cdf = log_cdf[order]
    total = 0
    for l in range(column_count - 1):
        differences = log_cdf[:, l] - log_cdf[:, l + 1 :].T
        differences, value_order = differences.sort(descending=True, stable=True)
        ranks = a[value_order].argsort(stable=True).argsort()
        total = total + (differences * (ranks - torch.arange(row_count))).sum()
    return total / (math.comb(row_count, 2) * column_count**2)
