"""What the regressor and the classifier share: reading ``X``, the fitted state and the pickle."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cmtp2_ext._data.directions import Directions, DirectionsLike
from cmtp2_ext._data.features import FeatureEncoder, Features
from cmtp2_ext._data.targets import Targets, read_targets
from cmtp2_ext._validation import check_min_integer
from cmtp2_ext.estimator import _fitting, _samples, _serialization

if TYPE_CHECKING:
    from cmtp2_ext.plotting.layout import Figure


class BaseMonotoneEstimator(BaseEstimator):
    """A column encoder and a monotone network. A subclass defines the targets and predictions."""

    _pickle_format: ClassVar[_serialization.PickleFormat]
    _encoder: FeatureEncoder
    _network: Any

    def __init__(
        self,
        directions: DirectionsLike = None,
        *,
        steps: int | None = None,
        width: int | None = None,
        device: str | torch.device = "cpu",
        progress: bool = True,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.directions = directions
        self.steps = steps
        self.width = width
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def _read_training_data(
        self, X: Any, y: Any, sample_weight: Any, event: Any, groups: Any
    ) -> tuple[FeatureEncoder, Tensor, Targets, _fitting.FitOptions]:
        """Validate the parameters and the arguments, and encode the rows of positive weight."""
        features = Features(X)
        directions = Directions(self.directions, data=features, all_free=True)
        targets = read_targets(features.shape[0], y, sample_weight, event, groups)
        weight = _samples.drop_negligible_weights(targets.full_weight.numpy())
        if np.count_nonzero(weight) < len(targets.y):
            targets = read_targets(features.shape[0], y, weight, event, groups)
        given = {"steps": self.steps, "width": self.width}
        overrides = {name: _check_count(name, n) for name, n in given.items() if n is not None}
        if "steps" in overrides:  # The whole schedule then stretches over them.
            overrides["first_cycle_steps"] = overrides["steps"]
        encoder, x = FeatureEncoder.fit_encode(features, directions, targets.full_weight)
        options = _fitting.FitOptions(
            directions.get_signs(x.shape[1]),
            encoder.categories,
            overrides,
            int(check_random_state(self.random_state).randint(2**31 - 1)),
            torch.device(self.device),
            self.progress,
        )
        return encoder, x, targets, options

    def _store_fit(
        self,
        encoder: FeatureEncoder,
        network: Any,
        contradicted_columns: Sequence[int],
        **attributes: Any,
    ) -> None:
        """Warn about contradicted directions, then replace the earlier fit and set ``attributes``.

        Call it last in ``fit``, so that an error or an interrupt keeps the earlier fit.
        """
        for column in contradicted_columns:
            warnings.warn(
                f"directions is {network.directions[column]} for {encoder.columns[column].label}, "
                "but y moves the opposite way along it in the training rows; the fit keeps the "
                "direction, so check its sign",
                stacklevel=3,
            )
        state = vars(self) | attributes
        state |= {"_network": network, "_encoder": encoder, "n_features_in_": len(encoder.columns)}
        state.pop("feature_names_in_", None)
        if encoder.feature_names is not None:
            state["feature_names_in_"] = encoder.feature_names
        self.__dict__ = state  # One assignment, which an interrupt cannot split.

    def _compute_output(self, X: Any) -> Tensor:
        """Return the input of the network's head for the rows of ``X``, in float64."""
        check_is_fitted(self)
        return _fitting.compute_output(self._network, self._encoder.encode(X, type(self).__name__))

    def _plot_effects(
        self,
        X: Any,
        features: Any,
        ax: Any,
        compute_curves: Callable[[Tensor], Tensor],
        **style: Any,
    ) -> "Figure":
        """Draw the partial dependence of ``compute_curves``, a function of the network's output."""
        from cmtp2_ext.estimator._effects import iter_effects, select_features
        from cmtp2_ext.plotting.effects import EffectStyle, plot_effects, read_axes

        def predict(x: Tensor) -> Tensor:
            return compute_curves(_fitting.compute_output(self._network, x))

        indices = select_features(features, self._encoder)
        axes = read_axes(ax, len(indices))
        effects = list(iter_effects(X, indices, self._encoder, predict, type(self).__name__))
        return plot_effects(effects, EffectStyle(**style), axes)

    def _export_onnx(
        self,
        path: str | os.PathLike[str],
        compute_outputs: Callable[[Any, Tensor], dict[str, Tensor]],
        **metadata: Any,
    ) -> None:
        """Export ``compute_outputs``, a function of a copy of the network and of its output."""
        from cmtp2_ext.estimator._onnx import export_estimator

        export_estimator(path, self._encoder, self._network, compute_outputs, metadata)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return self._pickle_format.to_plain_state(self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(self._pickle_format.from_plain_state(state, type(self).__name__))


def _check_count(name: str, value: Any) -> int:
    value = int(value) if isinstance(value, np.integer) else value
    check_min_integer(name, value, 1)
    return value
