"""The result of an audit along one feature."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cmtp2_ext._data.columns import Column
from cmtp2_ext.inspection.formatting import (
    format_percent,
    format_range,
    format_row_count,
    format_value,
)
from cmtp2_ext.inspection.outputs import Outputs

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Move:
    """The largest monotonicity violation of one row's prediction along one feature.

    Attributes:
        feature: The feature's name.
        row: A pandas index label, or else the row's position.
        values: Two values of the feature, the lesser first.
        predictions: The predictions at those values.
        output: Which prediction it is, such as "95% quantile".
        amount: The positive size of the violation, in the units of that output.
    """

    feature: str
    row: Hashable
    values: tuple[Any, Any]
    predictions: tuple[float, float]
    output: str
    amount: float

    def __str__(self) -> str:
        verb = "falls" if self.predictions[1] < self.predictions[0] else "rises"
        row, output, feature = map(format_value, (self.row, self.output, self.feature))
        return (
            f"in row {row}, {output} {verb} by {format_value(self.amount)} as {feature} goes from "
            f"{format_range(*self.values)}"
        )


class MoveArrays(NamedTuple):
    """The moves of n rows, as a structure of arrays."""

    row_indices: np.ndarray  # [n]
    ranks: np.ndarray  # [n, 2] among the feature's distinct values
    predictions: np.ndarray  # [n, 2]
    outputs: np.ndarray  # [n] indices
    severities: np.ndarray  # [n] amounts, scaled so that different outputs compare

    @classmethod
    def merge(cls, parts: list[Self]) -> Self:
        """Return each row's worst move, in the order of the parts."""
        vector, pairs = np.empty(0, np.int64), np.empty((0, 2), np.int64)
        empty = vector, pairs, pairs * 1.0, vector, vector * 1.0
        moves = cls(*map(np.concatenate, zip(empty, *parts, strict=True)))
        order = np.argsort(-moves.severities, kind="stable")
        indices = np.sort(order[np.unique(moves.row_indices[order], return_index=True)[1]])
        return cls(*(array[indices] for array in moves))

    @property
    def amounts(self) -> np.ndarray:
        return np.abs(self.predictions[:, 1] - self.predictions[:, 0])


class SweepCurve(NamedTuple):
    """The predictions at every point of one row's sweep."""

    row_index: int
    ranks: np.ndarray  # [V]
    predictions: np.ndarray  # [V, Q]


@dataclass(frozen=True, eq=False)
class FeatureAudit:
    """The monotonicity violations along one feature, as in an :class:`AuditReport`.

    Attributes:
        name: The feature's name.
        direction: 1 if the outcome should increase with it, and -1 if it should decrease.
        points: The number of points in each row's sweep.
        dense_sample: The row and point counts of the dense sweep, or ``None`` if there was none.
    """

    name: str
    direction: int
    points: int
    dense_sample: tuple[int, int] | None
    _labels: Any = field(repr=False)
    _distinct: Any = field(repr=False)
    _column: Column = field(repr=False)
    _outputs: Outputs = field(repr=False)
    _moves: MoveArrays = field(repr=False)
    _unchecked_rows: np.ndarray = field(repr=False)
    _curve: SweepCurve | None = field(repr=False)

    @property
    def rows_affected(self) -> float:
        """The fraction of the rows with a monotonicity violation."""
        return len(self._moves.row_indices) / len(self._labels)

    @property
    def unchecked(self) -> list[Hashable]:
        """The rows that could not be swept, or that got a NaN somewhere in their sweep."""
        return self._labels[self._unchecked_rows].tolist()

    @property
    def covered(self) -> tuple[Any, Any] | None:
        """The least and the greatest value swept, or ``None`` if nothing was."""
        return None if self._curve is None else tuple(self._distinct[[0, -1]].tolist())

    @property
    def worst(self) -> Move | None:
        """The largest monotonicity violation, or ``None``."""
        if not len(self._moves.row_indices):
            return None
        moves = self._moves
        index = int(moves.severities.argmax())
        return Move(
            self.name,
            self._get_label(moves.row_indices[index]),
            tuple(self._distinct[moves.ranks[index]].tolist()),
            tuple(moves.predictions[index].tolist()),
            self._outputs.names[moves.outputs[index]],
            float(moves.amounts[index]),
        )

    @property
    def _severity(self) -> float:
        return self._moves.severities.max(initial=0)

    @property
    def _verb(self) -> str:
        return "rise" if self.direction > 0 else "fall"

    def _get_label(self, row_index: int) -> Hashable:
        return self._labels[[row_index]].tolist()[0]

    def _format_cells(self) -> list[str]:
        cells = [format_value(self.name), self._verb]
        if self.covered is None:
            return [*cells, "not checked", "", "", "it has fewer than two values"]
        worst = self.worst
        move = [format_value(worst.amount), format_value(worst.row)] if worst else ["none", ""]
        covered = f"{format_range(*self.covered)}, {self.points} values a row"
        if self.dense_sample:
            covered += f" and {self.dense_sample[1]} in {format_row_count(self.dense_sample[0])}"
        if len(self._unchecked_rows):
            covered += f"; NaN in {format_row_count(len(self._unchecked_rows))}"
        return [*cells, format_percent(self.rows_affected), *move, covered]

    def _to_dict(self) -> dict[str, Any]:
        return {
            "direction": self.direction,
            "rows_affected": self.rows_affected,
            "rows_unchecked": len(self._unchecked_rows) / len(self._labels),
            "worst": self.worst,
            "covered": self.covered,
            "points": self.points,
            "dense_sample": self.dense_sample,
        }

    def _to_frame(self) -> "DataFrame":
        import pandas as pd

        moves = self._moves
        return pd.DataFrame(
            {
                "feature": self.name,
                "row": pd.Index(self._labels[moves.row_indices]).to_flat_index().array,
                "amount": moves.amounts,
                "from": self._distinct[moves.ranks[:, 0]],
                "to": self._distinct[moves.ranks[:, 1]],
                "prediction_from": moves.predictions[:, 0],
                "prediction_to": moves.predictions[:, 1],
                "output": np.array(self._outputs.names, object)[moves.outputs],
                "severity": moves.severities,
            }
        )
