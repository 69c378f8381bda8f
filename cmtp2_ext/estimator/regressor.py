"""The regressor: scikit-learn's interface to the monotone model."""

import math
import os
import warnings
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cmtp2_ext import metrics
from cmtp2_ext._data.directions import DirectionsLike
from cmtp2_ext._data.targets import Targets, read_per_row, read_targets
from cmtp2_ext.distributions.mixture import TransformedMixture
from cmtp2_ext.distributions.thresholds import UNBOUNDED
from cmtp2_ext.estimator import _fitting, _serialization
from cmtp2_ext.estimator._base import BaseMonotoneEstimator
from cmtp2_ext.metrics.arguments import read_levels
from cmtp2_ext.metrics.censoring import compute_censoring_weights
from cmtp2_ext.postprocessing import conformal

if TYPE_CHECKING:
    from cmtp2_ext.plotting.layout import Figure

Bounds = tuple[float | None, float | None]
SCORE_LEVEL_COUNT = 128  # for the mean of a time that is cut off
FAN_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)


class MonotoneRegressor(RegressorMixin, BaseMonotoneEstimator):
    """Predicts a whole distribution, of which no quantile ever moves against ``directions``.

    ``X`` is an array or a DataFrame ``[N, d]``. It needs no preprocessing: text, categories,
    booleans, dates and missing values all work.

    Args:
        directions: 1 (the target rises), -1 (it falls) or 0 (free) for each column, or a mapping
            from column name or index, which leaves the others free. ``None`` constrains nothing.
        bounds: The least and the greatest possible target, of which either may be ``None``.
        steps: The maximum number of training steps. ``None`` chooses by the number of rows.
        width: The units in each hidden layer. ``None`` chooses by the number of rows.
        device: Where to train. Predictions are made on the CPU, in float64.
        progress: Whether a fit that takes over five seconds shows a progress bar.
        random_state: A seed, as everywhere in scikit-learn.

    Attributes:
        outlier_indices_: The rows that ``fit`` left out, because their targets are far beyond
            the tail of all the others.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> model = MonotoneRegressor([1, 0], steps=50, random_state=0).fit(X, X.sum(1))
        >>> quantiles = model.predict_quantiles([[0, 0], [1, 0], [1e9, 0]], [0.1, 0.9])
        >>> quantiles.shape, bool((np.diff(quantiles, axis=0) > 0).all())
        ((3, 2), True)
    """

    _pickle_format = _serialization.RegressorFormat()
    _interval_calibration: dict[str, Any] | None = None  # the fields of an IntervalCalibration

    def __init__(
        self,
        directions: DirectionsLike = None,
        *,
        bounds: Bounds | None = None,
        steps: int | None = None,
        width: int | None = None,
        device: str | torch.device = "cpu",
        progress: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        super().__init__(
            directions,
            steps=steps,
            width=width,
            device=device,
            progress=progress,
            random_state=random_state,
        )
        self.bounds = bounds

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        event: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the model, and discard any calibration. If this raises, an earlier fit is kept.

        Args:
            X: The features, ``[N, d]``.
            y: The targets, ``[N]``.
            sample_weight: A weight of k gives the same fit as k copies of the row.
            event: False where ``y`` is censored: the true value is only known to be greater.
            groups: A label for each row's entity. Whole entities are held out, so that the spread
                is right for new ones.

        Returns:
            The estimator.

        Raises:
            ValueError: If a shape is wrong, ``y`` is constant, missing or outside ``bounds``, or
                ``directions`` names a column that is absent or unordered.

        Warns:
            UserWarning: If the data contradict a direction, or an outlier in ``y`` is left out.
        """
        encoder, x, targets, options = self._read_training_data(X, y, sample_weight, event, groups)
        options = options._replace(bounds=_check_bounds(self.bounds, targets))
        result = _fitting.fit_network(x, targets, options)

        outlier_indices = np.flatnonzero(targets.full_weight.numpy())[result.is_outlier]
        if len(outlier_indices):
            warnings.warn(
                f"y is {targets.y.numpy()[result.is_outlier][0]:g} in row {outlier_indices[0]}, "
                f"far beyond the tail of the other targets; fit left out {len(outlier_indices)} "
                "such row(s), which outlier_indices_ lists",
                stacklevel=2,
            )
        self._store_fit(
            encoder,
            result.network,
            result.contradicted_columns,
            outlier_indices_=outlier_indices,
            _interval_calibration=None,
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean, ``[N]``. With censoring, that of the time cut off at the last event."""
        return self.predict_distribution(X).mean.numpy()

    def predict_quantiles(self, X: Any, levels: ArrayLike = metrics.LEVELS) -> np.ndarray:
        """Return quantiles ``[N, Q]`` at ``levels`` in (0, 1); inf past the last event."""
        levels = np.array(levels, float, ndmin=1).tolist()
        with torch.inference_mode():  # It lowers the per-op overhead, which dominates for one row.
            output = self._compute_output(X)
            quantiles = np.empty((len(output), len(levels)))
            # The result can be larger than X, so it must not be copied whole.
            for start in range(0, len(output), _fitting.BLOCK_SIZE):
                rows = slice(start, start + _fitting.BLOCK_SIZE)
                distribution = self._network.head.distribution(output[rows])
                quantiles[rows] = metrics.quantiles(distribution, levels).numpy()
        return quantiles

    def predict_distribution(self, X: Any) -> TransformedMixture:
        """Return a torch distribution with one batch entry for each row."""
        output = self._compute_output(X)
        return self._network.head.distribution(output)

    def calibrate_intervals(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        event: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Give :meth:`predict_interval` a coverage guarantee, by split conformal prediction.

        The rows must be unseen by ``fit``, and exchangeable with the new rows. One call serves
        every coverage, and replaces an earlier call. No other prediction changes.

        Args:
            X: The features, ``[N, d]``. A coverage c needs at least c / (1 - c) rows.
            y: The targets, ``[N]``.
            sample_weight: The guarantee is then for the weighted fraction of new rows. Only the
                ratios matter: no new row may be heavier than the heaviest of these.
            event: False where ``y`` is censored. It is required if ``fit`` had censored rows. Each
                end then gets half of the error rate, which takes twice the rows, and the upper end
                is inf if more than that fraction of the rows is censored.
            groups: A label for each row's entity, so that the guarantee holds for new entities,
                of which none may be heavier than the heaviest of these.

        Returns:
            The estimator.

        Raises:
            ValueError: If a shape is wrong, ``y`` is missing or outside ``bounds``, or ``event``
                is required but not given.

        Example:
            >>> X, noise = np.random.default_rng(0).normal(size=(2, 400, 1))
            >>> y = (X + noise).ravel()
            >>> model = MonotoneRegressor([1], steps=20, random_state=0).fit(X[:200], y[:200])
            >>> model.calibrate_intervals(X[200:], y[200:]).predict_interval([[0]], 0.999)
            array([[-inf,  inf]])
        """
        output = self._compute_output(X)
        targets = read_targets(len(output), y, sample_weight, event, groups, allow_single_row=True)
        if event is None and self._network.head.grid.horizon.isfinite():
            raise ValueError(
                "fit had censored rows, but calibrate_intervals got no event; pass it, with true "
                "in every row if none is censored"
            )
        self._interval_calibration = conformal.fit_interval_calibration(
            self._network.head.distribution(output[targets.full_weight > 0]),
            targets.y,
            targets.weight,
            targets.event,
            targets.groups,
            _check_bounds(self.bounds, targets),
        )._asdict()
        return self

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return an interval for each row's target, of which both ends keep ``directions``.

        Before :meth:`calibrate_intervals`, it is the model's own central interval. Afterwards, it
        holds a new target with a probability of at least ``coverage``, however badly the model
        fits. That is a mean over new rows and calibration samples, not a guarantee for each row.
        With too few calibration rows, the interval is ``bounds``, and infinite at an open end.

        Args:
            X: The features, ``[N, d]``.
            coverage: In (0, 1). Point masses and counts can make the actual coverage greater.

        Returns:
            The lower and the upper ends, ``[N, 2]``. Both belong to the interval.

        Raises:
            ValueError: If ``coverage`` is out of range, or ``X`` lacks a column of ``fit``.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = MonotoneRegressor([1, 0], steps=20, random_state=0).fit(X, X.sum(1))
            >>> model.predict_interval([[0, 0], [1, 0], [2, 0]], 0.8).shape
            (3, 2)
        """
        rule = self._select_interval_rule(coverage)
        quantiles = torch.from_numpy(self.predict_quantiles(X, rule.levels))
        return rule.compute_ends(quantiles, self._network.head.grid.horizon).numpy()

    def plot_effects(
        self, X: Any, features: Any = None, *, levels: ArrayLike = FAN_LEVELS, ax: Any = None
    ) -> "Figure":
        """Draw the partial dependence of the quantiles and the mean on each feature.

        Each curve is the average over up to 100 rows of ``X``, with one feature replaced. A number
        or a date runs from its 1st to its 99th percentile in ``X``, with a mark at each decile. A
        category shows its 24 most frequent levels. A missing value is drawn apart.

        Args:
            X: The features, ``[N, d]``.
            features: The names or indices of up to 100 columns. ``None`` draws all.
            levels: Those of the quantiles, each in (0, 1).
            ax: matplotlib axes, one for each feature. ``None`` creates a figure.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If a feature is unknown, or ``ax`` has the wrong length.
            ImportError: If matplotlib is not installed.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = MonotoneRegressor([1, 0], steps=20, random_state=0).fit(X, X.sum(1))
            >>> [ax.get_xlabel() for ax in model.plot_effects(X).axes]
            ['x[0]', 'x[1]']
        """
        check_is_fitted(self)
        head, ascending = self._network.head, _read_levels(levels).unique()
        horizon = head.grid.horizon

        def compute_curves(output: Tensor) -> Tensor:
            distribution = head.distribution(output)
            quantiles = distribution.quantiles(ascending).minimum(horizon)
            return torch.cat([quantiles, distribution.mean[:, None]], 1)

        return self._plot_effects(
            X,
            features,
            ax,
            compute_curves,
            y_label="prediction, up to the last event" if horizon.isfinite() else "prediction",
            curve_labels=[*(f"{100 * p:g}% quantile" for p in ascending.tolist()), "mean"],
            quantile_count=len(ascending),
        )

    def export_onnx(
        self,
        path: str | os.PathLike[str],
        levels: ArrayLike = metrics.LEVELS,
        *,
        coverage: float | None = None,
    ) -> None:
        """Write one ONNX file that maps raw columns to the predictions, in float64.

        The file has an input ``[N]`` for each column, under its name: strings for text, with
        ``""`` for a missing value (``"nan"`` if ``""`` is a level), and else float64 with NaN. A
        date is in seconds since 1970, and a duration in seconds. After a fit on an array of
        numbers, the only input is ``X``, ``[N, d]``. A row for which :meth:`predict` would raise
        gives NaN.

        The outputs are ``mean``, ``[N]``, ``quantiles``, ``[N, Q]``, and optionally ``interval``,
        ``[N, 2]``. If a column has such a name, the output's gets a final underscore.

        Args:
            path: The file to write.
            levels: Those of the quantiles, each in (0, 1). The file's metadata lists them.
            coverage: Adds the result of :meth:`predict_interval` at this coverage.

        Raises:
            ValueError: If a level or ``coverage`` is out of range.
            ImportError: If onnx or onnxscript is not installed.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = MonotoneRegressor([1, 0], steps=20, random_state=0).fit(X, X.sum(1))
            >>> model.export_onnx("model.onnx", [0.1, 0.9])  # doctest: +SKIP
        """
        check_is_fitted(self)
        rule = None if coverage is None else self._select_interval_rule(coverage)
        chosen = _read_levels(levels).tolist()
        all_levels = torch.tensor([*chosen, *(rule.levels if rule else ())], dtype=torch.float64)

        def compute_outputs(network: Any, output: Tensor) -> dict[str, Tensor]:
            distribution = network.head.distribution(output)
            quantiles = distribution.quantiles(all_levels)
            outputs = {"mean": distribution.mean, "quantiles": quantiles[:, : len(chosen)]}
            if rule:
                outputs["interval"] = rule.compute_ends(
                    quantiles[:, -2:], distribution.grid.horizon
                )
            return outputs

        self._export_onnx(
            path, compute_outputs, levels=chosen, coverage=coverage and float(coverage)
        )

    def score(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        event: ArrayLike | None = None,
    ) -> float:
        """Return R² of the predicted means.

        Where ``event`` marks censored rows, it is R² of the time cut off at the end of follow-up.
        The rows in which that is known are weighted by their inverse chance of being followed.
        """
        distribution = self.predict_distribution(X)
        row_count = distribution.batch_shape[0]
        if sample_weight is None and event is None:  # A single row is legal, and gives NaN.
            return float(r2_score(read_per_row("y", y, row_count), distribution.mean))
        targets = read_targets(row_count, y, sample_weight, event)
        values, weight = targets.y, targets.weight
        if targets.event is None or targets.event.all():
            predicted = distribution.mean
        else:
            values, weight, cutoff = compute_censoring_weights(values, targets.event, weight)
            predicted = values.new_zeros(row_count)
            for levels in (torch.arange(0.5, SCORE_LEVEL_COUNT) / SCORE_LEVEL_COUNT).split(16):
                quantiles = metrics.quantiles(distribution, levels).minimum(cutoff)
                predicted += quantiles.sum(1) / SCORE_LEVEL_COUNT
        return float(r2_score(values, predicted[targets.full_weight > 0], sample_weight=weight))

    def _select_interval_rule(self, coverage: float) -> conformal.IntervalRule:
        fields = self._interval_calibration
        calibration = None if fields is None else conformal.IntervalCalibration(**fields)
        return conformal.select_interval_rule(coverage, calibration)


def _read_levels(levels: ArrayLike) -> Tensor:
    return read_levels(np.array(levels, float, ndmin=1).tolist(), torch.device("cpu"))


def _check_bounds(bounds: Bounds | None, targets: Targets) -> tuple[float, float]:
    if bounds is None:
        return UNBOUNDED
    try:
        ends = zip(bounds, UNBOUNDED, strict=True)
        low, high = (default if end is None else float(end) for end, default in ends)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise ValueError(
            f"bounds must be (low, high) with low < high, and None for an open end, got {bounds!r}"
        )
    if high < math.inf and targets.event is not None and not targets.event.all():
        raise ValueError(
            f"bounds={bounds!r} has an upper end, but event marks censored rows, and quantiles "
            "past the last event are unknown; pass None for the upper end"
        )
    if (y := targets.y).min() < low or y.max() > high:
        raise ValueError(
            f"y must lie within bounds={bounds!r}, but ranges from {y.min().item()!r} to "
            f"{y.max().item()!r}; widen bounds, or correct y"
        )
    return low, high
