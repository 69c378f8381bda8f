"""The monotone wrapper of a model: its calls, and its pickle."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from cmtp2_ext._data.adapters import ArrayAdapter, create_adapter
from cmtp2_ext.postprocessing.axis import Axis
from cmtp2_ext.postprocessing.bisection import Paths, find_paths, reduce_axis
from cmtp2_ext.postprocessing.outputs import OutputFormat

FORMAT = 1


class MonotonePredictor:
    """The result of :func:`make_monotone`. It pickles if the wrapped ``predict`` does.

    Attributes:
        mean_abs_change: The mean absolute difference from ``predict``, over its outputs and up to
            512 rows of ``X``, in the target's units.
    """

    def __init__(
        self,
        predict: Callable[[Any], Any],
        axes: list[Axis],
        output_format: OutputFormat,
        column_names: tuple[Hashable, ...] | None,
        column_count: int,
        batch_size: int,
    ) -> None:
        self._predict, self._axes, self._output_format = predict, axes, output_format
        self._column_names, self._column_count = column_names, column_count
        self._batch_size = batch_size
        self.mean_abs_change = math.nan

    @property
    def evaluations(self) -> int:
        """The maximum number of rows that ``predict`` gets for one row."""
        return math.prod(max(axis.depths) + 1 for axis in self._axes)

    @property
    def knots(self) -> dict[str, np.ndarray]:
        """The ascending values at which ``predict`` is evaluated, by the feature's name."""
        return {
            axis.name: axis.knots[:: 1 if axis.positions[0] <= axis.positions[-1] else -1].copy()
            for axis in sorted(self._axes, key=lambda axis: axis.column_index)
        }

    def __call__(self, X: Any) -> Any:
        """Return predictions that are monotone in every constrained feature.

        Args:
            X: The rows, ``[N, d]``, in a type that ``predict`` accepts. The columns of a DataFrame
                are selected by name. It is not changed.

        Returns:
            ``[N]`` or ``[N, Q]``: a tensor, a DataFrame or an array, as ``predict`` gives, in its
            floating-point dtype or else float64. A distribution gives a tensor of its quantiles.
            A result is NaN if ``predict`` gives NaN at any of the row's knots.

        Raises:
            TypeError: If a constrained column holds another kind of value than it did, or its dtype
                lacks a category.
            ValueError: If a column is missing, or a constrained one has an unknown category.

        Example:
            >>> from cmtp2_ext import make_monotone
            >>> monotone = make_monotone(lambda X: X[:, 0] ** 2, np.array([[1.0], [3.0]]), [1])
            >>> monotone(np.array([[-np.inf], [2.0], [3.0], [99.0]])).tolist()
            [1.0, 5.0, 9.0, 9.0]
        """
        adapter = self._select_columns(create_adapter(X))
        return self._output_format.restore(self._compute_values(adapter), adapter)

    def __repr__(self) -> str:
        counts = {name: len(knots) for name, knots in self.knots.items()}
        return (
            f"<MonotonePredictor: knot counts {counts}, evaluations={self.evaluations}, "
            f"mean_abs_change={self.mean_abs_change:.4g}>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return ``predict`` and plain data, which name no other class of this package."""
        return vars(self) | {
            "format": FORMAT,
            "_axes": [axis._asdict() for axis in self._axes],
            "_output_format": self._output_format._asdict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("format")) > FORMAT:
            raise ValueError(
                f"this MonotonePredictor is stored in format {version}, but this version of "
                f"cmtp2_ext reads up to format {FORMAT}; upgrade cmtp2_ext"
            )
        vars(self).update(state)
        self._axes = [Axis(**fields) for fields in state["_axes"]]
        self._output_format = OutputFormat(**state["_output_format"])

    def _select_columns(self, adapter: ArrayAdapter) -> ArrayAdapter:
        names, actual_names = self._column_names, adapter.columns
        if names is not None and actual_names is not None and names != actual_names:
            indices = {name: index for index, name in enumerate(actual_names)}
            if missing_names := [name for name in names if name not in indices]:
                raise ValueError(
                    f"X must have the columns that it had in make_monotone, but lacks "
                    f"{missing_names[:10]}"
                )
            return adapter.select_columns([indices[name] for name in names])
        if adapter.shape[1:] != (self._column_count,):
            raise ValueError(
                f"X must have shape [N, {self._column_count}], as in make_monotone, got "
                f"{list(adapter.shape)}"
            )
        return adapter

    @torch.no_grad()
    def _compute_values(self, adapter: ArrayAdapter) -> np.ndarray:
        """Return the monotone predictions as float64 ``[N, Q]``."""
        values = np.empty((len(adapter), math.prod(self._output_format.shape)))
        positions = [
            axis.compute_positions(adapter.read(adapter.get_series(axis.column_index), axis.name))
            for axis in self._axes
        ]
        step = max(self._batch_size // self.evaluations, 1)
        for start in range(0, len(adapter), step):
            row_indices = np.arange(start, min(start + step, len(adapter)))
            paths = [
                find_paths(axis_positions[row_indices], axis.depths)
                for axis, axis_positions in zip(self._axes, positions, strict=True)
            ]
            rows = adapter if len(adapter) <= step else adapter.select_rows(row_indices)
            batch = self._evaluate_paths(rows, paths)
            for axis_paths in paths:
                batch = reduce_axis(batch.reshape(*axis_paths.knot_indices.shape, -1), axis_paths)
            values[row_indices] = batch
        return values

    def _evaluate_paths(self, adapter: ArrayAdapter, paths: list[Paths]) -> np.ndarray:
        """Return the predictions on the product of each row's paths, ``[n, p1, ..., pc, Q]``."""
        is_visited = functools.reduce(
            lambda left, right: (left[:, :, None] & right[:, None]).reshape(len(left), -1),
            [axis_paths.is_visited for axis_paths in paths],
        )
        shape = len(adapter), *(axis_paths.knot_indices.shape[1] for axis_paths in paths)
        values = np.zeros((is_visited.size, math.prod(self._output_format.shape)))
        visited_indices = np.flatnonzero(is_visited)
        for offset in range(0, len(visited_indices), self._batch_size):
            indices = visited_indices[offset : offset + self._batch_size]
            rows, *levels = np.unravel_index(indices, shape)
            series_by_index = {
                axis.column_index: axis.build_series(adapter, rows, knot_indices[rows, level])
                for axis, (knot_indices, *_), level in zip(self._axes, paths, levels, strict=True)
            }
            result = self._predict(adapter.replace(rows, series_by_index))
            values[indices] = self._output_format.read(result, len(indices))
        return values.reshape(*shape, -1)
