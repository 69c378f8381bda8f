"""Checks that a model's output is a log-CDF whose last column is 0, and finds its grid axes."""

import math
from typing import Any

import torch
from torch import Tensor

from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import (
    MAX_LOG_PROB,
    check_chain_shape,
    check_float_tensor,
    check_grid_size,
    check_log_probabilities,
)
from cmtp2_ext.losses.eval_mode import EvalModeModel
from cmtp2_ext.losses.inputs import ExtraModelInputs
from cmtp2_ext.ops._operators import define_operator
from cmtp2_ext.ops.binned import is_readable_log_cdf

LOG_PROB_ATOL = 1e-3  # A log-probability this near 0 differs by rounding, or by a floor.


def validate_log_cdf_output(output: Tensor, grid_dims: int | None) -> Tensor | None:
    """Check the values of the model's output, and return None or a factor for the loss.

    On an accelerator, where reading them would synchronize, the factor is NaN in place of an error.
    """
    log_cdf = output.detach()
    if not log_cdf.is_cpu:
        return _compute_validity_factor(log_cdf, grid_dims)
    if log_cdf.dim() == 2 and is_readable_log_cdf(log_cdf):  # as a head's output is
        return None
    one = _check_operator(log_cdf, grid_dims)
    return one if torch.compiler.is_compiling() else None  # which would drop an unused call


def validate_output_shape(output: Any, points: Tensor, grid_dims: int | None) -> int:
    """Return how many trailing axes of ``output`` are the grid. This reads only shapes."""
    min_dims, row_count = 1 + (grid_dims or 1), points.shape[0]
    if not isinstance(output, Tensor) or output.dim() < min_dims or output.shape[0] != row_count:
        actual = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"model must map x of shape {list(points.shape)} to a log-CDF [{row_count}, K1..Km] "
            f"with m >= {min_dims - 1}, got {actual}; end it with a head such as "
            "CumulativeSoftmaxHead, or turn a distribution into a log-CDF with log_cdf_of"
        )
    check_float_tensor("log_cdf", output)
    axis_count = grid_dims or output.dim() - 1
    check_grid_size(output.shape[-axis_count:])
    if math.prod(output.shape[-axis_count:]) < 2:
        raise ValueError(
            f"model must give a log-CDF with a threshold and a last column of zeros, got shape "
            f"{list(output.shape)}; for log P(Y <= b) add it with F.pad(log_cdf, (0, 1)), and for "
            "a point prediction end the model with a head such as NormalHead"
        )
    return axis_count


def probe_output_shape(
    model: EvalModeModel,
    extra_inputs: ExtraModelInputs,
    x: Tensor,
    grid_dims: int | None,
    chain_length: int,
) -> tuple[torch.Size, int]:
    """Call the model on two rows, and return one row's output shape and the number of grid axes.

    Raises ValueError if the grid, or a chain of ``chain_length`` rows on it, is past a limit.
    """
    row_indices = torch.arange(2, device=x.device) % len(x)
    with torch.no_grad():
        output = extra_inputs.call_model(model.call_local, points := x[row_indices], row_indices)
    axis_count = validate_output_shape(output, points, grid_dims)
    chain = output.new_empty(()).expand(chain_length, *output.shape[-axis_count:])
    check_chain_shape(chain, axis_count)
    return output.shape[1:], axis_count


def check_log_cdf_values(log_cdf: Tensor, grid_dims: int | None) -> None:
    """Raise ValueError unless each CDF ends in log 1 = 0, and the grid axes are unambiguous."""
    tops = _get_tops(log_cdf, grid_dims)
    if (tops.abs() > MAX_LOG_PROB).any():
        log_cdf, tops = to_compute_dtype("log_cdf", log_cdf), tops.flatten()
        check_log_probabilities(log_cdf)
        raise ValueError(
            f"model must give a log-CDF whose last column, the top, is log 1 = 0 within "
            f"{MAX_LOG_PROB}, got {tops[tops.abs().argmax()]:.4g}; {_suggest_fix(log_cdf)}"
        )
    if log_cdf.dim() > 2 and _looks_like_separate_cdfs(log_cdf, grid_dims):
        raise ValueError(
            f"model gives an output {list(log_cdf.shape)} that reaches 1 all along an axis. For "
            "separate CDFs, such as one for each horizon, put the thresholds last and pass "
            "grid_dims=1. For one joint CDF of several outcomes, pass "
            f"grid_dims={log_cdf.dim() - 1}"
        )


def _compute_validity_factor(log_cdf: Tensor, grid_dims: int | None) -> Tensor | None:
    """Return NaN where :func:`check_log_cdf_values` would raise, and otherwise 1."""
    tops = _get_tops(log_cdf, grid_dims)
    if not tops.numel():
        return None
    is_valid = torch.linalg.vector_norm(tops, math.inf) <= MAX_LOG_PROB
    if log_cdf.dim() > 2:
        is_valid = is_valid & ~_looks_like_separate_cdfs(log_cdf, grid_dims)
    return is_valid / is_valid  # one launch, where torch.where takes three


def _get_tops(log_cdf: Tensor, grid_dims: int | None) -> Tensor:
    """Return each CDF's entry at the last threshold of every grid axis."""
    index: Any = (..., *[-1] * (grid_dims or log_cdf.dim() - 1))
    return log_cdf[index]


def _looks_like_separate_cdfs(log_cdf: Tensor, grid_dims: int | None) -> Tensor:
    """Return whether an output that would be read as one joint CDF holds separate ones.

    Along an axis of separate CDFs, every entry is a top. That nearly holds for a rare outcome too,
    but a joint CDF never decreases.
    """
    result = log_cdf.new_zeros((), dtype=torch.bool)
    axes = [axis for axis in range(1, log_cdf.dim()) if log_cdf.shape[axis] > 1]
    if grid_dims is None and len(axes) > 1 and log_cdf.numel():
        for axis in axes:
            gap = _get_tops(log_cdf.movedim(axis, 1), log_cdf.dim() - 2).abs().amax()
            decreases = (log_cdf.exp().diff(dim=axis) < -MAX_LOG_PROB).any()
            result = result | (gap <= LOG_PROB_ATOL) | ((gap <= MAX_LOG_PROB) & decreases)
    return result


def _suggest_fix(output: Tensor) -> str:
    differences = output.exp().diff()
    if output.logsumexp(-1).abs().max() < LOG_PROB_ATOL:
        return 'this looks like a log-pmf: give its logcumsumexp, and order="likelihood_ratio"'
    if (differences <= LOG_PROB_ATOL).all() and (differences < 0).any():
        return 'this looks like a log-survival function: give log(1 - S), and order="hazard"'
    return "add it with F.pad(log_cdf, (0, 1)), on each axis of a joint CDF"


def _run_check(log_cdf: Tensor, grid_dims: int | None) -> Tensor:
    check_log_cdf_values(log_cdf, grid_dims)
    return torch.ones((), dtype=torch.float32, device="cpu")


# As an operator, the check also runs under vmap and inside a compiled graph.
_check_operator: Any = define_operator(
    "check_log_cdf_values(Tensor log_cdf, int? grid_dims) -> Tensor",
    impl=_run_check,
    fake=lambda log_cdf, grid_dims: log_cdf.new_empty((), dtype=torch.float32),
    vmap_rule=lambda info, dims, log_cdf, grid_dims: (
        _check_operator(log_cdf.movedim(dims[0], 0).flatten(0, 1), grid_dims),
        None,
    ),
)
