"""The lattice penalty: the public functions, its gradient and its torch operator."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cmtp2_ext._validation import (
    BACKENDS,
    check_choice,
    check_float_tensor,
    check_grid_size,
    check_meet_and_join,
    check_pair_range,
    check_real_tensor,
    find_out_of_range_pairs,
    validate_pairs,
)
from cmtp2_ext.backends.allocation import allocate_lattice_result
from cmtp2_ext.backends.interface import LATTICE, LATTICE_BACKWARD, LatticeResult
from cmtp2_ext.ops._autograd import define_penalty
from cmtp2_ext.ops._dispatch import dispatch, select_kernel
from cmtp2_ext.ops._operators import define_operator


def lattice_points(a: Tensor, pairs: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Compute the meet (componentwise min) and the join (max) of pairs of rows.

    Args:
        a: Features, ``[B, d]``.
        pairs: Row indices, ``[2, P]``. ``None`` is ``torch.triu_indices(B, B, 1)``.

    Returns:
        The meets and the joins, each ``[P, d]``.

    Raises:
        TypeError: If ``a`` is not a real tensor, or ``pairs`` not one of integers.
        ValueError: If a shape or device does not match, or there are over 2²⁶ pairs.
        IndexError: On the CPU, if an index is out of range. On a GPU its pair gets NaN, or 0 in
            an integer dtype.

    Example:
        >>> lattice_points(torch.tensor([[1, 0], [0, 1]]))
        (tensor([[0, 0]]), tensor([[1, 1]]))
    """
    check_real_tensor("a", a)
    if a.dim() != 2:
        raise ValueError(f"a must have shape [B, d], got {list(a.shape)}")
    row_count = a.shape[0]
    pairs, _ = validate_pairs(pairs, a)
    if pairs is None:
        pairs = torch.triu_indices(row_count, row_count, 1, device=a.device)
    elif not a.is_cpu:  # A check would synchronize, so a bad index reads an appended row of NaN.
        a = torch.cat([a, a.new_full((1, a.shape[1]), math.nan if a.is_floating_point() else 0)])
        pairs = pairs.masked_fill(find_out_of_range_pairs(pairs, row_count), row_count)
    try:
        first, second = a.index_select(0, pairs[0]), a.index_select(0, pairs[1])
    except (IndexError, RuntimeError):
        check_pair_range(pairs, row_count)
        raise
    return torch.minimum(first, second), torch.maximum(first, second)


def lattice_penalty(
    log_cdf: Tensor,
    log_cdf_meet: Tensor,
    log_cdf_join: Tensor,
    pairs: Tensor | None = None,
    *,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Compute the cMTP2 violation among rows with any number of features.

    A pair's penalty is the mean of [L(z) + L(z') - L(z ∧ z') - L(z ∨ z')]₊ over all G² ordered
    pairs of grid points. Gradients flow to all three log-CDFs. An entry of -8192 or less is a
    mask: as L(z) or L(z') it represents log 0, and the quadruple adds 0.

    Args:
        log_cdf: The model at the rows, ``[B, K1..Km]``.
        log_cdf_meet: The model at the meets from :func:`lattice_points`, ``[P, K1..Km]``.
        log_cdf_join: The model at the joins, likewise.
        pairs: Row indices, ``[2, P]``, with P at most 2²⁶. Pairs may repeat, come in any order,
            or pair a row with itself. ``None`` is ``torch.triu_indices(B, B, 1)``.
        reduction: ``"mean"`` or ``"sum"``, over the pairs.
        backend: As in :func:`chain_penalty`.

    Returns:
        A scalar. Half precision gives float32.

    Raises:
        TypeError: If an argument is not a dense tensor of a supported dtype, or the dtypes differ.
        ValueError: If a shape or device does not match, or a size is past its limit. On the CPU,
            also if an entry is above 0.05; on a GPU that gives NaN.
        IndexError: On the CPU, if an index is out of range. On a GPU that gives NaN.

    Example:
        >>> def model(a):  # additive effects, at the one threshold b = 1
        ...     return torch.special.log_ndtr(1 - a.sum(1, keepdim=True))
        >>> a = torch.tensor([[1.0, 0.0], [0.0, 1.0]])
        >>> meet, join = lattice_points(a)
        >>> lattice_penalty(model(a), model(meet), model(join))
        tensor(0.6275)
    """
    check_float_tensor("log_cdf", log_cdf)
    if log_cdf.dim() < 2:
        raise ValueError(f"log_cdf must have shape [B, K1..Km], got {list(log_cdf.shape)}")
    check_grid_size(tuple(log_cdf.shape)[1:])
    pairs, pair_count = validate_pairs(pairs, log_cdf)
    check_meet_and_join(log_cdf, log_cdf_meet, log_cdf_join, pair_count)
    check_choice("reduction", reduction, ("mean", "sum"))
    check_choice("backend", backend, BACKENDS)
    return _compute_penalty(backend, log_cdf, log_cdf_meet, log_cdf_join, pairs, reduction)


def count_violations(log_cdf: Tensor, meet: Tensor, join: Tensor, pairs: Tensor) -> int:
    """Return the number of violated quadruples, each of which has one entry among the meets."""
    result = LatticeResult(*_operator(log_cdf, meet, join, pairs, "sum", "auto"))
    return -int(result.meet_counts.sum())


def _compute_gradients(
    backend: str, grad_output: Tensor, saved_tensors: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor | None, ...]:
    return *dispatch(LATTICE_BACKWARD, backend, (grad_output, *saved_tensors, dtype)), None, None


def _run_kernel(*operator_args: Any) -> tuple[Tensor, ...]:
    *args, backend = operator_args
    return select_kernel(LATTICE, backend, args)(*args, True)


def _run_fake(log_cdf: Tensor, meet: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return tuple(allocate_lattice_result(log_cdf, meet))


def _run_batched(
    info: Any, dims: tuple[int | None, ...], *args: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """Call the operator once for each sample of ``vmap``'s batch."""
    samples = (
        [x if dim is None else x.select(dim, i) for x, dim in zip(args, dims, strict=True)]
        for i in range(info.batch_size)
    )
    results = [_operator(*sample) for sample in samples]
    outputs = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
    return outputs, (0,) * len(outputs)


_operator: Any = define_operator(
    "lattice(Tensor log_cdf, Tensor meet, Tensor join, Tensor? pairs, str reduction, str backend) "
    "-> (Tensor value, Tensor grad, Tensor count_scale, Tensor meet_counts, Tensor join_counts)",
    impl=_run_kernel,
    fake=_run_fake,
    vmap_rule=_run_batched,
)
_compute_penalty = define_penalty(LATTICE, _operator, _compute_gradients)
