"""Reading and checking the arguments that the metrics share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext._compat import is_concrete_tensor
from cmtp2_ext._data.vectors import read_numbers
from cmtp2_ext._dtypes import get_widest_float_dtype, promote_to_float
from cmtp2_ext._validation import check_real_tensor
from cmtp2_ext.distributions.parameters import get_device, widen_parameters
from cmtp2_ext.distributions.validation import validate_event, validate_per_row, validate_weight

Values = Tensor | ArrayLike
LEVELS = tuple(i / 20 for i in range(1, 20))


class ScoreArgs(NamedTuple):
    """The checked arguments of a score, each of the batch shape."""

    distribution: Distribution
    y: Tensor
    event: Tensor  # bool
    weight: Tensor

    @property
    def has_censoring(self) -> bool:
        return bool((~self.event & (self.weight > 0)).any())


def distribution_metric[**P](metric: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Decorate a metric to validate and widen its distribution, and to run without gradients.

    The check precedes argument binding, so that ``(log_cdf, thresholds, y)`` gets a useful error.
    """

    @functools.wraps(metric)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        distribution = args[0] if args else kwargs.pop("distribution", None)
        if not isinstance(distribution, Distribution):
            raise TypeError(
                f"distribution must be a torch Distribution, got {type(distribution).__name__}; in "
                "place of (log_cdf, thresholds), pass head.distribution(output) or Binned(log_cdf, "
                "grid). tail_dense_thresholds gives that grid, and grid.thresholds is its tensor"
            )
        if distribution.event_shape:
            raise ValueError(
                "distribution must be of one number a row, got an event shape of "
                f"{list(distribution.event_shape)}; score each outcome by itself"
            )
        with torch.no_grad():
            arguments: Any = widen_parameters(distribution), *args[1:]
            return metric(*arguments, **kwargs)

    return wrapper


def read_tensor(name: str, values: Values, device: torch.device) -> Tensor:
    """Return a tensor as it is, and anything else as a tensor on ``device``."""
    if isinstance(values, Tensor):
        check_real_tensor(name, values)
        return values
    array = read_numbers(name, values)
    is_too_wide = array.dtype == np.float64 and get_widest_float_dtype(device) == torch.float32
    return torch.from_numpy(np.array(array, np.float32 if is_too_wide else None)).to(device)


def read_finite(name: str, values: Values, shape: torch.Size, device: torch.device) -> Tensor:
    """Return a finite value for each row of ``shape``."""
    tensor = validate_per_row(name, read_tensor(name, values, device), shape, device)
    if is_concrete_tensor(tensor) and not (is_finite := tensor.isfinite()).all():
        raise ValueError(
            f"{name} must be finite, got {tensor[~is_finite][0]}; drop the rows where it is missing"
        )
    return tensor


def read_levels(levels: Values, device: torch.device) -> Tensor:
    """Return quantile levels ``[Q]``, in the widest float type of ``device``."""
    values = levels if isinstance(levels, list | tuple) else read_tensor("levels", levels, device)
    tensor = torch.as_tensor(values, dtype=get_widest_float_dtype(device), device=device)
    if tensor.dim() != 1 or (
        is_concrete_tensor(tensor) and not ((tensor > 0) & (tensor < 1)).all()
    ):
        raise ValueError(f"levels must be a list of numbers between 0 and 1, got {levels!r}")
    return tensor


def read_rows(
    distribution: Distribution, y: Values, event: Values | None, weight: Values | None
) -> ScoreArgs:
    """Validate the per-row arguments, with defaults for ``event`` and ``weight``."""
    device = get_device(distribution)
    y = read_tensor("y", y, device)
    if not distribution.batch_shape:
        distribution = distribution.expand(y.shape)
    y = promote_to_float(read_finite("y", y, distribution.batch_shape, device))
    if not y.numel():
        raise ValueError(f"y must have at least one row, got shape {list(y.shape)}")
    ones = torch.ones_like(y, dtype=get_widest_float_dtype(device))
    is_event, row_weights = ones.bool(), ones
    if event is not None:
        is_event = validate_event(read_tensor("event", event, device), y.shape, device)
    if weight is not None:
        row_weights = validate_weight(read_tensor("weight", weight, device), ones, "mean")
    return ScoreArgs(distribution, y, is_event, row_weights)
