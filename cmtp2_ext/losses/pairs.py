"""Pairs of rows, and the corners of the lattice that they span."""

import torch
from torch import Generator, Tensor

from cmtp2_ext._data.directions import Directions
from cmtp2_ext.nn.constants import ModuleWithConstants


class LatticeCorners(ModuleWithConstants):
    """Maps rows ``[B, d]`` and pairs ``[2, P]`` to each pair's second point, meet and join.

    All three take the first row's free features. A feature that either row lacks is free.
    """

    def __init__(self, directions: Directions) -> None:
        super().__init__()
        indices, signs = torch.tensor(list(directions.constrained.items()), device="cpu").T
        self.register_constant("column_indices", indices.contiguous())
        self.register_constant("is_increasing", signs > 0)

    def forward(self, x: Tensor, pairs: Tensor) -> tuple[Tensor, ...]:
        column_indices, is_increasing = self.get_constants(x).values()
        anchor, constrained = x.index_select(0, pairs[0]), x.index_select(1, column_indices)
        first, other = constrained.index_select(0, pairs[0]), constrained.index_select(0, pairs[1])
        second = first.where(first.isnan() | other.isnan(), other)
        is_ordered = (first <= second) == is_increasing
        corners = second, first.where(is_ordered, second), second.where(is_ordered, first)
        return tuple(anchor.index_copy(1, column_indices, corner) for corner in corners)


def sample_pairs(x: Tensor, pair_count: int, generator: Generator | None = None) -> Tensor:
    """Return independent, uniform draws from the pairs i < j of rows of x, ``[2, pair_count]``."""
    row_count = x.shape[0]
    if row_count < 2:
        return x.new_empty((2, 0), dtype=torch.int64)
    if generator is None:  # Under torch.compile, even generator=None selects another overload.
        draws = torch.randint(2**62, (2, pair_count), device=x.device)
    else:
        draws = torch.randint(2**62, (2, pair_count), device=x.device, generator=generator)
    first = draws[0] % row_count
    second = (first + 1 + draws[1] % (row_count - 1)) % row_count
    return torch.stack([torch.minimum(first, second), torch.maximum(first, second)])
