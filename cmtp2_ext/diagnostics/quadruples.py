"""The quadruples of sorted chains: an enumeration, an exact count, or a seeded sample."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from cmtp2_ext._data.chains import SortedChains
from cmtp2_ext.losses.pairs import sample_pairs
from cmtp2_ext.ops.lattice import count_violations
from cmtp2_ext.reference import violation

CHUNK_SIZE = 2**18  # quadruples


class QuadrupleChunk(NamedTuple):
    """Violations and their indices into ``[C, B, G]``. The tensors broadcast to one shape."""

    violations: Tensor
    chain: Tensor
    lower_row: Tensor
    upper_row: Tensor
    b: Tensor
    b_prime: Tensor


def compute_grid_meet_and_join(
    b: Tensor, b_prime: Tensor, grid_shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return the meet and the join of grid points. All four are flat indices."""
    meet = torch.zeros_like(b)
    for axis, size in enumerate(grid_shape):
        stride = grid_shape[axis + 1 :].numel()
        meet += torch.minimum(b // stride % size, b_prime // stride % size) * stride
    return meet, b + b_prime - meet


def count_violated_quadruples(chains: SortedChains, tolerance: float) -> int:
    """Return how many violations exceed ``tolerance``, on one grid axis.

    Two rows of a chain are their own meet and join, so the lattice op can count them once the
    left side of the inequality is lowered by ``tolerance``.
    """
    count = 0
    for c, i, j in _iter_untied_pairs(chains, CHUNK_SIZE // (2 * chains.values.shape[2])):
        log_cdf = chains.values[torch.cat([c, c]), torch.cat([i, j])].double()
        pairs, (meet, join) = torch.arange(len(log_cdf)).view(2, -1), log_cdf.chunk(2)
        count += count_violations(log_cdf - tolerance / 2, meet, join, pairs)
    return count


def enumerate_quadruples(chains: SortedChains, grid_shape: torch.Size) -> Iterator[QuadrupleChunk]:
    """Yield every quadruple that can be violated."""
    log_cdf, grid_indices = chains.values, torch.arange(grid_shape.numel())
    b, b_prime = torch.cartesian_prod(grid_indices, grid_indices).T
    meet, join = compute_grid_meet_and_join(b, b_prime, grid_shape)
    b, b_prime, meet, join = (index[meet != b] for index in (b, b_prime, meet, join))
    for c, i, j in _iter_untied_pairs(chains, CHUNK_SIZE // len(b)) if len(b) else ():
        # With the pairs on the last axis, indexing by grid point copies contiguous memory.
        lower, upper = log_cdf[c, i].T.contiguous(), log_cdf[c, j].T.contiguous()
        violations = violation(lower[b], upper[b_prime], lower[meet], upper[join])
        yield QuadrupleChunk(violations, c, i, j, b[:, None], b_prime[:, None])


def sample_quadruples(
    chains: SortedChains, grid_shape: torch.Size, sample_count: int, generator: Generator
) -> Iterator[QuadrupleChunk]:
    """Yield independent draws from all quadruples, including those of tied rows."""
    chain_count, row_count, grid_size = chains.values.shape
    entries, group_starts = chains.values.flatten(), chains.group_starts.flatten()
    for start in range(0, sample_count, CHUNK_SIZE):
        size = min(CHUNK_SIZE, sample_count - start)
        c = torch.randint(chain_count, (size,), generator=generator)
        i, j = sample_pairs(chains.values[0], size, generator)
        b, b_prime = torch.randint(grid_size, (2, size), generator=generator)
        meet, join = compute_grid_meet_and_join(b, b_prime, grid_shape)
        lower, upper = (row.add(c, alpha=row_count) for row in (i, j))
        corners = (lower, b), (upper, b_prime), (lower, meet), (upper, join)
        violations = violation(
            *(entries.index_select(0, column.add(row, alpha=grid_size)) for row, column in corners)
        )
        is_tied = group_starts.index_select(0, lower) == group_starts.index_select(0, upper)
        yield QuadrupleChunk(violations.masked_fill(is_tied, 0), c, i, j, b, b_prime)


def _iter_untied_pairs(chains: SortedChains, chunk_size: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield chunks of the chain, lower row and upper row indices of the pairs that differ in a."""
    row_count = chains.a.shape[1]
    i, j = torch.triu_indices(row_count, row_count, 1)
    chain, pair = (chains.group_starts[:, i] != chains.group_starts[:, j]).nonzero().T
    for start in range(0, len(pair), step := max(chunk_size, 1)):
        chunk = pair[start : start + step]
        yield chain[start : start + step], i[chunk], j[chunk]
