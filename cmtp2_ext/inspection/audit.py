"""The audit: which rows have a monotonicity violation in a model, and by how much."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from cmtp2_ext._data.adapters import ArrayAdapter, create_adapter
from cmtp2_ext._data.directions import Directions, DirectionsLike, Span
from cmtp2_ext._data.sweeps import FeatureSweeps
from cmtp2_ext._validation import check_min_integer
from cmtp2_ext.inspection.predictions import Predictor
from cmtp2_ext.inspection.report import AuditReport
from cmtp2_ext.inspection.search import audit_feature

DEFAULT_SWEEP_SIZE = 32
SPAN_SUBDIVISIONS = 16


def audit(
    predict: Callable[[Any], Any],
    X: Any,
    directions: DirectionsLike,
    *,
    names: Iterable[Hashable] | None = None,
    span: Span | None = None,
    levels: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    values: int | None = None,
    tolerance: float | None = None,
    batch_size: int = 2**15,
) -> AuditReport:
    """Sweep each constrained feature through every row, and report the monotonicity violations.

    Args:
        predict: Maps rows of the same type as ``X`` to predictions, ``[N]`` or ``[N, Q]``, or to a
            torch distribution. Every output must move in the feature's direction.
        X: The rows, ``[N, d]``: a tensor, an array, a pandas or polars DataFrame, or an Arrow
            Table. It is not changed.
        directions: 1 (the outcome rises), -1 (it falls) or 0 (free) for each column, or a mapping
            from index or name, which leaves the others free.
        names: One for each column, unless ``X`` is a DataFrame.
        span: Maps a feature to ``(low, high)``, which is swept as well as the data's values.
        levels: The quantiles to follow, if ``predict`` gives a distribution. Its mean, and its
            CDF at point masses, are followed too.
        values: The number of points in a sweep, which point masses or a span can raise.
            ``None`` sweeps every distinct value, if that takes at most 2²⁰ predictions. Otherwise
            it sweeps 32, then a sample of rows densely, then all rows at the steps that failed.
        tolerance: A move up to this fraction of the two predictions' size is rounding. ``None``
            chooses it by their dtype: about 2e-6 for float32, and 1e-12 for float64. A
            distribution's quantile may also move by 6e-5 of the gap to the next one.
        batch_size: The maximum number of rows in one call of ``predict``.

    Returns:
        An :class:`AuditReport`.

    Raises:
        TypeError: If ``X`` has an unsupported type, or a constrained column has no order.
        ValueError: If ``directions`` or ``span`` does not match ``X``, or if ``predict`` is not
            deterministic or returns the wrong shape, a CDF or class probabilities.

    Example:
        >>> X = np.array([[1.0, 30], [2, 10], [3, 20]])
        >>> report = audit(lambda X: 5 * X[:, 0] + X[:, 1], X, [1, -1], names=["area", "age"])
        >>> report.rows_affected, report.worst.feature, report.worst.values, report.worst.amount
        (1.0, 'age', (10.0, 30.0), 20.0)
    """
    adapter, predictor = create_adapter(X), Predictor(predict, levels, tolerance)
    parsed_directions = Directions(directions, names, data=adapter)
    features = build_sweeps(adapter, parsed_directions, span, values)
    check_min_integer("batch_size", batch_size, 1)
    batch_size = adapter.limit_batch_size(batch_size)
    predictor.check_repeatable(features, batch_size)
    audits = [audit_feature(sweeps, predictor, batch_size, values is None) for sweeps in features]
    return AuditReport(len(adapter), {feature.name: feature for feature in audits})


def build_sweeps(
    adapter: ArrayAdapter, directions: Directions, span: Span | None, values: int | None = None
) -> list[FeatureSweeps]:
    """Return the sweeps of every constrained feature. An unordered column raises here."""
    spans = directions.validate_spans(span)
    sweep_size, subdivisions = (
        (DEFAULT_SWEEP_SIZE, SPAN_SUBDIVISIONS) if values is None else (values, 1)
    )
    check_min_integer("values", sweep_size, 2)
    if not len(adapter):
        raise ValueError(f"X must have at least one row, got shape {list(adapter.shape)}")
    return [
        FeatureSweeps(adapter, directions, index, sweep_size, spans.get(index), subdivisions)
        for index in directions.constrained
    ]
