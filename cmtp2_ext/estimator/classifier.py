"""The classifier: scikit-learn's interface to the monotone model of classes."""

import os
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cmtp2_ext.estimator import _classification, _serialization
from cmtp2_ext.estimator._base import BaseMonotoneEstimator
from cmtp2_ext.estimator._labels import read_labels
from cmtp2_ext.nn.classification import NominalNetwork, OrdinalNetwork

if TYPE_CHECKING:
    from cmtp2_ext.plotting.layout import Figure


def _is_binary(model: "MonotoneClassifier") -> bool:
    check_is_fitted(model)
    if (class_count := len(model.classes_)) > 2:
        raise AttributeError(
            f"decision_function needs two classes, but y had {class_count}; use predict_proba"
        )
    return True


class MonotoneClassifier(ClassifierMixin, BaseMonotoneEstimator):
    """Predicts class probabilities that never move against ``directions``.

    With two classes, a direction refers to the probability of ``classes_[1]``. More classes are
    ordinal, and it refers to P(y ≥ k) for every class k. An ordered category sets the order, also
    for two classes; other labels are ordered as they sort. scikit-learn's tools that encode the
    labels themselves, such as ``cross_val_predict`` and ``VotingClassifier``, drop a category's
    order, so give them its integer codes.

    ``X`` is an array or a DataFrame ``[N, d]``. It needs no preprocessing: text, categories,
    booleans, dates and missing values all work.

    Args:
        directions: 1 (the higher classes become more probable), -1 (less probable) or 0 (free) for
            each column, or a mapping from column name or index, which leaves the others free.
            ``None`` constrains nothing, and more than two classes then need no order.
        steps: The maximum number of training steps. ``None`` chooses by the number of rows.
        width: The units in each hidden layer. ``None`` chooses by the number of rows.
        device: Where to train. Predictions are made on the CPU, in float64.
        progress: Whether a fit that takes over five seconds shows a progress bar.
        random_state: A seed, as everywhere in scikit-learn.

    Attributes:
        classes_: The labels, sorted as scikit-learn's metrics expect them.
        ordered_classes_: The labels from the lowest class to the highest. It differs from
            ``classes_`` only if ``y`` is an ordered category.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> y = np.where(X.sum(1) > 0, "yes", "no")
        >>> model = MonotoneClassifier([1, 0], steps=50, random_state=0).fit(X, y)
        >>> probabilities = model.predict_proba([[-1, 0], [0, 0], [1, 0]])
        >>> model.classes_.tolist(), bool((np.diff(probabilities[:, 1]) > 0).all())
        (['no', 'yes'], True)
    """

    _pickle_format = _serialization.ClassifierFormat()
    classes_: np.ndarray
    ordered_classes_: np.ndarray
    _class_ranks: np.ndarray  # of classes_, as indices into ordered_classes_

    def fit(
        self,
        X: Any,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. If this raises or is interrupted, an earlier fit is kept.

        Args:
            X: The features, ``[N, d]``.
            y: The labels, ``[N]``: integers, booleans, text or categories, in up to 256 classes.
            sample_weight: A weight of k gives the same fit as k copies of the row.
            groups: A label for each row's entity. Whole entities are held out, so that the
                probabilities are calibrated for new ones.

        Returns:
            The estimator.

        Raises:
            ValueError: If a shape is wrong, ``y`` is constant, continuous or missing, or
                ``directions`` names a column that is absent or unordered. Also if a column has a
                direction, and ``y`` has more than two labels without an order.

        Warns:
            UserWarning: If the data contradict a direction.
        """
        labels = read_labels(y)
        encoder, x, targets, options = self._read_training_data(
            X, labels.ranks, sample_weight, None, groups
        )
        classes, indices = labels.select_classes(targets)
        is_constrained = any(options.directions)
        if is_constrained and len(classes) > 2 and not labels.has_order:
            raise ValueError(
                f"directions needs an order of the classes, but y has {len(classes)} labels "
                f"without one, such as {classes[:5].tolist()}; make y numbers or an ordered "
                "category, as with pd.Categorical(y, levels, ordered=True) or pl.Enum(levels)"
            )
        is_ordinal = is_constrained or len(classes) == 2 or labels.is_ordered_category
        network, contradicted_columns = _classification.fit_network(
            OrdinalNetwork if is_ordinal else NominalNetwork, x, indices, targets, options
        )
        ranks = classes.argsort()
        self._store_fit(
            encoder,
            network,
            contradicted_columns,
            classes_=classes[ranks],
            ordered_classes_=classes,
            _class_ranks=ranks,
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable label, ``[N]``. It keeps the directions too."""
        ranks = self._compute_probabilities(X).argmax(1)
        return self.ordered_classes_[ranks]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of ``classes_``, ``[N, K]``."""
        return self._compute_probabilities(X)[:, self._class_ranks]

    def predict_exceedance_proba(self, X: Any) -> np.ndarray:
        """Return P(y ≥ k) for each k in ``ordered_classes_[1:]``, ``[N, K - 1]``.

        Every column keeps the directions, so this is the method to pass to an audit.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> stars = 1 + np.digitize(X.sum(1), [-1, 0, 1])
            >>> model = MonotoneClassifier([1, 0], steps=50, random_state=0).fit(X, stars)
            >>> exceedance = model.predict_exceedance_proba([[0, 0], [1, 0]])
            >>> exceedance.shape, bool((exceedance[1] > exceedance[0]).all())
            ((2, 3), True)
        """
        output = self._compute_output(X)
        if isinstance(self._network, OrdinalNetwork):
            return self._network.compute_logits(output).sigmoid().numpy()
        probabilities = self._network.compute_probabilities(output)[:, 1:]
        return probabilities.flip(1).cumsum(1).flip(1).clamp_max(1).numpy()

    @available_if(_is_binary)
    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log-odds of ``classes_[1]``, ``[N]``. It exists after a fit to two classes."""
        output = self._compute_output(X)
        logits = self._network.compute_logits(output)[:, 0].numpy()
        return logits if self._class_ranks[1] else -logits

    def plot_effects(self, X: Any, features: Any = None, *, ax: Any = None) -> "Figure":
        """Draw the partial dependence of the class probabilities on each feature.

        Of two classes, it draws the one to which ``directions`` refers. The rows and the features'
        values are chosen as in :meth:`MonotoneRegressor.plot_effects`.

        Args:
            X: The features, ``[N, d]``.
            features: The names or indices of up to 100 columns. ``None`` draws all.
            ax: matplotlib axes, one for each feature. ``None`` creates a figure.

        Returns:
            The matplotlib figure.

        Raises:
            ValueError: If a feature is unknown, or ``ax`` has the wrong length.
            ImportError: If matplotlib is not installed.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = MonotoneClassifier([1, 0], steps=20, random_state=0).fit(X, X.sum(1) > 0)
            >>> model.plot_effects(X, 0).axes[0].get_ylabel()
            'probability of True'
        """
        check_is_fitted(self)
        start = int(len(self.classes_) == 2)
        labels = [str(label) for label in self.ordered_classes_[start:]]
        return self._plot_effects(
            X,
            features,
            ax,
            lambda output: self._network.compute_probabilities(output)[:, start:],
            y_label=f"probability of {labels[0]}" if start else "probability",
            curve_labels=labels,
        )

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write one ONNX file that maps raw columns to the class probabilities, in float64.

        The inputs are those of :meth:`MonotoneRegressor.export_onnx`. The output is
        ``probabilities``, ``[N, K]``, as from :meth:`predict_proba`.

        Args:
            path: The file to write. Its metadata lists ``classes_`` under ``classes``, as JSON.

        Raises:
            ImportError: If onnx or onnxscript is not installed.

        Example:
            >>> X = np.random.default_rng(0).normal(size=(200, 2))
            >>> model = MonotoneClassifier([1, 0], steps=20, random_state=0).fit(X, X.sum(1) > 0)
            >>> model.export_onnx("model.onnx")  # doctest: +SKIP
        """
        check_is_fitted(self)
        ranks = self._class_ranks.tolist()

        def compute_outputs(network: Any, output: Tensor) -> dict[str, Tensor]:
            return {"probabilities": network.compute_probabilities(output)[:, ranks]}

        self._export_onnx(path, compute_outputs, classes=self.classes_.tolist())

    def _compute_probabilities(self, X: Any) -> np.ndarray:
        """Return the probability of each of ``ordered_classes_``, ``[N, K]``."""
        output = self._compute_output(X)
        return self._network.compute_probabilities(output).numpy()
