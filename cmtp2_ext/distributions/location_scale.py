"""The normal and the logistic distribution, accurate far into both tails."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.utils import broadcast_all

from cmtp2_ext._compat import copy_validate_args, is_concrete_tensor, is_exporting
from cmtp2_ext.distributions.log_space import log_sigmoid
from cmtp2_ext.distributions.validation import check_levels
from cmtp2_ext.ops.normal import compute_normal_log_cdf


class LocationScale(Distribution):
    """The distribution of ``loc + scale * Z``. A subclass defines Z, which is symmetric about 0."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012
    support = constraints.real
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        validate_args = validate_args if is_concrete_tensor(self.loc) else False
        Distribution.__init__(self, self.loc.shape, validate_args=validate_args)

    @staticmethod
    def standard_log_cdf(z: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def standard_log_density(z: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def standard_icdf(p: Tensor) -> Tensor:
        raise NotImplementedError

    @staticmethod
    def standard_crps(z: Tensor) -> Tensor:
        raise NotImplementedError

    def expand(self, batch_shape: tuple[int, ...] | list[int], _instance: None = None) -> Self:
        result = type(self)(self.loc.expand(batch_shape), self.scale.expand(batch_shape), False)
        return copy_validate_args(self, result)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def cdf(self, value: Tensor | float) -> Tensor:
        return self.standard_log_cdf((value - self.loc) / self.scale).exp()

    def log_survival(self, value: Tensor | float) -> Tensor:
        return self.standard_log_cdf((self.loc - value) / self.scale)

    def log_prob(self, value: Tensor | float) -> Tensor:
        return self.standard_log_density((value - self.loc) / self.scale) - self.scale.log()

    def icdf(self, value: Tensor | float) -> Tensor:
        p = value if isinstance(value, Tensor) else self.loc.new_full((), value)
        check_levels(self, p)
        return self.loc + self.scale * self.standard_icdf(p)

    def crps(self, y: Tensor) -> Tensor:
        return self.scale * self.standard_crps((y - self.loc) / self.scale)


class Normal(LocationScale, torch.distributions.Normal):
    """torch's Normal with an accurate ``cdf``. torch's own is 0 below about -6 deviations."""

    @staticmethod
    def standard_log_cdf(z: Tensor) -> Tensor:
        return compute_normal_log_cdf(z)

    @staticmethod
    def standard_log_density(z: Tensor) -> Tensor:
        return (z.square() + math.log(2 * math.pi)) / -2

    @staticmethod
    def standard_icdf(p: Tensor) -> Tensor:
        if not is_exporting():
            return torch.special.ndtri(p)
        # ONNX has no inverse, so Newton's method solves for the left half.
        log_p = p.minimum(1 - p).log()
        z = -(-2 * log_p - (-4 * math.pi * log_p).log()).relu().sqrt()
        for _ in range(4):
            log_cdf = Normal.standard_log_cdf(z)
            z = z + (log_p - log_cdf) * (log_cdf - Normal.standard_log_density(z)).exp()
        z = torch.where(log_p == -math.inf, log_p, z)
        return torch.where(p > 0.5, -z, z)

    @staticmethod
    def standard_crps(z: Tensor) -> Tensor:
        density = Normal.standard_log_density(z).exp()
        return z * (z * math.sqrt(0.5)).erf() + 2 * density - 1 / math.sqrt(math.pi)


class Logistic(LocationScale):
    """The logistic distribution, which torch lacks."""

    @staticmethod
    def standard_log_cdf(z: Tensor) -> Tensor:
        return log_sigmoid(z)

    @staticmethod
    def standard_log_density(z: Tensor) -> Tensor:
        return log_sigmoid(z) + log_sigmoid(-z)

    @staticmethod
    def standard_icdf(p: Tensor) -> Tensor:
        return p.log() - (-p).log1p()

    @staticmethod
    def standard_crps(z: Tensor) -> Tensor:
        return -Logistic.standard_log_density(z) - 1

    @property
    def variance(self) -> Tensor:
        return (math.pi * self.scale).square() / 3

    def entropy(self) -> Tensor:
        return self.scale.log() + 2

    def rsample(self, sample_shape: tuple[int, ...] | list[int] = ()) -> Tensor:
        p = self.loc.new_empty((*sample_shape, *self.batch_shape)).uniform_()
        return self.loc + self.scale * p.logit(torch.finfo(p.dtype).eps / 2)
