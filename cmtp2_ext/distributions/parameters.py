"""The parameters of a distribution, which may be nested inside wrappers."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext._compat import GIVEN_PARAMETER_KEY
from cmtp2_ext._dtypes import to_widest_float
from cmtp2_ext.distributions.base import GridDistribution


def iter_leaves(distribution: Distribution) -> Iterator[Tensor | GridDistribution]:
    """Yield the parameter tensors. A distribution on a grid is yielded as one leaf."""
    if isinstance(distribution, GridDistribution):
        yield distribution
        return
    for value in vars(distribution).values():
        if isinstance(value, Distribution):
            yield from iter_leaves(value)
        elif isinstance(value, Tensor):
            yield value


def get_device(distribution: Distribution) -> torch.device:
    leaf = next(iter_leaves(distribution))
    return (leaf.grid.thresholds if isinstance(leaf, GridDistribution) else leaf).device


def get_dtype(distribution: Distribution) -> torch.dtype:
    """Return the least precise dtype among the floating-point parameters."""
    dtypes = (leaf.dtype for leaf in iter_leaves(distribution) if leaf.dtype.is_floating_point)
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def widen_parameters[D: Distribution](distribution: D) -> D:
    """Return a copy of one of torch's distributions in the widest float type of its device.

    Their formulas subtract large terms, so in float32 a large count or shape leaves no digit.
    """
    if torch.compiler.is_compiling() or not type(distribution).__module__.startswith("torch."):
        return distribution
    result, state = copy.copy(distribution), vars(distribution)
    for name, value in state.items():
        if isinstance(value, Distribution):
            vars(result)[name] = widen_parameters(value)
        elif name in ("probs", "logits") and value is not state.get(GIVEN_PARAMETER_KEY, value):
            del vars(result)[name]  # a cache, which torch derived from the other one and clamped
        elif isinstance(value, Tensor) and value.is_floating_point():
            vars(result)[name] = to_widest_float(value)
    if GIVEN_PARAMETER_KEY in state:  # Keep the identity that marks the given parameter.
        vars(result)[GIVEN_PARAMETER_KEY] = vars(result).get("probs", vars(result).get("logits"))
    return result
