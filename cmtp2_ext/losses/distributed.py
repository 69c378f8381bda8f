"""Chains that span the ranks of a ``torch.distributed`` job."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._validation import check_real_tensor


class _SumOverRanks(torch.autograd.Function):
    """A sum that every rank receives. It is its own adjoint."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(grad_output, ctx.group), None


def gather_rows(rows: Tensor, group: Any = None) -> Tensor:
    """Concatenate every rank's rows, in rank order.

    It is differentiable. When each rank takes the same loss of the result, DDP's averaged
    gradient equals that of one process on the whole batch. Every rank of ``group`` must make the
    call, and the backward pass.

    Args:
        rows: This rank's rows, ``[B_rank, ...]``. Ranks may differ in ``B_rank``.
        group: The process group. ``None`` is the default one.

    Returns:
        ``[ΣB_rank, ...]`` on every rank. Outside a distributed job, ``rows`` itself.

    Raises:
        ValueError: If ``rows`` is a scalar, or its rows differ in size between ranks.

    Example:
        >>> gather_rows(torch.ones(2, 3)).shape
        torch.Size([2, 3])
    """
    check_real_tensor("rows", rows)
    if rows.dim() == 0:
        raise ValueError("rows must have shape [B, ...], got a scalar")
    if not (dist.is_available() and dist.is_initialized()):
        return rows
    rank = dist.get_rank(group)
    shapes = rows.new_zeros((dist.get_world_size(group), 2), dtype=torch.int64)
    shapes[rank] = torch.tensor([len(rows), rows.shape[1:].numel()])
    dist.all_reduce(shapes, group=group)
    row_counts, row_sizes = shapes.T.tolist()
    if len(set(row_sizes)) > 1:
        raise ValueError(f"rows must be equally wide on every rank, got {row_sizes} entries a row")
    # Each rank fills its own part of a tensor of zeros, so uneven batches need nothing more.
    padding = [0, 0] * (rows.dim() - 1) + [sum(row_counts[:rank]), sum(row_counts[rank + 1 :])]
    return _SumOverRanks.apply(F.pad(rows, padding), group)
