"""Quantiles, and how often they cover the targets."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext._dtypes import promote_to_float
from cmtp2_ext._validation import check_min_integer
from cmtp2_ext.distributions import functional
from cmtp2_ext.distributions.parameters import get_device
from cmtp2_ext.metrics.arguments import (
    LEVELS,
    ScoreArgs,
    Values,
    distribution_metric,
    read_finite,
    read_levels,
    read_rows,
)


@distribution_metric
def quantiles(distribution: Distribution, levels: Values = LEVELS) -> Tensor:
    """Compute the quantiles of each row.

    Args:
        distribution: Any batch shape ``[...]``.
        levels: ``[Q]``, each in (0, 1).

    Returns:
        ``[..., Q]``.

    Raises:
        TypeError: If ``distribution`` is not a torch distribution with quantiles.
        ValueError: If a level is out of range.

    Example:
        >>> quantiles(torch.distributions.Uniform(10.0, 20.0), [0.1, 0.5])
        tensor([11., 15.], dtype=torch.float64)
    """
    return functional.compute_quantiles(distribution, read_levels(levels, get_device(distribution)))


@distribution_metric
def calibration_error(
    distribution: Distribution,
    y: Values,
    levels: Values = LEVELS,
    *,
    event: Values | None = None,
    weight: Values | None = None,
) -> Tensor:
    """Compute the mean gap between a level and the fraction of targets that its quantile covers.

    A target on a point mass counts fractionally, so that the true distribution scores near 0. So
    does a censored one, by its predicted probability of being covered given that it exceeds ``y``.

    Args:
        distribution: One distribution for each row, or a single one for all.
        y: The targets, one for each row.
        levels: ``[Q]``, each in (0, 1).
        event: False where ``y`` is a censoring time.
        weight: The non-negative weight of each row.

    Returns:
        A scalar.

    Raises:
        TypeError: If ``distribution`` is not a supported torch distribution.
        ValueError: If a per-row argument has the wrong shape or a missing or invalid value.

    Example:
        >>> calibration_error(torch.distributions.Uniform(0.0, 1.0), torch.tensor([0.1]), [0.75])
        tensor(0.2500, dtype=torch.float64)
    """
    args = read_rows(distribution, y, event, weight)
    p = read_levels(levels, args.y.device)
    group_indices = args.y.new_zeros(args.y.numel(), dtype=torch.long)
    return (_compute_coverage(args, p, group_indices, 1) - p).abs().mean()


@distribution_metric
def tail_coverage(
    distribution: Distribution,
    y: Values,
    by: Values,
    *,
    groups: int = 4,
    levels: Values = (0.05, 0.95),
    event: Values | None = None,
    weight: Values | None = None,
) -> Tensor:
    """Compute the fraction of targets that each quantile covers, conditional on ``by``.

    Args:
        distribution: One distribution for each row, or a single one for all.
        y: The targets, one for each row.
        by: A number for each row. Rows are grouped in ascending order of it, with ties together.
        groups: The number of groups, which have equal weight as far as ties allow.
        levels: ``[Q]``, each in (0, 1).
        event: False where ``y`` is a censoring time.
        weight: The non-negative weight of each row.

    Returns:
        ``[groups, Q]``, with NaN for an empty group.

    Raises:
        TypeError: If ``distribution`` is not a supported torch distribution.
        ValueError: If a per-row argument has the wrong shape or a missing or invalid value.

    Example:
        >>> y = torch.tensor([0.1, 0.7, 0.8, 0.9])
        >>> tail_coverage(torch.distributions.Uniform(0.0, 1.0), y, y, groups=2, levels=[0.5])
        tensor([[0.5000],
                [0.0000]], dtype=torch.float64)
    """
    check_min_integer("groups", groups, 1)
    args = read_rows(distribution, y, event, weight)
    shape, device = args.y.shape, args.y.device
    keys = promote_to_float(read_finite("by", by, shape, device))
    _, ranks = keys.flatten().unique(return_inverse=True)
    mass = ranks.bincount(args.weight.flatten())
    group_indices = ((mass.cumsum(0) - mass / 2) * groups / mass.sum()).long().clamp_max(groups - 1)
    return _compute_coverage(args, read_levels(levels, device), group_indices[ranks], groups)


def _compute_coverage(
    args: ScoreArgs, levels: Tensor, group_indices: Tensor, group_count: int
) -> Tensor:
    """Return the covered fraction of each group at each level, ``[group_count, Q]``.

    A target is uniform over the CDF's jump at it, or if censored over the levels above its CDF.
    """
    low, high = functional.compute_cdf_jump(args.distribution, args.y)
    if args.has_censoring:
        low = low.where(args.event, functional.compute_cdf(args.distribution, args.y))
        high = high.where(args.event, 1)
    low, width = low.flatten(), (high - low).flatten().clamp_min(torch.finfo(low.dtype).tiny)
    weight = args.weight.flatten()
    covered = (weight * ((level - low) / width).clamp(0, 1) for level in levels)
    sums = torch.stack(
        [group_indices.bincount(values, group_count) for values in (weight, *covered)], 1
    )
    return sums[:, 1:] / sums[:, :1]
