"""The diagnosis of a log-CDF: its mean, rate and maximum of violations."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from cmtp2_ext._data.chains import SortedChains, sort_chains
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import (
    MASK_THRESHOLD,
    MAX_LOG_PROB,
    MAX_PAIRS,
    check_log_probabilities,
    check_min_integer,
    validate_chain_axes,
    validate_chain_feature,
)
from cmtp2_ext.diagnostics.quadruples import (
    QuadrupleChunk,
    count_violated_quadruples,
    enumerate_quadruples,
    sample_quadruples,
)
from cmtp2_ext.diagnostics.report import Quadruple, Report
from cmtp2_ext.distributions.validation import check_no_nan_or_posinf
from cmtp2_ext.ops import chain_penalty
from cmtp2_ext.ops.max_violation import compute_max_violations
from cmtp2_ext.reference import violation

DEFAULT_SAMPLE_COUNT = 2**20
MAX_ENUMERATED = 2**27  # quadruples
MIN_PAIR_COST = 32  # of enumerating a pair of rows, in quadruples
MAX_SUMMED = 2**36  # quadruples in the penalty, on a grid of several axes
MAX_PLOTTED_ROWS = 49
CDF_ATOL = 1e-4


class MaxViolation(NamedTuple):
    """The largest violation in sorted chains, and its indices."""

    violation: float = 0.0
    chain: int = 0
    lower_row: int = 0
    upper_row: int = 0
    b: int = 0
    b_prime: int = 0


def diagnose(
    log_cdf: Tensor,
    a: Tensor | None,
    *,
    grid_dims: int = 1,
    name: str = "a",
    tolerance: float = 1e-4,
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = 0,
) -> Report:
    """Measure how far chains are from satisfying the inequality.

    The violation rate is exact up to about 2²⁷ quadruples, and past that is sampled. On a grid of
    several axes so is the worst quadruple, and past 2³⁶ quadruples the mean.

    Args:
        log_cdf, a, grid_dims: As in :func:`chain_penalty`.
        name: The feature's name, for printing and plotting.
        tolerance: Violations up to this size do not count toward the rate.
        samples: The number of quadruples in a sample.
        seed: The seed of the sample. torch's random state does not change.

    Returns:
        A :class:`Report`.

    Raises:
        TypeError: If an argument is not a dense tensor of a supported dtype.
        ValueError: If a shape does not match, ``a`` has a NaN, or ``log_cdf`` has a NaN or an
            entry above 0.05.

    Example:
        >>> report = diagnose(torch.tensor([[-2.0, 0.0], [-1.0, 0.0]]), None)
        >>> report.violation_rate, report.worst.violation, report.rises_stochastically
        (0.25, 1.0, False)
    """
    check_min_integer("samples", samples, 1)
    generator = Generator().manual_seed(seed)
    return diagnose_chains(log_cdf, a, grid_dims, str(name), tolerance, generator, samples=samples)


def diagnose_chains(
    log_cdf: Tensor,
    a: Tensor | None,
    grid_dims: int,
    name: str,
    tolerance: float,
    generator: Generator,
    *,
    samples: int = DEFAULT_SAMPLE_COUNT,
    fraction: float = 1,
) -> Report:
    """Diagnose this ``fraction`` of all the chains, with that fraction of each work limit."""
    if not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, got {tolerance!r}")
    log_cdf = to_compute_dtype("log_cdf", log_cdf).detach()
    validate_chain_axes(log_cdf, grid_dims)
    check_log_probabilities(log_cdf)
    batch_shape, grid_shape = log_cdf.shape[:-grid_dims], log_cdf.shape[-grid_dims:]
    chain_count, row_count = batch_shape[:-1].numel(), batch_shape[-1]
    feature = None if a is None else validate_chain_feature(a, log_cdf, grid_dims).detach()
    a = torch.arange(row_count) if feature is None else feature.cpu()
    if a.isnan().any():
        raise ValueError(f"a must have no NaN, got {a.isnan().sum()}; drop those rows")
    check_no_nan_or_posinf(log_cdf)

    pair_count = math.comb(row_count, 2)
    quadruple_count, penalties = pair_count * grid_shape.numel() ** 2, None  # in one chain
    if grid_dims == 1 or (
        pair_count <= MAX_PAIRS and chain_count * quadruple_count <= MAX_SUMMED * fraction
    ):
        penalties = chain_penalty(log_cdf, feature, grid_dims=grid_dims, reduction="none")
        penalties = penalties.cpu().double().flatten()
    chains = sort_chains(log_cdf.flatten(-grid_dims), a.expand(batch_shape))

    # Only the violated chains are searched, so that a sample does not miss a rare one.
    violated = counted = chains if penalties is None else chains.select_chains(penalties > 0)
    if grid_dims == 1 and penalties is not None:  # The worst quadruple has a search of its own.
        counted = chains.select_chains(penalties * quadruple_count > tolerance / 2)
    counted_fraction = len(counted.a) / max(chain_count, 1)
    cost = len(counted.a) * max(quadruple_count, MIN_PAIR_COST * pair_count)
    is_exact = cost <= MAX_ENUMERATED * fraction or not counted_fraction
    count, total, maximum = 0, 0.0, MaxViolation()
    sample_count = math.ceil(samples * fraction)
    if not is_exact:
        chunks = sample_quadruples(counted, grid_shape, sample_count, generator)
        count, total, maximum = _reduce_chunks(chunks, tolerance)
    elif counted_fraction and grid_dims == 1:
        count = count_violated_quadruples(counted, tolerance)
    elif counted_fraction:
        count, total, maximum = _reduce_chunks(enumerate_quadruples(counted, grid_shape), tolerance)
    denominator = max(len(counted.a) * quadruple_count if is_exact else sample_count, 1)
    rate, mean = count / denominator, total / denominator
    if grid_dims == 1:
        maximum = _find_max_violation(violated)

    worst = None
    if maximum.violation > 0:
        index = maximum.chain, [maximum.lower_row, maximum.upper_row]
        worst = Quadruple(
            maximum.violation,
            _unravel_index(int(violated.chain_indices[maximum.chain]), batch_shape[:-1]),
            tuple(violated.row_indices[index].tolist()),
            tuple(violated.a[index].tolist()),
            (_unravel_index(maximum.b, grid_shape), _unravel_index(maximum.b_prime, grid_shape)),
        )
    cdf = chains.values.mT.to(torch.float64, memory_format=torch.contiguous_format).exp()
    return Report(
        name,
        1,
        mean if penalties is None else float(penalties.sum()) / max(chain_count, 1),
        rate * counted_fraction,
        0.0 if is_exact else counted_fraction * math.sqrt(rate * (1 - rate) / sample_count),
        is_exact,
        tolerance,
        worst,
        float(chains.compute_increases(cdf, cdf).max(initial=0)),
        *_compute_local_violations(chains, grid_shape),
        checked=bool(chains.group_starts.any()),
        is_cdf=_resembles_log_cdf(chains.values.unflatten(2, grid_shape)),
    )


def _unravel_index(index: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(index, shape))


def _reduce_chunks(
    chunks: Iterator[QuadrupleChunk], tolerance: float
) -> tuple[int, float, MaxViolation]:
    """Return the number of violations above ``tolerance``, the sum of all, and the maximum."""
    count, total, maximum = 0, 0.0, MaxViolation()
    for chunk in chunks:
        count += int((chunk.violations > tolerance).count_nonzero())
        total += float(chunk.violations.sum())
        if chunk.violations.max() > maximum.violation:
            index = _unravel_index(int(chunk.violations.argmax()), chunk.violations.shape)
            maximum = MaxViolation(*(x[index].item() for x in torch.broadcast_tensors(*chunk)))
    return count, total, maximum


def _compute_adjacent_violations(log_cdf: Tensor) -> Tensor:
    """Return the violations between adjacent rows (axis 1) and thresholds (the last axis)."""
    lower, upper = log_cdf[:, :-1], log_cdf[:, 1:]
    return violation(lower[..., 1:], upper[..., :-1], lower[..., :-1], upper[..., 1:])


def _find_max_violation(chains: SortedChains) -> MaxViolation:
    """Return the largest violation on one grid axis."""
    if chains.values.numel() == 0:
        return MaxViolation()
    maxima = compute_max_violations(chains.values, chains.group_starts)
    chain, l = _unravel_index(int(maxima.argmax()), maxima.shape)
    return _locate_max_violation(chains, chain, l) if maxima[chain, l] > 0 else MaxViolation()


def _locate_max_violation(chains: SortedChains, chain: int, l: int) -> MaxViolation:
    """Locate the largest increase of column ``l`` minus a later column, between two rows."""
    selected = chains.select_chains(torch.tensor([chain]))
    right = selected.values.mT.contiguous()
    left = right.masked_fill(right <= MASK_THRESHOLD, math.nan)  # A mask is never violated.
    earlier = right[:, l, None] - left[:, l + 1 :]
    increases = selected.compute_increases(left[:, l, None] - right[:, l + 1 :], earlier)[0]
    k, upper_row = _unravel_index(int(increases.argmax()), increases.shape)
    lower_row = int(np.nanargmin(earlier[0, k, : selected.group_starts[0, upper_row]].numpy()))
    return MaxViolation(float(increases[k, upper_row]), chain, lower_row, upper_row, l + 1 + k, l)


def _compute_local_violations(
    chains: SortedChains, grid_shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return evenly spaced values of a, and the violations of the 2 x 2 minors between them.

    Both are means over the chains. The steps of the grid's axes are concatenated.
    """
    if chains.values.numel() == 0:
        return torch.zeros(0), torch.zeros(0, 0)
    row_indices = chains.get_evenly_spaced_rows(MAX_PLOTTED_ROWS)
    log_cdf = chains.values[chains.chain_indices[:, None], row_indices].unflatten(2, grid_shape)
    axes = range(2, log_cdf.dim())
    means = [
        _compute_adjacent_violations(log_cdf.movedim(axis, -1)).mean((0, *axes[:-1]))
        for axis in axes
    ]
    return chains.a.gather(1, row_indices).double().mean(0), torch.cat(means, 1)


def _resembles_log_cdf(log_cdf: Tensor) -> bool:
    """Return whether ``[C, B, K1..Km]`` is a log-CDF, and not a log-survival or a log-pmf.

    It must increase somewhere along the grid and decrease nowhere. If its last column is 0, it may
    also do both or neither.
    """
    if log_cdf.numel() == 0:
        return True
    cdf = log_cdf.exp()
    steps = [cdf.diff(dim=axis) for axis in range(2, log_cdf.dim())]
    has_increase = any((step > CDF_ATOL).any() for step in steps)
    has_decrease = any((step < -CDF_ATOL).any() for step in steps)
    last_column_error = float(log_cdf.flatten(2)[..., -1].abs().max())
    if (cdf.flatten(2).sum(2) - 1).abs().max() < min(last_column_error / 50, 0.01):  # a log-pmf
        return False
    return (has_increase and not has_decrease) or (
        last_column_error <= MAX_LOG_PROB and has_increase == has_decrease
    )
