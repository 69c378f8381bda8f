"""The estimators' network: its outputs, its loss's gradient, and a step of its optimizer."""

from torch import Tensor

from cmtp2_ext.backends.interface import (
    ADAM_STEP,
    NETWORK_GRADIENT,
    NETWORK_OUTPUTS,
    AdamState,
    BackboneArgs,
    GradientArgs,
    HeadArgs,
    Network,
    TrainingRows,
)
from cmtp2_ext.ops._dispatch import dispatch

__all__ = [
    "AdamState",
    "BackboneArgs",
    "GradientArgs",
    "HeadArgs",
    "TrainingRows",
    "compute_gradient",
    "compute_outputs",
    "run_adam_step",
]


def compute_outputs(
    x: Tensor, network: Network, parameters: Tensor, backbone: BackboneArgs
) -> Tensor:
    """Return each member's outputs, ``[M, N, O]``, for ``x`` of ``[1 or M, N, d]``."""
    return dispatch(NETWORK_OUTPUTS, "auto", (x, network, parameters, backbone))


def compute_gradient(row_indices: Tensor, gradient: Tensor, args: GradientArgs) -> None:
    """Write the gradient of the loss on these rows."""
    dispatch(NETWORK_GRADIENT, "auto", (row_indices, gradient, args))


def run_adam_step(gradient: Tensor, scalars: Tensor, state: AdamState) -> None:
    """Apply AdamW, an L1 threshold and the floors, and update the parameters' running average."""
    dispatch(ADAM_STEP, "auto", (gradient, scalars, state))
