"""The three ops in plain PyTorch: the formulas that the kernels are tested against.

The penalties hold every quadruple in memory. Nothing here checks its arguments. For the checks,
pass ``backend="reference"`` to the ops.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._validation import MASK_THRESHOLD


def violation(at_z: Tensor, at_z_prime: Tensor, at_meet: Tensor, at_join: Tensor) -> Tensor:
    """Return [L(z) + L(z') - L(z ∧ z') - L(z ∨ z')]₊. A mask on the left is H = 0, and holds.

    So does ``+inf`` on either side, which marks an entry to be skipped.
    """
    # In this grouping, a quadruple that is exactly 0 does not round to a violation.
    excess = (at_z - at_meet) + (at_z_prime - at_join)
    return excess.masked_fill(
        (at_z.abs() >= -MASK_THRESHOLD) | (at_z_prime.abs() >= -MASK_THRESHOLD), 0
    ).relu()


def _compute_pair_penalty(
    first: Tensor, second: Tensor, meet: Tensor, join: Tensor, grid_dims: int
) -> Tensor:
    """Return the mean violation over all b and b' on the grid, in the last ``grid_dims`` axes."""
    grid = first.shape[-grid_dims:]
    axes = torch.meshgrid([torch.arange(k, device=first.device) for k in grid], indexing="ij")
    b = [axis.reshape(-1, 1) for axis in axes]  # [G, 1] on each axis; transposed, it is b'
    # Flat indices, [G, G]. Inductor miscompiles the gradient of indexing with several tensors.
    b_meet = b_join = torch.zeros((), dtype=torch.int64, device=first.device)
    for axis, size in zip(b, grid, strict=True):
        b_meet = b_meet * size + torch.minimum(axis, axis.T)
        b_join = b_join * size + torch.maximum(axis, axis.T)
    at_meet, at_join = meet.flatten(-grid_dims)[..., b_meet], join.flatten(-grid_dims)[..., b_join]
    at_z = first.flatten(-grid_dims)[..., :, None]
    at_z_prime = second.flatten(-grid_dims)[..., None, :]
    return violation(at_z, at_z_prime, at_meet, at_join).sum((-2, -1)) / max(grid.numel() ** 2, 1)


def reduce_values(values: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return values
    return values.sum() / {"sum": 1, "mean": max(values.numel(), 1)}[reduction]


def chain_penalty(
    log_cdf: Tensor, a: Tensor | None, *, grid_dims: int = 1, reduction: str = "mean"
) -> Tensor:
    """Compute the chain penalty in plain PyTorch, with every quadruple in memory.

    The arguments and the result are those of :func:`cmtp2_ext.chain_penalty`. None is checked.

    Example:
        >>> chain_penalty(torch.tensor([[-2.0, 0.0], [-1.0, 0.0]]), None)
        tensor(0.2500)
    """
    *batch_shape, row_count = log_cdf.shape[:-grid_dims]
    if a is None:
        a = torch.arange(row_count, device=log_cdf.device)
    if a.shape == (row_count, 1):
        a = a.squeeze(-1)
    a, order = a.expand(*batch_shape, row_count).sort()
    log_cdf = log_cdf.take_along_dim(order[(..., *[None] * grid_dims)], dim=len(batch_shape))

    i, j = torch.triu_indices(row_count, row_count, 1, device=log_cdf.device)
    low, high = log_cdf.index_select(len(batch_shape), i), log_cdf.index_select(len(batch_shape), j)
    pairs = _compute_pair_penalty(low, high, low, high, grid_dims).masked_fill(
        a[..., i] == a[..., j], 0
    )
    return reduce_values(pairs.sum(-1) / max(len(i), 1), reduction)


def lattice_penalty(
    log_cdf: Tensor,
    log_cdf_meet: Tensor,
    log_cdf_join: Tensor,
    pairs: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """Compute the lattice penalty in plain PyTorch, with every quadruple in memory.

    The arguments and the result are those of :func:`cmtp2_ext.lattice_penalty`. None is checked.

    Example:
        >>> rows, meet, join = torch.tensor([[-1.0], [-1.0], [-0.5], [-2.0]]).split([2, 1, 1])
        >>> lattice_penalty(rows, meet, join)
        tensor(0.5000)
    """
    row_count, *grid = log_cdf.shape
    i, j = (
        torch.triu_indices(row_count, row_count, 1, device=log_cdf.device)
        if pairs is None
        else pairs
    )
    values = _compute_pair_penalty(log_cdf[i], log_cdf[j], log_cdf_meet, log_cdf_join, len(grid))
    return reduce_values(values, reduction)


def _shift_columns(x: Tensor, step: int, fill: float) -> Tensor:
    """Return a tensor whose column k is column k - ``step`` of ``x``."""
    return F.pad(x, (step, 0), value=fill)[..., :-step]


def log_cumulative_softmax(logits: Tensor) -> Tensor:
    """Compute :func:`cmtp2_ext.log_cumulative_softmax` in plain PyTorch, with no checks.

    Example:
        >>> log_cumulative_softmax(torch.zeros(2))
        tensor([-0.6931,  0.0000])
    """
    # This is what gets exported, so it avoids cummax and an exact log1p, which ONNX lacks.
    steps = [1]  # of a scan that doubles its offset each time
    while 2 * steps[-1] < logits.shape[-1]:
        steps.append(2 * steps[-1])
    running_max = logits.detach()
    for step in steps:
        running_max = torch.maximum(running_max, _shift_columns(running_max, step, -math.inf))

    # Each running sum is kept relative to the running maximum, so it stays between 1 and K.
    scale = running_max.masked_fill(running_max == -math.inf, 0)
    sums = (logits - scale).exp()
    for step in steps:
        sums = (
            sums
            + _shift_columns(sums, step, 0)
            * (_shift_columns(running_max, step, -math.inf) - scale).exp()
        )
    sums = sums + (sums.detach() == 0)  # Empty leading bins would have a gradient of 0 / 0.
    log_sums = sums.log()
    from_below = (running_max - running_max[..., -1:]) + (log_sums - log_sums[..., -1:])

    # Near the top that rounds to 0, which would lose the mass of the upper bins.
    tail = F.pad(logits.softmax(-1), (0, 1))[..., 1:].flip(-1).cumsum(-1).flip(-1)
    is_near_top = tail + from_below[..., -1:] < 0.25  # The last column is 0, or NaN in a bad row.
    tail = torch.where(is_near_top, tail, 0)
    complement = 1 - tail
    from_above = (
        complement.log() + ((1 - complement) - tail).detach()
    )  # puts back what 1 - tail rounded off
    return torch.where(is_near_top, from_above, from_below)
