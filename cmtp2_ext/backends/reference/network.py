"""The estimators' network: its outputs and its gradient by its torch modules, and its optimizer."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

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

MAX_BLOCK_ROWS = 2**14


@register_kernel(NETWORK_OUTPUTS, "reference")
def compute_outputs(
    x: Tensor, network: Network, parameters: Tensor, backbone: BackboneArgs
) -> Tensor:
    blocks = x.split(network.basis.get_chunk_size(MAX_BLOCK_ROWS, len(x)), 1)
    return torch.cat([network.forward_members(network.basis(block)) for block in blocks], 1)


@register_kernel(NETWORK_GRADIENT, "reference")
def compute_gradient(row_indices: Tensor, gradient: Tensor, args: GradientArgs) -> None:
    network, rows = args.network, args.rows
    outputs = network.forward_members(network.basis(rows.x.index_select(0, row_indices)))
    losses = network.head.interval_nll(outputs, rows.positions.index_select(1, row_indices))
    is_trained_on = rows.folds.index_select(0, row_indices) != rows.member_folds[:, None]
    weights = is_trained_on * rows.weights.index_select(0, row_indices)
    parts = torch.autograd.grad((losses * weights).sum(), args.views)
    torch.cat([part.reshape(-1) for part in parts], out=gradient)


@register_kernel(ADAM_STEP, "reference")
def run_adam_step(gradient: Tensor, scalars: Tensor, state: AdamState) -> None:
    learning_rate, decay_factor, l1_threshold, averaging = scalars.unbind()
    weights = state.parameters[: len(state.floors)]
    weights.mul_(decay_factor)
    # The functional AdamW: its class imports Dynamo, which takes longer than a small fit.
    adamw(
        [state.parameters],
        [gradient],
        [state.first_moments],
        [state.second_moments],
        [],
        [state.step],
        fused=True,
        capturable=gradient.is_cuda,
        amsgrad=False,
        beta1=state.beta1,
        beta2=state.beta2,
        lr=learning_rate,
        weight_decay=0.0,
        eps=state.epsilon,
        maximize=False,
    )
    penalized, thresholds = weights[: len(state.l1_fractions)], state.l1_fractions * l1_threshold
    penalized.sub_(penalized.clamp(-thresholds, thresholds))
    weights.clamp_(min=state.floors)
    state.averaged_parameters.lerp_(state.parameters, averaging)
