"""The reference against the definition, evaluated with explicit loops."""

import itertools

import pytest
import torch
from helpers.tensors import (
    assert_matches_oracle,
    compute_long_chain_penalty,
    make_exact_log_cdf,
    make_lattice_inputs,
    make_random_log_cdf,
)

from cmtp2_ext import reference


def compute_pair_penalty(first, second, meet, join):
    points = list(itertools.product(*map(range, first.shape)))
    total = 0.0
    for b, c in itertools.product(points, points):
        low, high = tuple(map(min, b, c)), tuple(map(max, b, c))
        total += max((first[b] + second[c] - meet[low] - join[high]).item(), 0)
    return total / len(points) ** 2


@pytest.mark.parametrize("grid", [(4,), (2, 3)])
def test_chain_penalty_matches_definition(grid):
    log_cdf, a = make_random_log_cdf(5, *grid), torch.tensor([3, 1, 3, 0, 2])
    ordered_pairs = [(log_cdf[i], log_cdf[j]) for i in range(5) for j in range(5) if a[i] < a[j]]
    expected = sum(compute_pair_penalty(low, high, low, high) for low, high in ordered_pairs) / 10
    assert reference.chain_penalty(log_cdf, a, grid_dims=len(grid)).item() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("grid", [(4,), (2, 3)])
def test_lattice_penalty_matches_definition(grid):
    log_cdf, meet, join = make_lattice_inputs(make_random_log_cdf, 4, *grid)
    pairs = enumerate(itertools.combinations(range(4), 2))
    expected = (
        sum(compute_pair_penalty(log_cdf[i], log_cdf[j], meet[p], join[p]) for p, (i, j) in pairs)
        / 6
    )
    assert reference.lattice_penalty(log_cdf, meet, join).item() == pytest.approx(expected)


def test_long_chain_oracle_matches_reference():
    log_cdf, a = make_exact_log_cdf(30, 4, dtype=torch.float64), torch.randint(9, (30,))
    assert_matches_oracle(compute_long_chain_penalty, reference.chain_penalty, [log_cdf], a)
