"""The C++ argsort and tie handling, in isolation from the penalty."""

import pytest
import torch
from helpers.tensors import DTYPES, KEYS

from cmtp2_ext.backends.cpp import extension


def compute_order_and_count_deltas(keys, a):
    dtype_name = str(keys.dtype).removeprefix("torch.")
    kernel = getattr(extension.native, f"order_and_count_deltas_{dtype_name}")
    return kernel(keys.tolist(), a.tolist())


def assert_matches_torch_argsort(keys):
    order, _ = compute_order_and_count_deltas(keys, torch.arange(len(keys)))
    assert order == keys.argsort(descending=True, stable=True).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("keys", KEYS)
def test_argsort_matches_torch_for_each_key_distribution(variant, keys, dtype):
    for n in (2, 47, 300, 4097, 16384):  # rank sort, sorting network and bucket sort
        assert_matches_torch_argsort(KEYS[keys](n, dtype))


def test_argsort_orders_infinities_and_ties_signed_zeros(variant):
    for n in (30, 300, 16384):
        values = torch.tensor([-torch.inf, -0.0, 0.0, 1.0, torch.inf])
        assert_matches_torch_argsort(values[torch.randint(5, (n,))])


@pytest.mark.parametrize("keys", ["both signs", "one crowd"])  # in 32-bit words, and in 64
def test_argsort_matches_torch_for_every_network_size(variant, keys):
    for n in [*range(1, 100), *range(100, 800, 7), *range(800, 14000, 431)]:
        assert_matches_torch_argsort(KEYS[keys](n, torch.float32))


@pytest.mark.parametrize("distinct_count", [1, 2, 10, 300, 3000, 10**9])  # from many ties to none
@pytest.mark.parametrize("n", [0, 1, 30, 301])
def test_count_deltas_exclude_tied_pairs(variant, distinct_count, n):
    keys, a = torch.randint(50, (n,)).float(), torch.randint(distinct_count, (n,)).sort().values
    is_violated = (a[:, None] < a) & (keys[:, None] < keys)  # [earlier, later]
    _, count_deltas = compute_order_and_count_deltas(keys, a)
    assert count_deltas == (is_violated.sum(0) - is_violated.sum(1)).tolist()
