"""Quantiles and CRPS of a log-CDF table in NumPy, with mass spread evenly over each bin.

They work in the table's float32, on blocks that stay in the cache, and leave out our tails.
"""

import numpy as np

BLOCK = 4096  # rows


def _compute_edges(thresholds: np.ndarray) -> np.ndarray:
    return np.pad(thresholds, 1, "reflect", reflect_type="odd")


def _compute_cdfs(log_cdf: np.ndarray) -> np.ndarray:
    cdf = np.zeros((len(log_cdf), log_cdf.shape[1] + 1), log_cdf.dtype)
    np.exp(log_cdf, out=cdf[:, 1:])
    return cdf


def compute_quantiles(
    log_cdf: np.ndarray, thresholds: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """Call ``interp`` once a block: each row is shifted by twice its index, to form one CDF."""
    result, edges = (
        np.empty((len(log_cdf), len(levels))),
        np.tile(_compute_edges(thresholds), BLOCK),
    )
    for start in range(0, len(log_cdf), BLOCK):
        cdf = _compute_cdfs(log_cdf[start : start + BLOCK])
        offsets = 2.0 * np.arange(len(cdf))[:, None]
        concatenated = (cdf + offsets).ravel()
        result[start : start + BLOCK] = np.interp(
            levels + offsets, concatenated, edges[: len(concatenated)]
        )
    return result


def compute_crps(log_cdf: np.ndarray, thresholds: np.ndarray, y: np.ndarray) -> float:
    """Return ∫ F² over all bins, minus twice ∫ F above y, plus the length above y."""
    edges, total = _compute_edges(thresholds), 0.0
    widths = np.diff(edges)
    weights = np.pad(widths, (1, 0)) + np.pad(widths, (0, 1))
    trapezoids = np.triu(np.broadcast_to(widths / 2, (len(widths),) * 2), 1)
    above = np.pad(trapezoids, [(0, 0), (1, 0)]) + np.pad(trapezoids, [(0, 0), (0, 1)])
    for start in range(0, len(y), BLOCK):
        cdf, targets = _compute_cdfs(log_cdf[start : start + BLOCK]), y[start : start + BLOCK]
        inside, row_indices = targets.clip(edges[0], edges[-1]), np.arange(len(cdf))
        k = thresholds.searchsorted(inside)
        rest, low, high = edges[k + 1] - inside, cdf[row_indices, k], cdf[row_indices, k + 1]
        partial_bin_area = rest * (high - (high - low) * rest / widths[k] / 2)
        squares = np.einsum("nk,nk->k", cdf, cdf) @ weights
        squares += np.einsum("nk,nk->k", cdf[:, :-1], cdf[:, 1:]) @ widths
        total += squares / 3 - 2 * (np.vdot(cdf, above[k]) + partial_bin_area.sum())
        total += (edges[-1] - inside + np.abs(targets - inside)).sum()
    return total / len(y)
