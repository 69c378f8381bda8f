"""The tanh-sinh rule on (0, 1), which is accurate for a quantile function's singular ends."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

CHUNK_SIZE = 2**16  # entries evaluated at a time
MAX_ABSCISSA = 3  # The nodes end 2e-14 from 0 and from 1.


def iter_nodes(node_count: int, like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield chunks of nodes and weights, ``[n, 1, ..., 1]``, that broadcast against ``like``."""
    step = 2 * MAX_ABSCISSA / node_count
    u = torch.arange(0.5, node_count, dtype=like.dtype, device=like.device) * step - MAX_ABSCISSA
    nodes = (math.pi * u.sinh()).sigmoid().view(-1, *[1] * like.dim())
    weights = step * math.pi * u.cosh().view_as(nodes) * nodes * (1 - nodes)
    size = max(CHUNK_SIZE // max(like.numel(), 1), 1)
    return zip(nodes.split(size), weights.split(size), strict=True)


def to_open_unit_interval(p: Tensor) -> Tensor:
    eps = torch.finfo(p.dtype).eps
    return p.clamp(eps, 1 - eps)
