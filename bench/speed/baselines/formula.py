"""The formula rewritten for speed: it visits every quadruple, and autograd does the rest."""

import math

import torch
from torch import Tensor

from cmtp2_ext.diagnostics.quadruples import compute_grid_meet_and_join


def _prepare_inputs(log_cdf: Tensor, a: Tensor | None) -> tuple[Tensor, Tensor, int]:
    """The table, a in its dtype, and the mean's denominator."""
    log_cdf = log_cdf.to(torch.promote_types(log_cdf.dtype, torch.float32))
    row_count, column_count = log_cdf.shape[-2:]
    a = torch.arange(row_count, device=log_cdf.device) if a is None else a
    return log_cdf, a.to(log_cdf.dtype), log_cdf.numel() * column_count * (row_count - 1) // 2


def _compute_differences(log_cdf: Tensor) -> Tensor:
    l, k = torch.triu_indices(log_cdf.shape[-1], log_cdf.shape[-1], 1, device=log_cdf.device)
    return log_cdf.index_select(-1, l) - log_cdf.index_select(-1, k)


def compute_chain(log_cdf: Tensor, a: Tensor | None) -> Tensor:
    """Differences of the columns l < k are formed once, and broadcast with no gather."""
    log_cdf, a, quadruples = _prepare_inputs(log_cdf, a)
    e = _compute_differences(log_cdf)
    pairs = (e[..., None, :, :] - e[..., :, None, :]).relu().sum(-1)
    return (pairs * (a[..., :, None] < a[..., None, :])).sum() / quadruples


def compute_chain_in_keops(log_cdf: Tensor, a: Tensor | None) -> Tensor:
    from pykeops.torch import LazyTensor

    log_cdf, a, quadruples = _prepare_inputs(log_cdf, a)
    e, a = _compute_differences(log_cdf), a.expand(log_cdf.shape[:-1])[..., None].contiguous()
    e_i, e_j = LazyTensor(e[..., :, None, :]), LazyTensor(e[..., None, :, :])
    a_i, a_j = LazyTensor(a[..., :, None, :]), LazyTensor(a[..., None, :, :])
    pairs = (e_j - e_i).relu().sum(-1) * (a_j - a_i).sign().relu()
    return pairs.sum_reduction(axis=log_cdf.dim() - 1, backend="CPU").sum() / quadruples


def compute_lattice(log_cdf: Tensor, meet: Tensor, join: Tensor, pairs: Tensor | None) -> Tensor:
    """The leading axes of the grid are gathered; the last is two broadcast triangles."""
    row_count, *leading, column_count = log_cdf.shape
    dtype, device, positions = (
        torch.promote_types(log_cdf.dtype, torch.float32),
        log_cdf.device,
        math.prod(leading),
    )
    log_cdf, meet, join = (
        t.to(dtype).reshape(-1, positions, column_count) for t in (log_cdf, meet, join)
    )
    i, j = torch.triu_indices(row_count, row_count, 1, device=device) if pairs is None else pairs
    first, second = log_cdf[i], log_cdf[j]
    if leading:
        both = torch.arange(positions**2, device=device)
        p, q = both // positions, both % positions
        meet_positions, join_positions = compute_grid_meet_and_join(p, q, torch.Size(leading))
        first, second, meet, join = (
            first[:, p],
            second[:, q],
            meet[:, meet_positions],
            join[:, join_positions],
        )
    k = torch.arange(column_count, device=device)
    upper = (first - meet)[..., :, None] + (second - join)[..., None, :]
    lower = (first - join)[..., :, None] + (second - meet)[..., None, :]
    return torch.where(k[:, None] <= k, upper, lower).relu().mean()
