"""The CDF, quantiles and likelihood of any distribution: ours, torch's, or a wrapper of either."""

import math
from typing import Any

import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution, MixtureSameFamily, TransformedDistribution

from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions import families
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.families import COUNT_FAMILIES, FAMILIES, compute_log_tail
from cmtp2_ext.distributions.location_scale import LocationScale
from cmtp2_ext.distributions.parameters import get_dtype, iter_leaves


def compute_cdf(distribution: Distribution, y: Tensor) -> Tensor:
    """Return P(Y <= y), also outside the support."""
    if isinstance(distribution, (*FAMILIES, *COUNT_FAMILIES)):
        return compute_log_tail(distribution, y, lower=True).exp()
    if isinstance(distribution, GridDistribution):
        return to_widest_float(distribution.cdf(y))
    if isinstance(distribution, MixtureSameFamily):
        return average_components(
            distribution, compute_cdf(distribution.component_distribution, y[..., None])
        )
    if is_transformed(distribution):
        return compute_cdf_jump(distribution, y)[1]
    return _call_method(distribution, "cdf", _clamp(to_widest_float(y), distribution.support))


def compute_cdf_jump(distribution: Distribution, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return P(Y < y) and P(Y <= y)."""
    if isinstance(distribution, GridDistribution):
        return distribution.cdf_jump(y)
    if isinstance(distribution, MixtureSameFamily):
        left, right = compute_cdf_jump(distribution.component_distribution, y[..., None])
        return average_components(distribution, left), average_components(distribution, right)
    if is_transformed(distribution):
        base, low, high, is_increasing = _invert(distribution, y)
        left, right = compute_cdf_jump(base, low)[0], compute_cdf(base, high)
        return torch.where(is_increasing, left, 1 - right), torch.where(
            is_increasing, right, 1 - left
        )
    right = compute_cdf(distribution, y)
    is_discrete = getattr(distribution.support, "is_discrete", False)
    return compute_cdf(distribution, y.ceil() - 1) if is_discrete else right, right


def compute_log_survival(distribution: Distribution, y: Tensor) -> Tensor:
    """Return log P(Y > y)."""
    if isinstance(distribution, (GridDistribution, LocationScale)):
        return distribution.log_survival(y)
    if isinstance(distribution, (*FAMILIES, *COUNT_FAMILIES)):
        return compute_log_tail(distribution, y, lower=False)
    if isinstance(distribution, MixtureSameFamily):
        terms = compute_log_survival(distribution.component_distribution, y[..., None])
        return (terms + _get_log_weights(distribution)).logsumexp(-1)
    if is_transformed(distribution):
        base, low, high, is_increasing = _invert(distribution, y)
        return torch.where(
            is_increasing, compute_log_survival(base, high), compute_cdf_jump(base, low)[0].log()
        )
    return (-compute_cdf(distribution, y)).log1p()


def compute_log_prob(distribution: Distribution, y: Tensor) -> Tensor:
    """Return the log of the density or the mass, in the widest float type."""
    if isinstance(distribution, MixtureSameFamily):
        terms = compute_log_prob(distribution.component_distribution, y[..., None])
        return (terms + _get_log_weights(distribution)).logsumexp(-1)
    if isinstance(distribution, td.NegativeBinomial):
        return families.compute_negative_binomial_log_prob(distribution, y)
    if is_transformed(distribution) and is_integer_valued(get_transforms(distribution)[0]):
        base, low, high, _ = _invert(distribution, y)  # A mass takes no Jacobian.
        return torch.where(high.floor() >= low, compute_log_prob(base, high.floor()), -math.inf)
    is_wide = get_dtype(distribution) == torch.float64
    # A grid compares y with its point masses in the dtype of y.
    return to_widest_float(
        distribution.log_prob(to_widest_float(y) if is_wide and not _has_grid(distribution) else y)
    )


def compute_quantiles(distribution: Distribution, levels: Tensor) -> Tensor:
    """Return ``[..., Q]`` for levels ``[Q]``."""
    if isinstance(distribution, GridDistribution):
        return distribution.quantiles(levels)
    p = levels.reshape(-1, *[1] * len(distribution.batch_shape))
    return compute_icdf(distribution, p).movedim(0, -1)


def compute_icdf(distribution: Distribution, p: Tensor) -> Tensor:
    """Return the least target whose CDF reaches ``p``, which broadcasts against the batch."""
    if isinstance(distribution, COUNT_FAMILIES):  # between the bounds of Cantelli's inequality
        mean, deviation, odds = distribution.mean, distribution.stddev, (p / (1 - p)).sqrt()
        low = (mean - deviation / odds - 1).floor().clamp_min(-1)
        return _bisect_counts(distribution, p, low, (mean + deviation * odds).ceil())
    if isinstance(distribution, MixtureSameFamily):
        low, high = compute_icdf(distribution.component_distribution, p[..., None]).aminmax(dim=-1)
        if is_integer_valued(distribution):
            return _bisect_counts(distribution, p, low - 1, high)
        return _bisect_floats(distribution, p, low, high)
    if isinstance(distribution, (td.Gamma, td.StudentT)):
        return _solve_by_newton(distribution, p)
    if is_transformed(distribution):
        base, transforms = get_transforms(distribution)
        x = compute_icdf(base, torch.where(_is_increasing(transforms, p), p, 1 - p))
        return to_widest_float(td.ComposeTransform(transforms)(x))
    return _call_method(distribution, "icdf", p)


def average_components(mixture: MixtureSameFamily, values: Tensor) -> Tensor:
    """Return the mean of ``values`` ``[..., components]`` under the mixture's weights."""
    return (values * _get_log_weights(mixture).exp()).sum(-1)


def is_integer_valued(distribution: Distribution) -> bool:
    if isinstance(distribution, MixtureSameFamily):
        return is_integer_valued(distribution.component_distribution)
    if isinstance(distribution, GridDistribution):
        return bool((distribution.grid.step > 0) & distribution.grid.horizon.isinf())
    return isinstance(distribution, COUNT_FAMILIES)


def may_have_point_masses(distribution: Distribution) -> bool:
    if isinstance(distribution, MixtureSameFamily):
        return may_have_point_masses(distribution.component_distribution)
    if isinstance(distribution, TransformedDistribution):
        return may_have_point_masses(distribution.base_dist)
    return isinstance(distribution, (GridDistribution, *COUNT_FAMILIES))


def is_transformed(distribution: Distribution) -> bool:
    """Return whether it is a base and transforms, without a CDF of its own."""
    return type(distribution).cdf is TransformedDistribution.cdf and not isinstance(
        distribution, FAMILIES
    )


def get_transforms(distribution: Any) -> tuple[Distribution, list[td.Transform]]:
    """Return the base of a ``TransformedDistribution``, and its transforms as a flat list."""
    transforms = list(distribution.transforms)
    while any(isinstance(transform, td.ComposeTransform) for transform in transforms):
        transforms = [
            part for transform in transforms for part in getattr(transform, "parts", [transform])
        ]
    return distribution.base_dist, transforms


def _invert(distribution: Distribution, y: Tensor) -> tuple[Distribution, Tensor, Tensor, Tensor]:
    """Return the base, bounds on the preimage of ``y``, and where the transform is increasing.

    The bounds differ by the rounding of ``y`` and of the transforms, so that they enclose a point
    mass of the base. They are equal if it has none.
    """
    base, transforms = get_transforms(distribution)
    x, eps = to_widest_float(y), 0.0
    if may_have_point_masses(base):
        parts = [y, *(part for transform in transforms for part in vars(transform).values())]
        floats = [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
        eps = 2 * max(torch.finfo(part.dtype).eps for part in floats)
    low, high, limit = x * (1 - eps), x * (1 + eps), torch.finfo(x.dtype).max ** 0.25
    for transform in reversed(transforms):
        low, high = (transform.inv(_clamp(end, transform.codomain)) for end in (low, high))
    low, high = low.minimum(high).clamp(-limit, limit), low.maximum(high).clamp(-limit, limit)
    return base, low - eps * low.abs(), high + eps * high.abs(), _is_increasing(transforms, y)


def _is_increasing(transforms: list[td.Transform], like: Tensor) -> Tensor:
    sign: Any = math.prod(transform.sign for transform in transforms)
    return torch.as_tensor(sign > 0, device=like.device)


def _has_grid(distribution: Distribution) -> bool:
    return any(isinstance(leaf, GridDistribution) for leaf in iter_leaves(distribution))


def _get_log_weights(mixture: MixtureSameFamily) -> Tensor:
    weights = to_widest_float(mixture.mixture_distribution.probs)
    return (weights / weights.sum(-1, keepdim=True)).log()


def _clamp(y: Tensor, support: Any) -> Tensor:
    """Move ``y`` into a support, since torch raises for a value outside it."""
    y = y.clamp_min(support.lower_bound) if hasattr(support, "lower_bound") else y
    return y.clamp_max(support.upper_bound) if hasattr(support, "upper_bound") else y


def _bisect_counts(distribution: Distribution, p: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the quantile among the integers in (low, high]."""
    while (high - low > 1 + high.abs() * torch.finfo(p.dtype).eps).any():
        middle = ((low + high) / 2).ceil()
        is_reached = compute_cdf(distribution, middle) >= p
        low, high = torch.where(is_reached, low, middle), torch.where(is_reached, middle, high)
    return high


def _bisect_floats(distribution: Distribution, p: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return the quantile among the floats in [low, high], so exactly on a point mass."""
    dtype = torch.int64 if p.dtype == torch.float64 else torch.int32

    def flip_negatives(bits: Tensor) -> Tensor:  # Then the integers have the floats' order.
        return torch.where(bits < 0, bits ^ torch.iinfo(dtype).max, bits)

    low, high = (flip_negatives(end.contiguous().view(dtype)) for end in (low, high))
    while (is_open := low < high).any():
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        is_reached = compute_cdf(distribution, flip_negatives(middle).view(p.dtype)) >= p
        low, high = (
            torch.where(is_open & ~is_reached, middle + 1, low),
            middle.where(is_reached, high),
        )
    return flip_negatives(high).view(p.dtype)


def _solve_by_newton(d: td.Gamma | td.StudentT, p: Tensor) -> Tensor:
    """Return quantiles by Newton's method, in a variable u in which the log-CDF is concave."""
    if isinstance(d, td.Gamma):
        standard: Distribution = td.Gamma(to_widest_float(d.concentration), 1, validate_args=False)
        u = standard.mean.log()
    else:
        standard = td.StudentT(to_widest_float(d.df), validate_args=False)
        u = torch.zeros_like(p)
    limit = -math.log(torch.finfo(p.dtype).tiny)
    for _ in range(100):
        y, log_jacobian = (u.exp(), u) if isinstance(d, td.Gamma) else (u.sinh(), u.cosh().log())
        log_cdf = compute_log_tail(standard, y, lower=True)
        step = (p.log() - log_cdf) * (log_cdf - standard.log_prob(y) - log_jacobian).exp()
        u, previous_u = (u + step).clamp(-limit, limit / 2), u
        if not ((u - previous_u).abs() > torch.finfo(p.dtype).eps ** 0.5).any():
            break
    return u.exp() / d.rate if isinstance(d, td.Gamma) else d.loc + d.scale * u.sinh()


def _call_method(distribution: Distribution, method: str, value: Tensor) -> Tensor:
    try:
        return to_widest_float(getattr(distribution, method)(value))
    except NotImplementedError:
        raise TypeError(
            f"distribution must have a method {method} for this metric, and "
            f"{type(distribution).__name__} has none; pass Binned(log_cdf, grid)"
        ) from None
