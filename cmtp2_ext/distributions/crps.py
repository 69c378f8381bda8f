"""Each row's continuous ranked probability score, ∫ (F(t) - [y <= t])² dt."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import AffineTransform, ComposeTransform, Distribution, MixtureSameFamily

from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions import functional
from cmtp2_ext.distributions.base import GridDistribution
from cmtp2_ext.distributions.location_scale import LocationScale
from cmtp2_ext.distributions.quadrature import CHUNK_SIZE, iter_nodes, to_open_unit_interval

NODE_COUNT = 128  # on each side of the target
MAX_SUPPORT_SIZE = 2**16  # integers that the score sums over in one row


def compute_crps(distribution: Distribution, y: Tensor) -> Tensor:
    """Return the score by the distribution's own formula, else by a sum or a quadrature."""
    if isinstance(distribution, LocationScale):
        y = to_widest_float(y)
    if hasattr(distribution, "crps"):
        return distribution.crps(y)
    if functional.is_transformed(distribution):
        base, transforms = functional.get_transforms(distribution)
        if all(isinstance(transform, AffineTransform) for transform in transforms):
            affine, y = ComposeTransform(transforms), to_widest_float(y)
            x = affine.inv(y)
            return compute_crps(base, x) * affine.log_abs_det_jacobian(x, y).exp()
    if functional.is_integer_valued(distribution) and not isinstance(
        distribution, GridDistribution
    ):
        return _sum_over_counts(distribution, to_widest_float(y))
    leaf = getattr(distribution, "component_distribution", distribution)
    end = leaf.grid.horizon if isinstance(leaf, GridDistribution) else math.inf
    return torch.add(*integrate_sides(distribution, y, end, lambda t: t))


def integrate_sides(
    distribution: Distribution, y: Tensor, end: Tensor | float, measure: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return ∫ F² d(measure) up to min(y, end), and ∫ (1 - F)² dt from there to ``end``.

    By parts, these are E[2 F(X) (measure(y) - measure(X))₊] and E[2 (1 - F(X)) (X - y)₊] for a draw
    X cut off at ``end``, with F taken at the middle of a jump. X comes from the quantiles of each
    component, since a mixture's own need a search.
    """
    mixture = distribution if isinstance(distribution, MixtureSameFamily) else None
    if mixture is not None:
        distribution, y = mixture.component_distribution, y[..., None]
    # Both integrands have a kink at the target's own level, so each side gets its own nodes.
    level = to_widest_float(functional.compute_cdf(distribution, y))
    left = functional.compute_cdf_jump(distribution, y)[0]
    y = to_widest_float(y).clamp_max(end)
    measure_at_y = measure(y)

    def evaluate_levels(p: Tensor) -> tuple[Tensor, Tensor]:
        p = to_open_unit_interval(p)
        x = functional.compute_icdf(distribution, p)
        if mixture is not None:
            p = (
                torch.add(*functional.compute_cdf_jump(mixture, x.movedim(-1, 0))).movedim(0, -1)
                / 2
            )
        return x.clamp_max(end), p

    lower, upper = torch.zeros_like(level), torch.zeros_like(level)
    for nodes, weights in iter_nodes(NODE_COUNT, level):
        x, p = evaluate_levels(left * nodes)
        lower += 2 * left * (weights * p * (measure_at_y - measure(x.minimum(y)))).sum(0)
        x, p = evaluate_levels(level + (1 - level) * nodes)
        upper += 2 * (1 - level) * (weights * (1 - p) * (x - y).relu()).sum(0)
    if mixture is None:
        return lower, upper
    return functional.average_components(mixture, lower), functional.average_components(
        mixture, upper
    )


def _sum_over_counts(distribution: Distribution, y: Tensor) -> Tensor:
    first, last = functional.compute_quantiles(distribution, y.new_tensor([1e-6, 1 - 1e-6])).unbind(
        -1
    )
    if (count := int((last - first).max()) + 1) > MAX_SUPPORT_SIZE:
        raise ValueError(
            f"distribution spreads over {count} counts in a row, past the limit of "
            f"{MAX_SUPPORT_SIZE} for its CRPS; score Binned(log_cdf_of(distribution, grid), grid)"
        )
    total = (first - y).relu() + (y - first - count).relu()
    offsets = torch.arange(count, device=y.device).view(-1, *[1] * y.dim())
    for chunk in offsets.split(max(CHUNK_SIZE // y.numel(), 1)):
        k = first + chunk
        cdf = functional.compute_cdf(distribution, k)
        total += (1 - cdf).square().lerp(cdf.square(), (y - k).clamp(0, 1)).sum(0)
    return total
