"""Calls of the user's model, and the checks that its predictions can be audited."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from cmtp2_ext import metrics
from cmtp2_ext._data.columns import to_array
from cmtp2_ext._data.frames import to_frame
from cmtp2_ext._data.sweeps import FeatureSweeps
from cmtp2_ext.distributions.parameters import get_dtype
from cmtp2_ext.inspection.outputs import DistributionSummary, Outputs

# Relative to a prediction, by the bytes of its type. A wider type tends to hold a longer sum.
RTOL_BY_ITEMSIZE = {2: 2.0**-10, 4: 2.0**-20, 8: 2.0**-41}
BFLOAT16_RTOL = 2.0**-8
CHECK_POINT_COUNT = 256
MAX_NOISE = 0.01  # of the predictions' standard deviation
MIN_PATTERN_ATOL = 1e-5  # in recognising a CDF or class probabilities


class Predictor:
    """Calls the user's function. Its first result sets ``outputs``."""

    def __init__(
        self, predict: Callable[[Any], Any], levels: Sequence[float], tolerance: float | None
    ) -> None:
        if not callable(predict):
            raise TypeError(
                f"predict must be callable, got {type(predict).__name__}; pass model.predict"
            )
        if tolerance is not None and not 0 <= tolerance < 1:
            raise ValueError(f"tolerance must be a fraction in [0, 1), got {tolerance!r}")
        self.predict, self.levels, self.tolerance = predict, levels, tolerance
        self.outputs = Outputs([], np.empty(0, str))
        self._summary: DistributionSummary | None = None

    @torch.no_grad()
    def __call__(self, X: Any) -> np.ndarray:
        """Return the outputs for the rows of ``X``, as float64 ``[N, Q]``."""
        row_count, result = len(X), self.predict(X)
        if isinstance(result, Distribution):
            if self._summary is None:
                metrics.quantiles(result, self.levels)  # This validates both arguments.
                read_predictions(torch.empty(result.batch_shape), row_count)
                self._summary = DistributionSummary(result, self.levels)
            array, values = read_predictions(self._summary.compute_outputs(result), row_count)
        else:
            array, values = read_predictions(result, row_count)
        if not self.outputs.names:
            self.outputs = self._describe_outputs(result, array, values)
        return values.reshape(row_count, -1)

    def check_repeatable(self, features: list[FeatureSweeps], batch_size: int) -> None:
        """Raise if the model is not deterministic, on points from across the longest sweeps."""
        sweeps = max(features, key=lambda sweeps: sweeps.size)
        if sweeps.size < 2:
            return
        count = min(CHECK_POINT_COUNT, batch_size)
        indices = np.arange(count)
        row_indices = np.linspace(0, len(sweeps.adapter) - 1, count).astype(np.int64)
        ranks = sweeps.get_ranks(row_indices)[indices, indices % sweeps.size, None]

        def build_points(subset: np.ndarray) -> Any:
            return sweeps.build_points(row_indices[subset], ranks[subset])

        baseline = self(build_points(indices))
        finite = np.where(np.isfinite(baseline), baseline, 0)
        atol = 2 * self.outputs.compute_tolerance(finite) + self.outputs.rtol * abs(finite).mean(0)
        # In another batch the sums round differently, which can also change an integer quantile.
        for subset, max_changes, max_fraction, cause in (
            (indices, atol, 0, "gives different predictions for the same rows"),
            (
                indices[count // 2 :][::-1].copy(),
                8 * atol + MAX_NOISE * finite.std(0),
                0.05,
                "gives predictions that depend on the other rows of the batch",
            ),
        ):
            with np.errstate(invalid="ignore"):
                changes = abs(self(build_points(subset)) - baseline[subset])
            if (is_noisy := changes > max_changes[subset]).mean() > max_fraction:
                raise ValueError(
                    f"predict {cause}, by up to {changes[is_noisy].max():.3g}, so a violation "
                    "could be noise; call model.eval() to turn dropout and batch statistics off, "
                    "and predict a mean or quantiles in place of a sample"
                )

    def _describe_outputs(self, result: Any, array: np.ndarray, values: np.ndarray) -> Outputs:
        dtype = get_dtype(result) if self._summary else getattr(result, "dtype", None)
        dtype_rtol = _get_rtol(dtype if isinstance(dtype, torch.dtype) else array.dtype)
        rtol = dtype_rtol if self.tolerance is None else self.tolerance / 2  # for each of two
        shape = values.shape[1:-1] if self._summary else values.shape[1:]
        names = [f"output {', '.join(map(str, index))}" for index in np.ndindex(shape)]
        if self._summary:
            prefixes = [f"{name}, " for name in names] if shape else [""]
            return self._summary.describe_outputs(prefixes, rtol, dtype_rtol)
        _check_not_probabilities(values, max(2 * dtype_rtol, MIN_PATTERN_ATOL))
        if (frame := to_frame(result)) is not None:
            names = list(map(str, frame.columns))
        elif len(names) == 1:
            names = ["prediction"]
        return Outputs(names, np.full(len(names), "value"), rtol)


def _get_rtol(dtype: torch.dtype | np.dtype) -> float:
    if dtype is torch.bfloat16:
        return BFLOAT16_RTOL
    is_exact = dtype.kind in "biu" if isinstance(dtype, np.dtype) else not dtype.is_floating_point
    return 0 if is_exact else RTOL_BY_ITEMSIZE[min(dtype.itemsize, 8)]


def read_predictions(result: Any, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return ``result`` as an array in its own dtype, and in float64 with NaN where masked."""
    try:
        array = to_array(result) if isinstance(result, Tensor) else np.asarray(result)
        if array.dtype.kind in "biufO" and array.shape[:1] == (row_count,) and array.size:
            values = array.astype(np.float64, order="C")
            values[np.ma.getmask(result) if np.ma.isMaskedArray(result) else False] = np.nan
            return array, values
        actual = f"{type(result).__name__} of {array.dtype}, shape {list(array.shape)}"
    except (TypeError, ValueError, RuntimeError):
        actual = type(result).__name__
    raise ValueError(
        f"predict must map {row_count} rows to numbers of shape [{row_count}] or [{row_count}, Q], "
        f"or to a torch distribution for each, got {actual}; put the rows on the first axis"
    )


@np.errstate(invalid="ignore", over="ignore")
def _check_not_probabilities(values: np.ndarray, atol: float) -> None:
    """Raise for a CDF or class probabilities, some of which decrease as the outcome increases."""
    values = values[~np.isnan(values).reshape(len(values), -1).any(1)]
    if values.ndim < 2 or values.shape[-1] < 2 or not len(values):
        return
    for prefix, p in (("log-", np.exp(values)), ("", values)):
        if p.min() < 0 or p.max() > 1 + atol or p.min() > 1 - 10 * atol:
            continue
        if (abs(p.sum(-1) - 1) <= atol).all():
            raise ValueError(
                f"predict must give outputs that all move in the feature's direction, but gives "
                f"class {prefix}probabilities, which sum to 1; pass lambda X: "
                "model.predict_proba(X)[:, 1] for two classes, or for ordered classes each "
                "P(y >= k), which is model.predict_proba(X)[:, :0:-1].cumsum(1)"
            )
        ends_in_one = (p.reshape(len(p), -1)[:, -1] >= 1 - atol).all()
        is_binary = np.isin(values, (0, 1)).all()  # as the quantiles of a 0/1 target are
        if ends_in_one and not is_binary and (np.diff(p) >= -atol).all():
            raise ValueError(
                f"predict must give predictions in the target's units, but gives a {prefix}CDF; "
                "pass lambda x: head.distribution(network(x)), or use diagnose_model. If these "
                "are predictions, leave out their constant last column"
            )
