"""The chain penalty: the public function, its gradient and its torch operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cmtp2_ext._validation import (
    BACKENDS,
    check_chain_shape,
    check_choice,
    check_float_tensor,
    validate_chain_feature,
)
from cmtp2_ext.backends.allocation import allocate_chain_result
from cmtp2_ext.backends.interface import CHAIN, CHAIN_BACKWARD
from cmtp2_ext.ops._autograd import define_penalty
from cmtp2_ext.ops._dispatch import dispatch, select_kernel
from cmtp2_ext.ops._operators import define_operator, move_batch_to_front


def chain_penalty(
    log_cdf: Tensor,
    a: Tensor | None,
    *,
    grid_dims: int = 1,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute the mean cMTP2 violation among rows that differ in one scalar feature.

    With L = ``log_cdf``, the violation of z = (a, b) and z' = (a', b') is
    [L(z) + L(z') - L(z ∧ z') - L(z ∨ z')]₊. A chain's penalty is its mean over all B(B-1)/2 pairs
    of rows and all G² ordered pairs of grid points. Rows with equal ``a`` add 0. An entry of
    -8192 or less is a mask: as L(z) or L(z') it represents log 0, and the quadruple adds 0.

    Args:
        log_cdf: log P(Y <= b | a) on ascending thresholds, ``[..., B, K1..Km]``. Leading axes
            are independent chains. At most 2²⁰ rows and 4096 grid points.
        a: The feature, ``[..., B]`` or ``[B]`` (or ``[B, 1]`` beside one chain), of any real dtype
            and in any order. ``None`` states that the rows already ascend. It gets no gradient.
        grid_dims: m, the number of threshold axes.
        reduction: ``"mean"``, ``"sum"`` or ``"none"``, over the chains.
        backend: ``"cpp"``, ``"triton"``, ``"reference"`` (the formula in float64), or ``"auto"``,
            which selects Triton on a GPU that it supports, and otherwise C++.

    Returns:
        A scalar, or ``[...]`` for ``reduction="none"``. Half precision gives float32.

    Raises:
        TypeError: If an argument is not a dense tensor of a supported dtype.
        ValueError: If a shape or device does not match, or a size is past its limit. On the CPU,
            also if an entry is above 0.05; on a GPU that gives NaN.

    Example:
        >>> log_cdf = torch.tensor([[-2.0, 0.0], [-1.0, 0.0]])
        >>> chain_penalty(log_cdf, torch.tensor([0.0, 1.0]))  # the CDF rises with a
        tensor(0.2500)
    """
    check_float_tensor("log_cdf", log_cdf)
    check_chain_shape(log_cdf, grid_dims)
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_choice("backend", backend, BACKENDS)
    if a is not None:
        a = validate_chain_feature(a, log_cdf, grid_dims)
        if a.requires_grad:
            a = a.detach()
    return _compute_penalty(backend, log_cdf, a, grid_dims, reduction, False)


def compute_chain_penalties(
    log_cdf: Tensor, a: Tensor | None, grid_dims: int, skip_inf: bool, backend: str
) -> Tensor:
    """Return each chain's penalty, for arguments that would pass the checks unchanged.

    With ``skip_inf``, on one grid axis, every quadruple with an entry of ``+inf`` adds 0.
    """
    return _compute_penalty(backend, log_cdf, a, grid_dims, "none", skip_inf)


def _compute_gradients(
    backend: str, grad_output: Tensor, saved_tensors: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor | None, ...]:
    (grad,) = saved_tensors
    # A kernel is faster than torch only where the product broadcasts, or rounds to half precision.
    if dtype is grad.dtype and not grad_output.dim():
        return grad * grad_output, None, None, None, None
    return dispatch(CHAIN_BACKWARD, backend, (grad_output, grad, dtype)), None, None, None, None


def _run_kernel(*operator_args: Any) -> tuple[Tensor, ...]:
    *args, backend = operator_args
    return select_kernel(CHAIN, backend, args)(*args, True)


def _run_fake(
    log_cdf: Tensor, a: Tensor | None, grid_dims: int, reduction: str, skip_inf: bool, backend: str
) -> tuple[Tensor, ...]:
    return tuple(allocate_chain_result(log_cdf, grid_dims, is_summed=reduction != "none"))


def _run_batched(
    info: Any,
    dims: tuple[int | None, ...],
    log_cdf: Tensor,
    a: Tensor | None,
    grid_dims: int,
    reduction: str,
    skip_inf: bool,
    backend: str,
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Treat ``vmap``'s batch as one more axis of chains."""
    log_cdf = move_batch_to_front(log_cdf, dims[0], info.batch_size)
    batch_shape = log_cdf.shape[:-grid_dims]
    if a is not None and (dims[1] is not None or a.dim() > 1):
        a = move_batch_to_front(a, dims[1], info.batch_size)
        a = a[(slice(None), *[None] * (len(batch_shape) - a.dim()))].expand(batch_shape)
    value, grad = _operator(log_cdf, a, grid_dims, "none", skip_inf, backend)
    chain_count = batch_shape[1:-1].numel()
    if reduction != "none":
        value = value.reshape(info.batch_size, chain_count).sum(1)
    if reduction == "mean" and chain_count > 1:
        value, grad = value / chain_count, grad / chain_count
    return (value, grad), (0, 0)


_operator: Any = define_operator(
    "chain(Tensor log_cdf, Tensor? a, int grid_dims, str reduction, bool skip_inf, str backend) "
    "-> (Tensor value, Tensor grad)",
    impl=_run_kernel,
    fake=_run_fake,
    vmap_rule=_run_batched,
)
_compute_penalty = define_penalty(CHAIN, _operator, _compute_gradients)
