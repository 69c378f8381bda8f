"""The mean squared second difference along the last axis, or 0 if there is none."""

from torch import Tensor

from cmtp2_ext.backends.interface import ROUGHNESS
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(ROUGHNESS, "reference")
def compute_roughness(logits: Tensor, compute_grad: bool = False) -> tuple[Tensor]:
    second_differences = logits.diff(n=2)
    return (second_differences.square().sum() / max(second_differences.numel(), 1),)
