"""``make_monotone``, which makes any model exactly monotone with no retraining."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from cmtp2_ext._data.adapters import create_adapter
from cmtp2_ext._data.directions import Directions, DirectionsLike, Span
from cmtp2_ext._validation import check_min_integer
from cmtp2_ext.inspection.audit import build_sweeps
from cmtp2_ext.inspection.predictions import Predictor
from cmtp2_ext.postprocessing.outputs import OutputFormat
from cmtp2_ext.postprocessing.planning import AxisPlanner, allocate_evaluations
from cmtp2_ext.postprocessing.predictor import MonotonePredictor

MAX_CONSTRAINED_FEATURES = 10
MAX_EVALUATIONS = 2**16
SAMPLE_ROW_COUNT, SWEPT_ROW_COUNT = 512, 256
MAX_PLANNED_OUTPUTS = 5
MAX_STANDARD_SCORE = 100  # so that an infinite prediction leaves the errors finite


@torch.no_grad()
def make_monotone(
    predict: Callable[[Any], Any],
    X: Any,
    directions: DirectionsLike,
    *,
    names: Iterable[Hashable] | None = None,
    span: Span | None = None,
    levels: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    max_evaluations: int | None = None,
    batch_size: int = 2**15,
) -> MonotonePredictor:
    """Wrap a model so that it is exactly monotone in every constrained feature, for any input.

    For each row, the wrapper evaluates ``predict`` at a few knots of each constrained feature,
    clamps those values into order, and interpolates. It is constant beyond the outermost knots.
    A missing value is passed on to ``predict``. Outputs that are ordered in every row, such as
    quantiles, stay ordered.

    Args:
        predict: Maps rows of the same type as ``X`` to predictions, ``[N]`` or ``[N, Q]``, or to a
            torch distribution. A row's prediction must depend on that row alone.
        X: Typical rows, ``[N, d]``, such as the training rows: a tensor, an array, a pandas or
            polars DataFrame, or an Arrow Table. They set the knots. It is not changed.
        directions: 1 (the outcome rises), -1 (it falls) or 0 (free) for each column, or a mapping
            from index or name, which leaves the others free. At most 10 may be constrained.
        names: One for each column, unless ``X`` is a DataFrame.
        span: Maps a feature to ``(low, high)``, to follow ``predict`` beyond the range of ``X``.
        levels: The quantiles to return, if ``predict`` gives a distribution.
        max_evaluations: The maximum number of rows that ``predict`` gets for one row, from 2ᶜ for
            c constrained features to 65,536. More follow ``predict`` more closely. ``None`` means
            256 for up to five constrained features, and 1,024 for more.
        batch_size: The maximum number of rows in one call of ``predict``.

    Returns:
        A :class:`MonotonePredictor`, which is called like ``predict``.

    Raises:
        TypeError: If ``X`` has an unsupported type, or a constrained column has no order.
        ValueError: If ``directions`` or ``span`` does not match ``X``, if more than 10 features are
            constrained, or if ``predict`` is not deterministic or returns the wrong shape, a CDF
            or class probabilities.

    Example:
        >>> X = np.array([[1.0], [2], [3], [4]])
        >>> monotone = make_monotone(lambda X: np.where(X[:, 0] == 3, 0, 10 * X[:, 0]), X, [1])
        >>> monotone(X).tolist(), monotone.mean_abs_change
        ([10.0, 10.0, 10.0, 40.0], 5.0)
    """
    adapter, checker = create_adapter(X), Predictor(predict, levels, None)
    parsed_directions = Directions(directions, names, data=adapter)
    max_evaluations = _validate_budget(max_evaluations, len(parsed_directions.constrained))
    check_min_integer("batch_size", batch_size, 1)
    batch_size = adapter.limit_batch_size(batch_size)
    features = build_sweeps(adapter, parsed_directions, span)
    planners = [AxisPlanner(sweeps) for sweeps in features]
    checker.check_repeatable(features, batch_size)

    row_count = min(len(adapter), SAMPLE_ROW_COUNT)
    sample = np.random.default_rng(0).choice(len(adapter), row_count, replace=False)
    batches = np.array_split(sample, -(-row_count // batch_size))
    output_format = OutputFormat.infer(
        predict(adapter.replace(batches[0], {})), len(batches[0]), levels
    )

    def evaluate(rows: Any) -> np.ndarray:
        row_count = len(rows)
        return output_format.read(predict(rows), row_count)

    original = np.concatenate([evaluate(adapter.replace(batch, {})) for batch in batches])
    standardize = _build_standardizer(original)
    for planner in planners:
        planner.fit(lambda rows: standardize(evaluate(rows)), sample[:SWEPT_ROW_COUNT], batch_size)
    # The result depends on the order of the axes, so the order of the columns must not set it.
    planners.sort(key=lambda planner: (planner.trees[0].error, planner.sweeps.name))
    trees = allocate_evaluations([planner.trees for planner in planners], max_evaluations)
    axes = [planner.build_axis(tree) for planner, tree in zip(planners, trees, strict=True)]

    monotone = MonotonePredictor(
        predict, axes, output_format, parsed_directions.names, adapter.shape[1], batch_size
    )
    repaired = monotone._compute_values(adapter.select_rows(sample))
    monotone.mean_abs_change = _compute_mean_abs_change(original, repaired)
    return monotone


def _validate_budget(max_evaluations: int | None, feature_count: int) -> int:
    if feature_count > MAX_CONSTRAINED_FEATURES:
        raise ValueError(
            f"directions constrains {feature_count} features, past make_monotone's limit of "
            f"{MAX_CONSTRAINED_FEATURES}, since each at least doubles the cost of a prediction; "
            "constrain fewer, or fit cmtp2_ext.estimator.MonotoneRegressor or MonotoneClassifier, "
            "which are monotone by construction"
        )
    if max_evaluations is None:
        return 256 if feature_count <= 5 else 1024
    check_min_integer("max_evaluations", max_evaluations, 1)
    if not 2**feature_count <= max_evaluations <= MAX_EVALUATIONS:
        raise ValueError(
            f"max_evaluations must be from {2**feature_count} to {MAX_EVALUATIONS} for "
            f"{feature_count} constrained features, got {max_evaluations}"
        )
    return max_evaluations


def _build_standardizer(predictions: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Return a map to a few evenly spaced outputs, as standard scores among ``predictions``."""
    output_count = predictions.shape[1]
    outputs = np.linspace(0, output_count - 1, min(output_count, MAX_PLANNED_OUTPUTS)).astype(int)
    with np.errstate(all="ignore"):
        finite = np.ma.masked_invalid(predictions[:, outputs])
        centers = finite.mean(0).filled(0)
        deviations = abs(finite - centers).mean(0).filled(0)
    scales = np.where(deviations > 0, deviations, 1)

    @np.errstate(all="ignore")
    def standardize(values: np.ndarray) -> np.ndarray:
        scores = (values[:, outputs] - centers) / scales
        return scores.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)

    return standardize


@np.errstate(invalid="ignore", over="ignore")
def _compute_mean_abs_change(original: np.ndarray, repaired: np.ndarray) -> float:
    """Return the mean over the entries that ``predict`` defines. Equal infinities differ by 0."""
    changes = np.where(original == repaired, 0, abs(repaired - original))[~np.isnan(original)]
    return float(changes.sum() / max(len(changes), 1))
