"""Likelihoods of targets that may be censored, and their weighted means."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from cmtp2_ext._validation import check_choice
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.validation import validate_event, validate_per_row, validate_weight

Reduction = Literal["mean", "sum", "none"]


def reduce_losses(losses: Tensor, weight: Tensor | None, reduction: Reduction = "mean") -> Tensor:
    """Return the weighted losses, their sum, or their weighted mean.

    A row of weight 0 is left out, whatever its loss.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if weight is not None:
        weight = validate_weight(weight, losses, reduction)
        losses = torch.where(weight == 0, 0, losses) * weight
    if reduction == "mean":
        return losses.mean() if weight is None else losses.sum() / weight.sum()
    return losses.sum() if reduction == "sum" else losses


def zero_unweighted_rows(values: Tensor, weight: Tensor | None, batch_shape: torch.Size) -> Tensor:
    """Return ``values`` with 0 in the rows of weight 0, where inf would make the gradient NaN."""
    if weight is None:
        return values
    has_zero_weight = validate_per_row("weight", weight, batch_shape, values.device) == 0
    return values.masked_fill(
        has_zero_weight[..., None] if values.dim() > len(batch_shape) else has_zero_weight, 0
    )


def compute_bin_nll(
    log_mass: Tensor,
    grid: Grid,
    y: Tensor,
    *,
    event: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Return minus ``log_mass``, ``[..., K]``, at each target's bin, or NaN for a NaN target.

    For a censored target, the mass is the remainder of its own bin and all later bins.
    """
    y = validate_per_row("y", y, log_mass.shape[:-1], log_mass.device)
    if event is None:
        losses = F.nll_loss(
            log_mass.reshape(-1, log_mass.shape[-1]), grid.bins(y).flatten(), reduction="none"
        ).view(y.shape)
    else:
        grid.check_scale()
        is_event, k = validate_event(event, y.shape, y.device), grid.bins(y)
        last_bin, t = log_mass.shape[-1] - 1, grid.positions(y)[1]
        log_remainder = torch.where(k == 0, -t.expm1(), k - t).log()
        log_remainder = torch.where(k == last_bin, last_bin - 1 - t, log_remainder)
        log_fractions = torch.where(is_event, 0, log_remainder).to(log_mass.dtype)[..., None]
        bin_indices = torch.arange(last_bin + 1, device=y.device)
        later_bins = torch.where(
            (bin_indices > k[..., None]) & ~is_event[..., None], 0.0, -math.inf
        )
        log_fractions = torch.where(bin_indices == k[..., None], log_fractions, later_bins)
        losses = -(log_mass + zero_unweighted_rows(log_fractions, weight, y.shape)).logsumexp(-1)
    one_or_nan = y.detach().to(losses.dtype).clamp(1, 1)
    return reduce_losses(losses * one_or_nan, weight, reduction)
