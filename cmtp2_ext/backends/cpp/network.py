"""The estimators' network: its outputs, its gradient and its optimizer, each in one call."""

import torch
from torch import Tensor

from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.backends.interface import (
    ADAM_STEP,
    NETWORK_GRADIENT,
    NETWORK_OUTPUTS,
    AdamState,
    BackboneArgs,
    GradientArgs,
    Network,
)
from cmtp2_ext.backends.registry import register_kernel


@register_kernel(NETWORK_OUTPUTS, "cpp")
def compute_outputs(
    x: Tensor, network: Network, parameters: Tensor, backbone: BackboneArgs
) -> Tensor:
    x = x.to(parameters.dtype).contiguous()
    result = x.new_empty(backbone.member_count, x.shape[1], len(backbone.output_scales))
    extension.native.network_outputs(x, parameters, backbone, result, torch.get_num_threads())
    return result


@register_kernel(NETWORK_GRADIENT, "cpp", supports=lambda _, __, args: args.head is not None)
def compute_gradient(row_indices: Tensor, gradient: Tensor, args: GradientArgs) -> None:
    parts = args.parameters, args.rows, args.backbone, args.head
    extension.native.network_gradient(row_indices, *parts, gradient, torch.get_num_threads())


@register_kernel(ADAM_STEP, "cpp")
def run_adam_step(gradient: Tensor, scalars: Tensor, state: AdamState) -> None:
    extension.native.adam_step(gradient, scalars, state, torch.get_num_threads())
