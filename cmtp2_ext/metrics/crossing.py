"""How often quantiles cross, within a row and between ordered rows."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext._data.chains import sort_chains
from cmtp2_ext._dtypes import to_compute_dtype, to_widest_float
from cmtp2_ext._validation import (
    check_log_probabilities,
    validate_chain_feature,
)
from cmtp2_ext.distributions import functional
from cmtp2_ext.distributions.parameters import get_device
from cmtp2_ext.distributions.validation import check_no_nan_or_posinf
from cmtp2_ext.metrics.arguments import (
    LEVELS,
    Values,
    distribution_metric,
    read_finite,
    read_levels,
    read_tensor,
)


def crossing_within_rows(log_cdf: Tensor, tolerance: float = 1e-6) -> Tensor:
    """Compute the fraction of rows whose CDF decreases somewhere, so that their quantiles cross.

    Args:
        log_cdf: ``[..., K]``.
        tolerance: A decrease of the CDF up to this size does not count.

    Returns:
        A scalar.

    Raises:
        TypeError: If ``log_cdf`` is not a floating-point tensor.
        ValueError: If it is a scalar, or has a NaN or an entry above 0.05.

    Example:
        >>> crossing_within_rows(torch.tensor([[0.2, 0.6, 1.0], [0.6, 0.2, 1.0]]).log())
        tensor(0.5000, dtype=torch.float64)
    """
    log_cdf = to_compute_dtype("log_cdf", log_cdf).detach()
    check_log_probabilities(log_cdf)
    if log_cdf.dim() == 0:
        raise ValueError("log_cdf must have shape [..., K], got a scalar")
    check_no_nan_or_posinf(log_cdf)
    cdf = to_widest_float(log_cdf).exp()
    return to_widest_float((cdf.cummax(-1).values - cdf > tolerance).any(-1)).mean()


@distribution_metric
def crossing_between_rows(
    distribution: Distribution, a: Values | None, levels: Values = LEVELS, tolerance: float = 1e-4
) -> Tensor:
    """Compute the fraction of levels and pairs where the greater ``a`` has a lower quantile.

    Args:
        distribution: Chains, with the batch shape ``[..., B]``.
        a: As in :func:`cmtp2_ext.chain_penalty`. Pairs with equal ``a`` are left out.
        levels: ``[Q]``, each in (0, 1).
        tolerance: A crossing does not count if raising the later row's level by this removes it.

    Returns:
        A scalar.

    Raises:
        TypeError: If ``distribution`` is not a torch distribution with quantiles.
        ValueError: If ``a`` is not finite or does not match the batch, or a level is out of range.

    Example:
        >>> crossing_between_rows(torch.distributions.Normal(torch.tensor([0.0, 2, 1]), 1), None)
        tensor(0.3333, dtype=torch.float64)
    """
    shape, device = distribution.batch_shape, get_device(distribution)
    if not shape:
        raise ValueError("distribution must have a batch shape [..., B], got []")
    if not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be a probability in [0, 1), got {tolerance!r}")
    a = torch.arange(shape[-1], device=device) if a is None else read_tensor("a", a, device)
    a = validate_chain_feature(a, torch.empty((), device=device).expand(*shape, 1), 1).expand(shape)
    a, p = read_finite("a", a, shape, device), read_levels(levels, device)
    raised_p = (p + tolerance).minimum((p + 1) / 2)
    quantiles = [functional.compute_quantiles(distribution, level) for level in (p, raised_p)]
    chains = sort_chains(torch.cat(quantiles, -1), a)
    values, sorted_a = chains.values.numpy().swapaxes(1, 2), chains.a.numpy()
    earlier, later = values[:, : len(p)], values[:, len(p) :]
    if (sorted_a[:, 1:] == sorted_a[:, :-1]).any():  # Sort tied rows, so that they add nothing.
        group_starts = np.broadcast_to(chains.group_starts[:, None].numpy(), earlier.shape)
        order = np.lexsort((earlier, group_starts))
        earlier, later = (np.take_along_axis(part, order, -1) for part in (earlier, later))
    pair_count = max(int(chains.group_starts.sum()) * len(p), 1)
    return p.new_tensor(_count_inversions(earlier, later) / pair_count)


def _count_inversions(earlier: np.ndarray, later: np.ndarray) -> int:
    """Count the pairs i < j with earlier[..., i] > later[..., j], in the rounds of a merge sort.

    Each round sorts the first half of a block of ``earlier`` with the second half of that block of
    ``later``. A key's last bit marks its source, and its new index gives the inversions.
    """

    def to_ordered_bits(values: np.ndarray) -> np.ndarray:
        bits = np.add(values, 0.0, dtype=np.float64, order="C").view(np.int64)  # with -0 as 0
        return (bits ^ ((bits >> 63) & (2**63 - 1))).reshape(math.prod(bits.shape[:-1]), row_count)

    row_count, total, half = earlier.shape[-1], 0, 1
    earlier, later = to_ordered_bits(earlier) & -2, to_ordered_bits(later) | 1
    while half < row_count:
        index = np.arange(row_count) % (2 * half)
        keys, full_length = (
            np.where(index < half, earlier, later),
            row_count - row_count % (2 * half),
        )
        keys[:, :full_length].reshape(len(keys), full_length // (2 * half), 2 * half).sort()
        keys[:, full_length:].sort()
        total += len(keys) * int(index[index >= half].sum()) - int((keys & 1).sum(0) @ index)
        half *= 2
    return total
