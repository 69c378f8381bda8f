"""A network's modules as the plain tensors that the kernels of ``ops/network.py`` read."""

import torch
from torch import Tensor, nn

from cmtp2_ext.nn import basis, mixture, transformation
from cmtp2_ext.nn.monotone import SHARPNESS_LR_MULTIPLIER, MonotoneBackbone
from cmtp2_ext.ops.network import BackboneArgs, HeadArgs, compute_outputs


def compute_member_outputs(network: MonotoneBackbone, x: Tensor) -> Tensor:
    """Return ``forward_members`` of rows ``[1 or M, N, d]``, without a gradient."""
    with torch.no_grad():
        parameters = nn.utils.parameters_to_vector(_list_backbone_parameters(network))
        return compute_outputs(x, network, parameters, build_backbone_args(network))


def list_parameters(network: MonotoneBackbone) -> list[nn.Parameter]:
    """Return the trainable parameters, in the order of the kernels' vector."""
    trained = (parameter for parameter in network.parameters() if parameter.requires_grad)
    return list(dict.fromkeys([*_list_backbone_parameters(network), *trained]))


def build_backbone_args(network: MonotoneBackbone) -> BackboneArgs:
    inputs, (scales, offset_factors) = network.basis, network.output_scales
    return BackboneArgs(
        network.members,
        network.width,
        network.signs,
        scales,
        network.log_sharpness.detach() * offset_factors,
        inputs.sources,
        inputs.centres,
        inputs.gains,
        inputs.knots,
        inputs.ramp_gains,
        inputs.means,
        basis.RAMP_HEIGHT,
        basis.MAX_SCORE,
    )


@torch.no_grad()
def build_head_args(head: nn.Module) -> HeadArgs | None:
    """Return the arguments for a :class:`MixtureHead` before calibration, and otherwise None."""
    if not isinstance(head, mixture.MixtureHead):
        return None
    bin_count, component_count = len(head.spikes), head.component_count
    knots = torch.eye(transformation.KNOT_COUNT).to(head.spikes)
    slopes = torch.cat(
        [transformation.interpolate_knots(knots, bin_count).T, head.spikes.diag()], 1
    )
    link = head.spikes.new_ones(3, component_count)
    link[0] = mixture.LOGIT_LR_MULTIPLIER
    common = torch.zeros_like(link)
    common[2] = SHARPNESS_LR_MULTIPLIER
    weight = torch.block_diag(
        transformation.SLOPE_LR_MULTIPLIER * slopes,
        torch.cat([link.flatten().diag(), common.view(-1, 1)], 1),
    )
    span = transformation.TRANSFORMATION_SPAN
    return HeadArgs(
        weight,
        torch.cat([head.log_widths, link.new_zeros(3 * component_count)]),
        component_count,
        span,
        span * transformation.MIN_SLOPE_FRACTION / bin_count,
        head.point_mass_position,
        transformation.MAX_LOG_SCALE,
        mixture.MIN_PROBABILITY,
    )


def _list_backbone_parameters(network: MonotoneBackbone) -> list[nn.Parameter]:
    layers = network.first, network.second, network.last
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    return [*weights, *biases, network.emphasis]
