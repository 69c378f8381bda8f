"""Exact log-CDFs for torch's distributions, with gradients to every parameter.

Beyond the normal, each family is an incomplete beta or gamma function. In the logit or the log of
its argument, that is the integral of a log-concave density. We integrate the side that lies away
from the mode, relative to the density where it starts, so nothing underflows.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import distributions as td

from cmtp2_ext._compat import check_support
from cmtp2_ext._dtypes import promote_to_float, to_widest_float
from cmtp2_ext.distributions.grid import GridLike, as_grid
from cmtp2_ext.distributions.location_scale import Normal
from cmtp2_ext.distributions.log_space import log_sigmoid
from cmtp2_ext.distributions.parameters import iter_leaves, widen_parameters
from cmtp2_ext.ops.quadrature import integrate_log_concave

FAMILIES = (
    td.Normal,
    td.LogNormal,
    td.StudentT,
    td.Gamma,
    td.Exponential,
    td.Weibull,
    td.Poisson,
    td.NegativeBinomial,
)
COUNT_FAMILIES = (td.Poisson, td.NegativeBinomial, td.Geometric, td.Binomial, td.Bernoulli)
MIN_STIRLING_ARGUMENT = 1e4  # From here, one term of the series is exact in float64.
POISSON_LIMIT = 21  # for log r and -logit p; the variance is then within 1e-9 of the mean


def log_cdf_of(distribution: td.Distribution, thresholds: GridLike) -> Tensor:
    """Compute the log-CDF of a batch of torch distributions at the thresholds of a grid.

    Args:
        distribution: A Normal, LogNormal, StudentT, Gamma, Exponential, Weibull, Poisson or
            NegativeBinomial, with the batch shape ``[...]``.
        thresholds: A :class:`Grid`, or ascending values.

    Returns:
        ``[..., K]``, whose last column is 0, with gradients to every parameter. In float64 its
        relative error is below 1e-4, also far in the lower tail.

    Raises:
        TypeError: If ``distribution`` is of another family.
        ValueError: If ``thresholds`` does not ascend.

    Example:
        >>> log_cdf_of(torch.distributions.Poisson(torch.tensor([1.0, 1000.0])), [0, 1])
        tensor([[-1.0000e+00, -3.0685e-01,  0.0000e+00],
                [-1.0000e+03, -9.9309e+02,  0.0000e+00]])
    """
    if not isinstance(distribution, FAMILIES):
        raise TypeError(
            f"distribution must be one of {', '.join(family.__name__ for family in FAMILIES)}, got "
            f"{type(distribution).__name__}; for another family, pass its CDF to floored_log"
        )
    parameter = next(iter_leaves(distribution))
    assert isinstance(parameter, Tensor)
    b = as_grid(thresholds).to(parameter.device).thresholds[:-1]
    b = b.reshape(-1, *[1] * len(distribution.batch_shape))
    log_cdf = compute_log_tail(widen_parameters(distribution), b, lower=True)
    return F.pad(log_cdf.movedim(0, -1).to(promote_to_float(parameter).dtype), (0, 1))


def compute_log_tail(d: td.Distribution, y: Tensor, *, lower: bool) -> Tensor:
    """Return log P(Y <= y) if ``lower``, else log P(Y > y), for a supported family."""
    y, sign = to_widest_float(y), 1 if lower else -1
    if isinstance(d, (td.Normal, td.StudentT)):
        z = sign * (y - d.loc) / d.scale
        if isinstance(d, td.Normal):
            return Normal.standard_log_cdf(z)
        half_df = to_widest_float(d.df) / 2
        return _compute_log_betainc(half_df, half_df, 2 * (z / (2 * half_df).sqrt()).asinh())

    is_discrete = isinstance(d, COUNT_FAMILIES)
    in_support = y >= 0 if is_discrete else y > 0
    y = torch.where(in_support, y.floor() + 1 if is_discrete else y, 1)
    if isinstance(d, td.LogNormal):
        log_tail = Normal.standard_log_cdf(sign * (y.log() - d.loc) / d.scale)
    elif isinstance(d, td.NegativeBinomial):
        r, logits = _to_positive(d.total_count), to_widest_float(d.logits)
        # Near the Poisson limit, 1 - p rounds away, and a smaller r of the same mean is as good.
        shift = (-logits - POISSON_LIMIT).minimum(r.log() - POISSON_LIMIT).relu().detach()
        r, logits = r * (-shift).exp(), logits + shift
        log_tail = (
            _compute_log_betainc(r, y, -logits) if lower else _compute_log_betainc(y, r, logits)
        )
    elif isinstance(d, td.Geometric):
        log_tail = _compute_log_gammainc(
            torch.ones_like(y), (-y * log_sigmoid(-to_widest_float(d.logits))).log(), lower
        )
    elif isinstance(d, (td.Binomial, td.Bernoulli)):
        failure_count, logits = getattr(d, "total_count", 1) - y + 1, to_widest_float(d.logits)
        r = failure_count.clamp_min(1)
        log_tail = (
            _compute_log_betainc(r, y, -logits) if lower else _compute_log_betainc(y, r, logits)
        )
        log_tail = torch.where(failure_count > 0, log_tail, 0 if lower else -math.inf)
    elif isinstance(d, td.Poisson):
        log_tail = _compute_log_gammainc(y, _to_positive(d.rate).log(), not lower)
    elif isinstance(d, td.Weibull):
        log_tail = _compute_log_gammainc(
            torch.ones_like(y), d.concentration * (y / d.scale).log(), lower
        )
    else:
        assert isinstance(d, (td.Gamma, td.Exponential))
        shape = to_widest_float(d.concentration) if isinstance(d, td.Gamma) else torch.ones_like(y)
        log_tail = _compute_log_gammainc(shape, y.log() + to_widest_float(d.rate).log(), lower)
    return torch.where(in_support, log_tail, -math.inf if lower else 0)


def compute_negative_binomial_log_prob(d: td.NegativeBinomial, y: Tensor) -> Tensor:
    """Return ``d.log_prob(y)`` without its cancellation at a large ``total_count``."""
    check_support(d, y)
    y, r, logits = to_widest_float(y), _to_positive(d.total_count), to_widest_float(d.logits)
    log_coefficient = -_compute_log_beta(r, y + 1) - (r + y).log()
    return r * log_sigmoid(-logits) + y * log_sigmoid(logits) + log_coefficient


def _compute_log_beta(a: Tensor, b: Tensor) -> Tensor:
    """Return log B(a, b). For a large argument, Stirling's series cancels the large terms."""
    is_ascending = a < b
    small, large = a.where(is_ascending, b), b.where(is_ascending, a)
    x = large.clamp_min(MIN_STIRLING_ARGUMENT)
    series = small * (1 - (x + small).log() + 1 / (12 * x * (x + small)))
    series = series - (x - 0.5) * (small / x).log1p()
    direct = large.lgamma() - (a + b).lgamma()
    return small.lgamma() + torch.where(large > MIN_STIRLING_ARGUMENT, series, direct)


def _to_positive(parameter: Tensor) -> Tensor:
    parameter = to_widest_float(parameter)
    return parameter + torch.finfo(parameter.dtype).tiny


def _compute_log_betainc(a: Tensor, b: Tensor, logit: Tensor) -> Tensor:
    """Return log I_x(a, b), at x = sigmoid(logit)."""
    is_left = logit < ((a + 1) / (b + 1)).log()
    log_beta = _compute_log_beta(a, b)
    a, b, logit = (
        torch.where(is_left, a, b),
        torch.where(is_left, b, a),
        torch.where(is_left, logit, -logit),
    )
    log_x = log_sigmoid(logit)
    # One integration by parts raises a by 1, so that the density decays quickly however small a is.
    x = log_x.exp()
    integral = (1 + (a + b) * x * _integrate(a + 1, a + b + 1, x, -torch.ones_like(x))) / a
    return _select_log_complement(
        a * log_x + b * (log_x - logit) - log_beta + integral.log(), is_left
    )


def _compute_log_gammainc(a: Tensor, log_x: Tensor, lower: bool) -> Tensor:
    """Return log P(a, x) if ``lower``, else log Q(a, x), as the beta's limit for a large b."""
    x = log_x.clamp_max(math.log(torch.finfo(log_x.dtype).max) / 2).exp()
    is_left, small = x < a + 1, torch.full_like(x, torch.finfo(x.dtype).eps ** 2)
    integral = _integrate(a + is_left, x / small, small, 1 - 2 * is_left.to(x.dtype))
    integral = torch.where(is_left, (1 + x * integral) / a, integral)
    return _select_log_complement(a * log_x - x - a.lgamma() + integral.log(), is_left == lower)


def _integrate(a: Tensor, c: Tensor, x: Tensor, direction: Tensor) -> Tensor:
    """Integrate exp(a v) / (1 + x expm1(v)) ** c from v = 0 to ``direction`` times infinity."""
    return integrate_log_concave(*map(to_widest_float, (a, c, x, direction)))


def _select_log_complement(log_p: Tensor, keep: Tensor) -> Tensor:
    """Return log p where ``keep``, and log(1 - p) elsewhere."""
    log_p = torch.where(log_p > 0, 0, log_p)
    return torch.where(keep, log_p, (-torch.where(keep, -1, log_p).exp()).log1p())
