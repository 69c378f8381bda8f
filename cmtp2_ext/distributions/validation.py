"""Checks of the values that distributions and likelihoods take."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext._compat import get_validate_args, is_concrete_tensor
from cmtp2_ext._data.vectors import to_event_mask
from cmtp2_ext._validation import check_real_tensor


def should_validate(distribution: Distribution, values: Tensor) -> bool:
    """Return whether ``validate_args`` is on, and Python may branch on ``values``."""
    return get_validate_args(distribution) and is_concrete_tensor(values)


def check_levels(distribution: Distribution, p: Tensor) -> None:
    """Raise if ``distribution`` validates its arguments, and ``p`` is not in [0, 1]."""
    if should_validate(distribution, p) and not (is_valid := (p >= 0) & (p <= 1)).all():
        raise ValueError(f"value must hold levels from 0 to 1, got {p[~is_valid][0]:g}")


def check_no_nan_or_posinf(log_cdf: Tensor) -> None:
    if not (is_valid := log_cdf < math.inf).all():
        index = (~is_valid).nonzero()[0].tolist()
        raise ValueError(
            f"log_cdf must have no NaN or +inf, got {log_cdf[tuple(index)]} at {index}; check the "
            "model's inputs for missing values"
        )


def validate_per_row(
    name: str, values: Tensor, batch_shape: torch.Size, device: torch.device
) -> Tensor:
    """Return one value for each row of ``batch_shape``, without a last axis of size 1."""
    check_real_tensor(name, values)
    if values.device != device:
        raise ValueError(f"{name} must be on {device}, got {values.device}; pass {name}.to(device)")
    if values.shape == batch_shape:
        return values
    if values.shape != (*batch_shape, 1):
        raise ValueError(
            f"{name} must have one value a row, shape {list(batch_shape)}, got {list(values.shape)}"
        )
    return values[..., 0]


def validate_event(event: Tensor, batch_shape: torch.Size, device: torch.device) -> Tensor:
    """Return ``event`` as one boolean for each row."""
    return to_event_mask(validate_per_row("event", event, batch_shape, device))


def validate_weight(weight: Tensor, like: Tensor, reduction: str) -> Tensor:
    """Return ``weight`` in the dtype of ``like``. An invalid one raises, or is NaN in a trace."""
    weight = validate_per_row("weight", weight, like.shape, like.device).to(like.dtype)
    is_valid = (weight >= 0) & (weight < math.inf)
    if not is_concrete_tensor(weight):
        return torch.where(is_valid, weight, math.nan)
    if not is_valid.all():
        raise ValueError(
            f"weight must be finite and at least 0, got {weight[~is_valid][0].item():g}"
        )
    if reduction == "mean" and not weight.any():
        raise ValueError(
            "weight must be above 0 in at least one row, to take a mean; got only zeros"
        )
    return weight
