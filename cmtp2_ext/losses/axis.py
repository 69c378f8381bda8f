"""``AxisTP2Loss``: validate the batch, sweep it, call the model, and take the chain penalty."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cmtp2_ext._data.directions import DirectionsLike, Span
from cmtp2_ext._validation import (
    MAX_ROWS,
    check_chain_shape,
    check_choice,
    check_same_device,
    validate_chain_feature,
)
from cmtp2_ext.losses.base import PenaltyLoss
from cmtp2_ext.losses.eval_mode import wrap_in_eval_mode
from cmtp2_ext.losses.inputs import ExtraModelInputs, may_contain_nan, validate_inputs
from cmtp2_ext.losses.observed_range import ObservedRange
from cmtp2_ext.losses.orders import ORDERS, Order, append_zero_column, compute_log_differences
from cmtp2_ext.losses.output_validation import validate_log_cdf_output, validate_output_shape
from cmtp2_ext.losses.sampling import SweepSampler
from cmtp2_ext.ops.chain import compute_chain_penalties
from cmtp2_ext.ops.sweeps import Sweeps


class AxisTP2Loss(PenaltyLoss):
    """The chain penalty along each constrained feature, with the others held constant.

    Each call draws ``anchors`` rows for each constrained feature, sweeps that feature over
    ``values`` values from the batch, and evaluates the model on all of them at once. Sweeps reach
    the feature's extremes and point masses, and never a missing value. The result is the mean
    violation between rows of a sweep whose values differ, averaged over the features. When the
    rows differ in only one column and there is no ``span``, the whole batch is one chain instead.

    A batch seldom holds a feature's extremes, so the loss remembers the least and the greatest
    finite value that it has seen, and sweeps them too. It records them only in training mode, with
    gradients enabled, and not if ``x`` requires a gradient. They are all that its ``state_dict``
    holds. Use one instance for each dataset.

    Args:
        directions: For each column of ``x``, 1 (the outcome rises with it), -1 (it falls) or
            0 (free). A mapping from index or name leaves the others free. ``None`` means ``[1]``.
        names: One for each column of ``x``.
        order: ``"reverse_hazard"`` (the TP2 inequality on the CDF), ``"hazard"``,
            ``"likelihood_ratio"`` or ``"stochastic"``. The last three need one grid axis.
        span: Maps a feature to ``(low, high)``, which is swept as well as the batch's values.
        grid_dims: How many trailing axes of the model's output are the grid; ``None`` is all.
            With 1, ``[B, horizon, K]`` is a separate CDF for each horizon.
        anchors: Sweeps for each constrained feature.
        values: Rows in a sweep.
        backend: As in :func:`chain_penalty`.

    Raises:
        ValueError: If ``directions`` constrains nothing, or an argument is out of range.
        TypeError: If an argument has another type.

    Example:
        >>> from cmtp2_ext import CumulativeSoftmaxHead
        >>> model = nn.Sequential(nn.Linear(3, 4), CumulativeSoftmaxHead([0.0, 1.0, 2.0]))
        >>> penalty = AxisTP2Loss({"area": 1, "age": -1}, names=["area", "age", "latitude"])
        >>> penalty(model, torch.randn(32, 3)).backward()
    """

    def __init__(
        self,
        directions: DirectionsLike = None,
        *,
        names: Iterable[Hashable] | None = None,
        order: Order = "reverse_hazard",
        span: Span | None = None,
        grid_dims: int | None = None,
        anchors: int = 8,
        values: int = 8,
        backend: str = "auto",
    ) -> None:
        super().__init__(directions, names, grid_dims, backend)
        check_choice("order", order, ORDERS)
        self.order = order
        self.sampler = SweepSampler(self.directions, anchors, values, span)
        self.observed_range = ObservedRange(len(self.directions.constrained))

    def extra_repr(self) -> str:
        sweeps = f"anchors={self.sampler.anchor_count}, values={self.sampler.value_count}"
        return f"{self.directions}, order={self.order!r}, {sweeps}"

    def forward(self, model: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the model's penalty around a batch.

        Args:
            model: ``model(x, *args, **kwargs)`` maps ``[B, d]`` to a log-CDF, ``[B, K1..Km]``,
                whose last column is 0. It is called in eval mode.
            x: The features, ``[B, d]``. NaN is a missing value.
            *args: Further inputs. Each tensor has one row for each row of ``x``, and follows it.
            **kwargs: Likewise.

        Returns:
            A scalar. On a GPU it is NaN if the model's output is no log-CDF.

        Raises:
            TypeError: If ``model`` is not a module, or ``x`` not a real tensor.
            ValueError: If a shape does not match, or a size is past its limit. On the CPU, also if
                the model's output is no log-CDF.
        """
        eval_model, sampler = wrap_in_eval_mode(model), self.sampler
        extra_inputs = validate_inputs(x, self.directions, args, kwargs)
        row_count, feature_count = x.shape
        if row_count == 0:  # An empty chain gives a differentiable 0.
            log_cdf = extra_inputs.call_model(eval_model, x.clone(), None)
            return self._compute_penalty(log_cdf, x, x.new_zeros(0, dtype=torch.int64))
        if feature_count == 1 and not extra_inputs.has_tensors and not sampler.spans:
            self._check_size_limits(model, x, extra_inputs, row_count, row_count)
            return self._compute_batch_penalty(eval_model, x, extra_inputs)

        self._check_size_limits(model, x, extra_inputs, sampler.point_count, sampler.value_count)
        points, a, anchor_indices, weights = self._sample_sweeps(x)
        row_indices = None
        if extra_inputs.has_tensors:
            row_indices = anchor_indices[:, None].expand_as(a).flatten()
        log_cdf = extra_inputs.call_model(eval_model, points, row_indices)
        return self._compute_penalty(log_cdf, points, a, weights=weights)

    def _sample_sweeps(self, x: Tensor) -> Sweeps:
        return self.sampler(x, self.backend, self._observe_extremes(x))

    def _observe_extremes(self, x: Tensor) -> Tensor | None:
        column_indices = self.sampler.get_constants(x)["column_indices"]
        return self.observed_range(x, column_indices, self.backend)

    def _compute_batch_penalty(
        self, eval_model: Any, x: Tensor, extra_inputs: ExtraModelInputs
    ) -> Tensor:
        """Return the penalty of a batch of one column and its extremes, as a single chain."""
        extremes, is_missing = self._observe_extremes(x), None
        if extremes is not None and x.shape[0] + 2 <= MAX_ROWS:
            is_in_batch = F.pad((x == extremes).any(0), (x.shape[0], 0))  # It must count once.
            x = torch.cat([x, extremes.T])
            is_missing = is_in_batch | x[:, 0].isnan()
        elif may_contain_nan(x):
            is_missing = x[:, 0].isnan()
        row_count, a = x.shape[0], x[:, 0]
        if is_missing is not None:  # In these rows, the model gets the first value that is present.
            x = x.where(~is_missing[:, None], x.index_select(0, is_missing.byte().argmin()[None]))
            a = a.masked_fill(is_missing, 0)
        if self.directions.constrained[0] < 0:
            a = -a if a.is_floating_point() else ~a
        a = validate_chain_feature(a.detach(), x, 1)
        log_cdf = extra_inputs.call_model(eval_model, x.clone(), None)
        penalty = self._compute_penalty(log_cdf, x, a, is_missing=is_missing)
        if is_missing is None:
            return penalty
        present_count = (row_count - is_missing.sum()).to(penalty.dtype).clamp_min(2)
        return penalty * (row_count / present_count) * ((row_count - 1) / (present_count - 1))

    def _compute_penalty(
        self,
        log_cdf: Any,
        points: Tensor,
        a: Tensor,
        *,
        weights: Tensor | None = None,
        is_missing: Tensor | None = None,
    ) -> Tensor:
        """Return the penalty of one chain with ``a`` ``[V]``, or the weighted sum for ``[N, V]``.

        A chain's penalty is the mean over its separate CDFs.
        """
        grid_dims = validate_output_shape(log_cdf, points, self.grid_dims)
        if grid_dims > 1 and self.order != "reverse_hazard":
            raise ValueError(
                f"order={self.order!r} needs one grid axis, but model gives {list(log_cdf.shape)}; "
                'pass grid_dims=1 for separate CDFs, or order="reverse_hazard" for a joint one'
            )
        validity_factor = validate_log_cdf_output(log_cdf, self.grid_dims)
        cdf_count, grid_shape = math.prod(log_cdf.shape[1:-grid_dims]), log_cdf.shape[-grid_dims:]
        if cdf_count == 1:
            log_cdf = log_cdf.reshape(*a.shape, *grid_shape)
        else:
            log_cdf = log_cdf.reshape(*a.shape, cdf_count, *grid_shape)
            log_cdf = log_cdf.movedim(a.dim(), a.dim() - 1)
        check_chain_shape(log_cdf, grid_dims)
        check_same_device("x", a, log_cdf)
        skip_inf = self.order in ("hazard", "likelihood_ratio")
        if skip_inf:
            log_cdf = compute_log_differences(self.order, log_cdf)
        elif self.order == "stochastic":
            log_cdf = append_zero_column(log_cdf)
        if is_missing is not None:  # A row of -inf is never in a violation.
            log_cdf = log_cdf.masked_fill(is_missing.view(-1, *[1] * grid_dims), -math.inf)

        sweep_shape, batch_shape = a.shape[:-1], log_cdf.shape[:-grid_dims]
        inner_dims = len(batch_shape) - a.dim()  # of the chains that share one sweep
        if inner_dims and sweep_shape:
            a = a.view(*sweep_shape, *[1] * inner_dims, -1).expand(batch_shape)
        penalties = compute_chain_penalties(log_cdf, a, grid_dims, skip_inf, self.backend)
        if inner_dims:
            penalties = penalties.flatten(len(sweep_shape)).mean(-1)
        if self.order == "stochastic":  # Two columns have four quadruples, and one can be violated.
            penalties = penalties * 4
        if weights is None:
            return penalties if validity_factor is None else penalties * validity_factor
        if validity_factor is not None:  # Applied to the weights, it needs no backward.
            weights = weights * validity_factor
        return penalties.dot(weights.to(penalties.dtype))
