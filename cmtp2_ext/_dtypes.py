"""Conversions to the floating-point dtypes in which the package computes."""

import torch
from torch import Tensor

from cmtp2_ext._validation import check_float_tensor

DEVICES_WITHOUT_FLOAT64 = ("mps",)


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return float64 for a float64 tensor, and float32 for any other."""
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def to_compute_dtype(name: str, value: Tensor) -> Tensor:
    """Check that the argument ``name`` is a float tensor, and widen half precision to float32."""
    check_float_tensor(name, value)
    if value.dtype.itemsize > 2:
        return value
    return value.to(torch.float32, memory_format=torch.contiguous_format)


def get_widest_float_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in DEVICES_WITHOUT_FLOAT64 else torch.float64


def to_widest_float(values: Tensor) -> Tensor:
    return values.to(get_widest_float_dtype(values.device))


def promote_to_float(values: Tensor) -> Tensor:
    """Return the values in float32 or float64, with as little rounding as the device allows."""
    if not values.is_floating_point():
        return to_widest_float(values)
    return values if values.dtype.itemsize > 2 else values.float()
