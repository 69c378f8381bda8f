"""The ops that have kernels: each one's signature, arguments and results.

Shapes and dtypes have been checked before a kernel is called. Tensors may have any strides, and
log-CDFs may be in half precision. Results are contiguous, and in float32 for half precision unless
a dtype is given.

A differentiable op returns a tuple of its value and what backward needs. It may leave out the
latter unless ``compute_grad`` is True. The reference always does: autograd differentiates it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Op[Function: Callable[..., Any]](NamedTuple):
    """The key of an op in the registry. ``Function`` is the signature of its kernels."""

    name: str
    tensor_count: int  # Leading arguments, each a tensor or None, that decide the dispatch.
    requires_kernel: bool = False  # The reference is too slow: other devices go through the CPU.


# The penalties. A value is `scale` times the sum of the violations. A quadruple with a mask on its
# left is never violated. An entry's count is the number of violated quadruples that have it on the
# left of the inequality, minus the number that have it on the right, and its gradient is `scale`
# times that. An invalid entry makes the value NaN. A value that is not finite has a NaN gradient.


class ChainArgs(NamedTuple):
    log_cdf: Tensor  # [..., row_count, *grid_shape]
    a: Tensor | None  # [..., row_count] or [row_count]; None if the rows ascend
    chain_count: int
    row_count: int
    grid_shape: tuple[int, ...]
    scale: float
    is_summed: bool  # over the chains
    skip_inf: bool = False  # An entry of +inf is in no quadruple. Only for one grid axis.


class ChainResult(NamedTuple):
    value: Tensor  # one for each chain, unless they are summed
    grad: Tensor  # shaped as log_cdf


class ChainKernel(Protocol):
    def __call__(
        self,
        log_cdf: Tensor,
        a: Tensor | None,
        grid_dims: int,
        reduction: str,
        skip_inf: bool,
        compute_grad: bool = False,
    ) -> tuple[Tensor, ...]:
        """Return a :class:`ChainResult`."""


class ChainBackwardKernel(Protocol):
    def __call__(self, grad_output: Tensor, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """Return each chain's ``grad`` times its entry of ``grad_output``."""


class LatticeArgs(NamedTuple):
    log_cdf: Tensor  # [row_count, *grid_shape]
    meet: Tensor  # [pair_count, *grid_shape]
    join: Tensor
    pairs: Tensor | None  # [2, pair_count]; None is every pair
    scale: float


class LatticeResult(NamedTuple):
    value: Tensor
    grad: Tensor  # shaped as log_cdf
    count_scale: Tensor  # the gradient of one count
    meet_counts: Tensor
    join_counts: Tensor


class LatticeKernel(Protocol):
    def __call__(
        self,
        log_cdf: Tensor,
        meet: Tensor,
        join: Tensor,
        pairs: Tensor | None,
        reduction: str,
        compute_grad: bool = False,
    ) -> tuple[Tensor, ...]:
        """Return a :class:`LatticeResult`."""


class LatticeBackwardKernel(Protocol):
    def __call__(
        self,
        grad_output: Tensor,
        grad: Tensor,
        count_scale: Tensor,
        meet_counts: Tensor,
        join_counts: Tensor,
        dtype: torch.dtype,
    ) -> Sequence[Tensor]:
        """Return the gradients for the rows, the meets and the joins."""


CHAIN: Op[ChainKernel] = Op("chain", 2, requires_kernel=True)
CHAIN_BACKWARD: Op[ChainBackwardKernel] = Op("chain_backward", 2)
LATTICE: Op[LatticeKernel] = Op("lattice", 4, requires_kernel=True)
LATTICE_BACKWARD: Op[LatticeBackwardKernel] = Op("lattice_backward", 2)


def build_chain_args(
    log_cdf: Tensor, a: Tensor | None, grid_dims: int, reduction: str, skip_inf: bool
) -> ChainArgs:
    sizes = _compute_chain_sizes(log_cdf.shape, grid_dims, reduction)
    return ChainArgs._make((log_cdf, a, *sizes, skip_inf))


@functools.lru_cache
def _compute_chain_sizes(shape: tuple[int, ...], grid_dims: int, reduction: str) -> tuple[Any, ...]:
    """Return the fields of :class:`ChainArgs` from ``chain_count`` to ``is_summed``."""
    *batch_shape, row_count = shape[:-grid_dims]
    chain_count, grid_shape = math.prod(batch_shape), tuple(shape[-grid_dims:])
    quadruple_count = row_count * (row_count - 1) // 2 * math.prod(grid_shape) ** 2
    scale = 1 / max(quadruple_count * (chain_count if reduction == "mean" else 1), 1)
    return chain_count, row_count, grid_shape, scale, reduction != "none"


def build_lattice_args(
    log_cdf: Tensor, meet: Tensor, join: Tensor, pairs: Tensor | None, reduction: str
) -> LatticeArgs:
    pair_count, *grid_shape = meet.shape
    scale = 1 / max(math.prod(grid_shape) ** 2 * (pair_count if reduction == "mean" else 1), 1)
    return LatticeArgs(log_cdf, meet, join, pairs, scale)


# log_cumulative_softmax


class LogCdfKernel(Protocol):
    def __call__(self, logits: Tensor, compute_grad: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return the log-CDF of ``[..., K]``, and None or a tensor that speeds up backward."""


class LogCdfBackwardKernel(Protocol):
    def __call__(self, logits: Tensor, saved_softmax: Tensor | None, grad_output: Tensor) -> Tensor:
        """Return the logits' gradient. ``grad_output`` has the log-CDF's shape and dtype."""


LOG_CDF: Op[LogCdfKernel] = Op("log_cdf", 1)
LOG_CDF_BACKWARD: Op[LogCdfBackwardKernel] = Op("log_cdf_backward", 3)


# The sweeps of AxisTP2Loss. F features are constrained, and each gets A sweeps of V points.


class SweepArgs(NamedTuple):
    draws: Tensor  # [F, A, V + 1], a fraction for each stratum, and one that selects a step
    row_indices: Tensor  # [F * A], the row of x that each sweep starts from
    draw_bits: int  # A draw is a fraction of 2 ** draw_bits.
    point_mass_row_count: int  # A value that so many rows hold is a point mass.
    column_indices: Tensor  # [F]
    signs: Tensor  # [F, 1, 1]
    min_draws: Tensor  # [A, V + 1], to which the draws are clamped
    max_draws: Tensor
    pair_counts: Tensor  # [V]: for 1 to V distinct values, the pairs that differ, or 1 if none do


class Sweeps(NamedTuple):
    """N = F * A sweeps."""

    points: Tensor  # [N * V, d]
    a: Tensor  # [N, V], which ascends as the outcome should
    row_indices: Tensor  # [N]
    # Repeated values, as in a binary feature, are not compared, and must not dilute the penalty.
    weights: Tensor  # [N], a sweep's pair count over the count of those that differ, over N


class SweepsKernel(Protocol):
    def __call__(self, x: Tensor, span_values: Tensor | None, args: SweepArgs) -> Sweeps:
        """Sweep the batch ``[B, d]``. ``span_values``, ``[F, n]``, adds to each feature's pool."""


class ExtendRangeKernel(Protocol):
    def __call__(self, x: Tensor, bounds: Tensor, column_indices: Tensor) -> Tensor:
        """Return each feature's finite extremes over ``x`` and ``bounds``, ``[F, 2]``, or NaN."""


SWEEPS: Op[SweepsKernel] = Op("sweeps", 2)
EXTEND_RANGE: Op[ExtendRangeKernel] = Op("extend_range", 2)


# Binned distributions


class BinnedDistribution(Protocol):
    """``distributions.Binned``. Its reference methods build on that class's other queries."""

    grid: Any

    def _compute_reference_quantiles(self, levels: Tensor) -> Tensor: ...

    def _compute_reference_crps(self, y: Tensor) -> Tensor: ...


class BinnedKernel(Protocol):
    def __call__(self, log_cdf: Tensor, values: Tensor, distribution: BinnedDistribution) -> Tensor:
        """Evaluate each row of the distribution's ``log_cdf`` at the levels or targets given."""


class IsLogCdfKernel(Protocol):
    def __call__(self, log_cdf: Tensor) -> bool:
        """Return whether every row of ``[..., K]`` is nondecreasing, has no NaN, and ends in 0."""


QUANTILES: Op[BinnedKernel] = Op("quantiles", 1)
CRPS: Op[BinnedKernel] = Op("crps", 1)
IS_LOG_CDF: Op[IsLogCdfKernel] = Op("is_log_cdf", 1)


# Special functions, which return their value and then the partial derivatives.


class NormalLogCdfKernel(Protocol):
    def __call__(self, z: Tensor, compute_grad: bool = False) -> tuple[Tensor, ...]:
        """Return log Φ(z)."""


class RoughnessKernel(Protocol):
    def __call__(self, logits: Tensor, compute_grad: bool = False) -> tuple[Tensor, ...]:
        """Return the mean squared second difference along the last axis, a scalar."""


class QuadratureKernel(Protocol):
    def __call__(
        self, a: Tensor, c: Tensor, x: Tensor, direction: Tensor, compute_grad: bool = False
    ) -> tuple[Tensor, ...]:
        """Return the integral of exp(a v) / (1 + x expm1(v)) ** c, from 0 along ``direction``."""


NORMAL_LOG_CDF: Op[NormalLogCdfKernel] = Op("normal_log_cdf", 1)
ROUGHNESS: Op[RoughnessKernel] = Op("roughness", 1)
QUADRATURE: Op[QuadratureKernel] = Op("quadrature", 4)


# Diagnosis


class MaxViolationKernel(Protocol):
    def __call__(self, log_cdf: Tensor, group_starts: Tensor) -> Tensor:
        """Return ``[chain_count, K]``: the largest violation with each column as the lower one.

        ``log_cdf`` is ``[chain_count, row_count, K]`` in ascending order of ``a``, and
        ``group_starts`` gives each row the number of rows that have a lesser ``a``.
        """


MAX_VIOLATION: Op[MaxViolationKernel] = Op("max_violation", 2)


# The estimators' network. It has M members of width W with O outputs, and its basis has D inputs,
# from d features of which n are numbers with R ramps each. Its parameters are one vector: the three
# layers' weights, their biases, the emphasis, and in training all other trainable parameters.


class Network(Protocol):
    """``nn.MonotoneBackbone``. The references call its modules."""

    basis: Any
    head: Any

    def forward_members(self, inputs: Tensor) -> Tensor: ...


class BackboneArgs(NamedTuple):
    member_count: int
    width: int
    signs: Tensor  # [D + W + O], of the inputs, the hidden units and the outputs
    output_scales: Tensor  # [O]
    output_offsets: Tensor  # [O]
    sources: Tensor  # [D]. This and the following fields are those of nn/basis.py.
    centres: Tensor  # [n]
    gains: Tensor  # [n]
    knots: Tensor  # [n, R + 1]
    ramp_gains: Tensor  # [n, R]
    means: Tensor  # [D]
    ramp_height: float
    max_score: float


class HeadArgs(NamedTuple):
    """``nn.MixtureHead``, with K bins, C components and P trainable parameters.

    ``weight @ parameters + bias`` holds the logits of the bins' shares of T's span, and then the
    components' logits, their offsets and their log sharpness.
    """

    weight: Tensor  # [K + 3 * C, P]
    bias: Tensor  # [K + 3 * C]
    component_count: int
    span: float
    min_slope: float
    point_mass_position: float  # inf if there is none
    max_log_scale: float
    min_probability: float


class TrainingRows(NamedTuple):
    x: Tensor  # [N, d]
    positions: Tensor  # [2, N], around each target
    weights: Tensor  # [N], of each row's loss
    folds: Tensor  # [N]
    member_folds: Tensor  # [M], the fold that is not in each member's loss


class GradientArgs(NamedTuple):
    network: Network
    parameters: Tensor
    views: Sequence[Tensor]  # the network's own parameters, which are the parts of that vector
    rows: TrainingRows
    backbone: BackboneArgs
    head: HeadArgs | None  # None for a head that only the reference supports


class AdamState(NamedTuple):
    """Vectors that a step updates in place. The first entries are weights, which decay."""

    parameters: Tensor
    averaged_parameters: Tensor
    first_moments: Tensor
    second_moments: Tensor
    step: Tensor  # []
    floors: Tensor  # the least value of each weight
    l1_fractions: Tensor  # of the L1 threshold, for each of the first weights
    beta1: float
    beta2: float
    epsilon: float


class NetworkOutputsKernel(Protocol):
    def __call__(
        self, x: Tensor, network: Network, parameters: Tensor, backbone: BackboneArgs
    ) -> Tensor:
        """Return each member's outputs, ``[M, N, O]``, for ``x`` of ``[1 or M, N, d]``."""


class NetworkGradientKernel(Protocol):
    def __call__(self, row_indices: Tensor, gradient: Tensor, args: GradientArgs) -> None:
        """Write the gradient of these rows' weighted ``head.interval_nll``, summed over members."""


class AdamStepKernel(Protocol):
    def __call__(self, gradient: Tensor, scalars: Tensor, state: AdamState) -> None:
        """``scalars`` holds the learning rate, decay factor, L1 threshold and averaging weight."""


NETWORK_OUTPUTS: Op[NetworkOutputsKernel] = Op("network_outputs", 1)
NETWORK_GRADIENT: Op[NetworkGradientKernel] = Op("network_gradient", 2)
ADAM_STEP: Op[AdamStepKernel] = Op("adam_step", 2)
