"""Proper scoring rules."""

import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext.distributions import functional
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.crps import compute_crps, integrate_sides
from cmtp2_ext.distributions.likelihoods import reduce_losses
from cmtp2_ext.metrics.arguments import Values, distribution_metric, read_rows, read_tensor
from cmtp2_ext.metrics.censoring import Censoring


@distribution_metric
def nll(
    distribution: Distribution,
    y: Values,
    *,
    event: Values | None = None,
    weight: Values | None = None,
) -> Tensor:
    """Compute the mean negative log-likelihood, with the log-survival for censored rows.

    A density and a mass have different units, so compare distributions with the same point masses.

    Args:
        distribution: One distribution for each row, or a single one for all.
        y: The targets, one for each row.
        event: False where ``y`` is a censoring time.
        weight: The non-negative weight of each row.

    Returns:
        A scalar.

    Raises:
        TypeError: If ``distribution`` is not a supported torch distribution.
        ValueError: If a per-row argument has the wrong shape or a missing or invalid value.

    Example:
        >>> nll(torch.distributions.Exponential(1.0), torch.tensor([1.0, 3.0]))
        tensor(2., dtype=torch.float64)
    """
    distribution, y, is_event, weight = read_rows(distribution, y, event, weight)
    if event is None or is_event.all():
        return reduce_losses(-functional.compute_log_prob(distribution, y), weight)
    y_in_support = y
    if not isinstance(
        distribution, GridDistribution
    ):  # A censored time need not be in the support.
        median = functional.compute_icdf(distribution, weight.new_tensor(0.5))
        y_in_support = torch.where(is_event, y, median.to(y.dtype))
    log_prob = functional.compute_log_prob(distribution, y_in_support)
    return reduce_losses(
        -log_prob.where(is_event, functional.compute_log_survival(distribution, y)), weight
    )


@distribution_metric
def crps(
    distribution: Distribution,
    y: Values,
    *,
    event: Values | None = None,
    weight: Values | None = None,
) -> Tensor:
    """Compute the mean continuous ranked probability score, ∫ (F(b) - [y <= b])² db.

    If ``event`` is false in some rows, it is the integral of :func:`brier` up to the greatest
    ``y``. Otherwise, on a censored grid, the integral ends at the grid's last event.

    It is exact for :class:`~cmtp2_ext.Binned`, normal and logistic distributions, a sum for counts
    and their mixtures, and a quadrature for the rest.

    Args:
        distribution: One distribution for each row, or a single one for all.
        y: The targets, one for each row.
        event: False where ``y`` is a censoring time.
        weight: The non-negative weight of each row.

    Returns:
        A scalar, in the units of ``y``.

    Raises:
        TypeError: If ``distribution`` is not a supported torch distribution.
        ValueError: If a per-row argument has the wrong shape or a missing or invalid value, or
            a torch distribution of counts spreads over more than 65,536 of them in one row.

    Example:
        >>> crps(torch.distributions.Uniform(0.0, 1.0), torch.tensor([0.0]))
        tensor(0.3333, dtype=torch.float64)
    """
    args = read_rows(distribution, y, event, weight)
    if event is None or not args.has_censoring:
        return reduce_losses(compute_crps(args.distribution, args.y), args.weight)
    censoring = Censoring.estimate(args.y, args.event, args.weight)
    end = censoring.times[-1]
    before, after = integrate_sides(args.distribution, args.y, end, censoring.integrate_inverse)
    after = torch.where(args.event, after / censoring.get_survival(args.y, right=False), 0)
    return reduce_losses(before + after, args.weight)


@distribution_metric
def brier(
    distribution: Distribution,
    y: Values,
    times: Values,
    *,
    event: Values | None = None,
    weight: Values | None = None,
) -> Tensor:
    """Compute the mean squared error of the probability that the event occurs by each time.

    A row censored by then is left out. The others are weighted by the inverse of their probability
    of being uncensored, which is the Kaplan-Meier estimate from these rows (Graf et al. 1999).

    Args:
        distribution: One distribution for each row, or a single one for all.
        y: The targets, one for each row.
        times: ``[T]``.
        event: False where ``y`` is a censoring time.
        weight: The non-negative weight of each row.

    Returns:
        ``[T]``.

    Raises:
        TypeError: If ``distribution`` is not a supported torch distribution.
        ValueError: If a per-row argument has the wrong shape or a missing or invalid value, or
            a time is past the end of follow-up.

    Example:
        >>> brier(torch.distributions.Uniform(0.0, 4.0), torch.tensor([1.0, 3.0]), [2.0])
        tensor([0.2500], dtype=torch.float64)
    """
    distribution, y, event, weight = read_rows(distribution, y, event, weight)
    times = read_tensor("times", times, y.device).to(y)
    if times.dim() != 1 or not len(times) or not times.isfinite().all():
        raise ValueError(f"times must be a list of finite numbers, got {times!r}")
    censoring = Censoring.estimate(y, event, weight)
    survivals = censoring.get_survival(times, right=True)
    if not survivals.all():
        raise ValueError(
            f"times must be below {censoring.times[-1]:g}, where the last row is censored, got "
            f"{times.max():g}"
        )
    event_weight = torch.where(event & (weight > 0), 1 / censoring.get_survival(y, right=False), 0)
    scores = []
    for time, survival in zip(times, survivals, strict=True):
        cdf = functional.compute_cdf(distribution, time)
        errors = torch.where(y <= time, event_weight * (1 - cdf).square(), cdf.square() / survival)
        scores.append((weight * errors).sum())
    return torch.stack(scores) / weight.sum()
