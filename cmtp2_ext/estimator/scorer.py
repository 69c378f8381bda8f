"""The CRPS as a scorer for scikit-learn's model selection."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest

from cmtp2_ext import metrics
from cmtp2_ext.distributions.base import GridDistribution


class CRPSScorer:
    """Scores a regressor's predicted distributions by minus their mean CRPS, so greater is better.

    Pass ``scoring=crps_scorer`` to ``GridSearchCV`` or ``cross_validate``, alone or in a dictionary
    of scorers, or call it as ``crps_scorer(estimator, X, y)``. With scikit-learn's metadata routing
    enabled, it requests ``sample_weight`` and ``event``.

    Args:
        estimator: A fitted :class:`MonotoneRegressor`, or any nesting of pipelines, fitted searches
            and frozen estimators that ends in one.
        X: The features, ``[N, d]``.
        y: The targets, ``[N]``.
        sample_weight: The weight of each row.
        event: False where ``y`` is censored. It is required if ``fit`` had censored rows.

    Returns:
        Minus the result of :func:`cmtp2_ext.metrics.crps`, in the units of ``y``.

    Raises:
        TypeError: If the final estimator has no ``predict_distribution``.
        ValueError: If a per-row argument is invalid, or ``event`` is required but not given.

    Example:
        >>> import numpy as np
        >>> from sklearn.model_selection import cross_val_score
        >>> from cmtp2_ext.estimator import MonotoneRegressor
        >>> X = np.random.default_rng(0).normal(size=(100, 2))
        >>> model = MonotoneRegressor([1, 1], steps=20, random_state=0)
        >>> scores = cross_val_score(model, X, X.sum(1), scoring=crps_scorer, cv=2)
        >>> bool((scores < 0).all())
        True
    """

    def __call__(
        self,
        estimator: Any,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        event: ArrayLike | None = None,
    ) -> float:
        distribution = _predict_distribution(estimator, X)
        is_censored = (
            isinstance(distribution, GridDistribution) and distribution.grid.horizon.isfinite()
        )
        if is_censored and event is None:
            raise ValueError(
                "the estimator was fitted on censored rows, but crps_scorer got no event; pass it. "
                "In model selection, that needs sklearn.set_config(enable_metadata_routing=True) "
                "and estimator.set_fit_request(event=True)"
            )
        return -float(metrics.crps(distribution, y, event=event, weight=sample_weight))

    def __repr__(self) -> str:
        return "crps_scorer"

    def __reduce__(self) -> str:
        return "crps_scorer"  # A pickled search then stores only the public name.

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the scorer's request for ``sample_weight`` and ``event``."""
        request = MetadataRequest(owner=repr(self))
        for name in ("sample_weight", "event"):
            request.score.add_request(param=name, alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """Without metadata routing, a search calls this on each scorer in a dictionary."""
        return True


crps_scorer = CRPSScorer()


def _predict_distribution(estimator: Any, X: Any) -> Any:
    """Unwrap meta-estimators, which forward only scikit-learn's own prediction methods."""
    if isinstance(estimator, FrozenEstimator):
        return _predict_distribution(estimator.estimator, X)
    if isinstance(estimator, Pipeline):
        transformed = estimator[:-1].transform(X) if len(estimator) > 1 else X
        return _predict_distribution(estimator[-1], transformed)
    if hasattr(estimator, "best_estimator_"):
        return _predict_distribution(estimator.best_estimator_, X)
    if not hasattr(estimator, "predict_distribution"):
        raise TypeError(
            "crps_scorer needs an estimator with predict_distribution, such as MonotoneRegressor, "
            f"or a pipeline or a refitted search that ends in one, got {type(estimator).__name__}"
        )
    return estimator.predict_distribution(X)
