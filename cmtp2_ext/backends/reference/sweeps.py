"""The sweeps of ``AxisTP2Loss``, with no branch on the data.

A feature's pool is its values in ascending order, and a rank is an index into the distinct ones. A
sweep draws one rank from each of V equal strata. Step s leads from rank s to rank s + 1.
"""

import math

import torch
from torch import Tensor

from cmtp2_ext._dtypes import get_compute_dtype
from cmtp2_ext.backends.interface import EXTEND_RANGE, SWEEPS, SweepArgs, Sweeps
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(EXTEND_RANGE, "reference")
def extend_range(x: Tensor, bounds: Tensor, column_indices: Tensor) -> Tensor:
    values, inf = torch.cat([x.T.index_select(0, column_indices), bounds], 1), math.inf
    low, high = (
        values.nan_to_num(inf, inf, inf).amin(1),
        values.nan_to_num(-inf, -inf, -inf).amax(1),
    )
    return torch.stack([low, high], 1).nan_to_num(math.nan, math.nan, math.nan)


def compute_pool(x: Tensor, span_values: Tensor | None, args: SweepArgs) -> Tensor:
    """Return each constrained feature's values, ``[F, B + n]``, ascending and with NaN last."""
    pool = x.T.index_select(0, args.column_indices)
    if span_values is not None:
        pool = torch.cat([pool, span_values], 1)
    return pool.sort().values


@register_kernel(SWEEPS, "reference")
def compute_sweeps(x: Tensor, span_values: Tensor | None, args: SweepArgs) -> Sweeps:
    pool, one = compute_pool(x, span_values, args), 1 << args.draw_bits
    feature_count, anchor_count, draw_count = args.draws.shape
    value_count, strata = draw_count - 1, torch.arange(draw_count - 1, device=x.device)
    # NaN is greater than nothing, so it never starts a rank.
    pool_ranks = (pool > pool.roll(1, 1)).cumsum(1)
    last_rank = pool_ranks[:, -1:, None]

    draws = args.draws.clamp(args.min_draws, args.max_draws)
    stratum_draws, step_draws = draws.split_with_sizes([value_count, 1], 2)
    stratum_size = (last_rank - (value_count - 2)).clamp_min(1)
    offsets = stratum_draws * stratum_size >> args.draw_bits
    ranks = offsets.addcmul(last_rank + 1, strata) // value_count

    # The sweeps share out the steps onto and off a point mass, and a quarter of them draw none.
    row_counts = torch.zeros_like(pool_ranks).scatter_add(
        1, pool_ranks, torch.ones_like(pool_ranks)
    )
    is_point_mass = row_counts >= args.point_mass_row_count
    step_counts = (is_point_mass | is_point_mass.roll(-1, 1)).cumsum(1)
    step_draws = step_draws.flatten(1) + torch.arange(anchor_count, device=x.device) * one
    step_indices = step_draws * step_counts[:, -1:] // (anchor_count * one * 3 // 4)
    step = torch.searchsorted(step_counts, step_indices, right=True).unsqueeze(2)
    # The ranks on either side of the step move to its ends, which keeps them in order.
    lower = (torch.searchsorted(ranks, step, right=True) - 1).clamp(0, value_count - 2)
    ranks = ranks.scatter(2, lower + strata[:2], step + strata[:2]).where(step < last_rank, ranks)

    values = pool.gather(1, torch.searchsorted(pool_ranks, ranks.flatten(1)))
    points = torch.where(
        args.column_indices.view(-1, 1, 1, 1) == torch.arange(x.shape[1], device=x.device),
        values.view(feature_count, anchor_count, value_count, 1),
        x.index_select(0, args.row_indices).view(feature_count, anchor_count, 1, -1),
    )
    pair_counts = args.pair_counts[last_rank.clamp_max(value_count - 1)]
    weight = value_count * (value_count - 1) / 2 / (feature_count * anchor_count)
    weights = x.new_full((), weight, dtype=get_compute_dtype(x)) / pair_counts
    a, weights = (ranks * args.signs).flatten(0, 1), weights.expand(-1, anchor_count, 1).flatten()
    return Sweeps(points.flatten(0, 2), a, args.row_indices, weights)
