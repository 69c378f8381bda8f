"""The result of an audit over all features, and its text and DataFrame forms."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from cmtp2_ext.inspection.feature_audit import FeatureAudit, Move
from cmtp2_ext.inspection.formatting import format_percent, format_row_count
from cmtp2_ext.inspection.serialization import format_json

if TYPE_CHECKING:
    from pandas import DataFrame

    from cmtp2_ext.plotting.layout import Figure

MAX_PRINTED_FEATURES = 12


@dataclass(frozen=True, eq=False, repr=False)
class AuditReport:
    """The result of :func:`audit`.

    Attributes:
        rows: The number of rows in ``X``.
        features: A :class:`FeatureAudit` for each constrained feature, by name.
    """

    rows: int
    features: dict[str, FeatureAudit]

    @property
    def rows_affected(self) -> float:
        """The fraction of the rows with a monotonicity violation along any feature."""
        return self._compute_fraction([f._moves.row_indices for f in self.features.values()])

    @property
    def rows_unchecked(self) -> float:
        """The fraction of the rows that some feature could not sweep, or that got a NaN."""
        return self._compute_fraction([f._unchecked_rows for f in self.features.values()])

    @property
    def clean(self) -> bool:
        """Whether every row was checked along every feature, and none is affected."""
        return not self.rows_affected and not self.rows_unchecked

    @property
    def worst(self) -> Move | None:
        """The largest monotonicity violation along any feature, or ``None``."""
        return max(self.features.values(), key=lambda feature: feature._severity).worst

    def _compute_fraction(self, row_indices: list[np.ndarray]) -> float:
        return int(np.count_nonzero(np.bincount(np.concatenate(row_indices)))) / self.rows

    def __repr__(self) -> str:
        total, worst = format_row_count(self.rows), self.worst
        if worst:
            count = round(self.rows_affected * self.rows)
            percent = format_percent(self.rows_affected)
            lines = [
                f"Monotonicity violations in {count:,} of {total} ({percent}).",
                f"Worst: {worst}.",
            ]
        else:
            lines = [f"No monotonicity violation found in {total}, at the values covered below."]
        if unchecked_count := round(self.rows_unchecked * self.rows):
            lines.insert(0, f"INCOMPLETE: {unchecked_count:,} of {total} were not checked in full.")

        features = list(self.features.values())
        if len(features) > MAX_PRINTED_FEATURES:
            features.sort(key=lambda feature: (-feature._severity, -len(feature._unchecked_rows)))
        cells_by_line = [
            ["feature", "should", "rows affected", "max violation", "in row", "covered"]
        ]
        cells_by_line += [feature._format_cells() for feature in features[:MAX_PRINTED_FEATURES]]
        widths = [max(map(len, column)) for column in zip(*cells_by_line, strict=True)]
        lines += [
            "",
            *("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in cells_by_line),
        ]
        if omitted := features[MAX_PRINTED_FEATURES:]:
            affected = sum(feature.rows_affected > 0 for feature in omitted)
            lines.append(
                f"and {len(omitted)} more in .features, {affected} of them with smaller violations"
            )
        return "\n".join(lines)

    def to_frame(self) -> "DataFrame":
        """List the largest monotonicity violation of each affected row along each feature.

        Returns:
            A pandas DataFrame, with the largest move first.

        Raises:
            ImportError: If pandas is not installed.

        Example:
            >>> from cmtp2_ext import audit
            >>> audit(np.negative, np.array([[1.0], [3.0]]), [1]).to_frame()["amount"].tolist()
            [2.0, 2.0]
        """
        import pandas as pd

        features = list(self.features.values())
        affected = [feature for feature in features if feature.rows_affected] or features[:1]
        frames = [feature._to_frame() for feature in affected]
        if len({frame["from"].dtype for frame in frames}) > 1:  # so that none is converted
            frames = [frame.astype({"from": object, "to": object}) for frame in frames]
        frame = pd.concat(frames).sort_values("severity", ascending=False, kind="stable")
        return frame.drop(columns="severity").reset_index(drop=True)

    def to_json(self) -> str:
        """Return the report as strict JSON, with no NaN or infinite number.

        Returns:
            An object with ``clean``, ``rows``, ``rows_affected``, ``rows_unchecked``, ``worst`` and
            ``features``. The last maps each name to its ``direction``, ``rows_affected``,
            ``rows_unchecked``, ``worst``, ``covered``, ``points`` and ``dense_sample``. A ``worst``
            is null or has the fields of a :class:`Move`. A number that is not finite is the string
            "Infinity", "-Infinity" or "NaN", and a date is an ISO 8601 string.

        Example:
            >>> import json
            >>> from cmtp2_ext import audit
            >>> document = json.loads(audit(np.negative, np.array([[1.0], [3.0]]), [1]).to_json())
            >>> document["clean"], document["worst"]["values"], document["worst"]["amount"]
            (False, [1.0, 3.0], 2.0)
        """
        fields = "clean", "rows", "rows_affected", "rows_unchecked", "worst"
        features = {name: feature._to_dict() for name, feature in self.features.items()}
        return format_json({key: getattr(self, key) for key in fields} | {"features": features})

    def plot(self) -> "Figure":
        """Draw the sweep of each feature's worst row, with its violation in red.

        Returns:
            A new matplotlib figure, with one panel for each feature.

        Raises:
            ImportError: If matplotlib is not installed.

        Example:
            >>> from cmtp2_ext import audit
            >>> audit(np.negative, np.array([[1.0], [3.0]]), [1]).plot().axes[0].get_title()
            'row 0: violation of 2'
        """
        from cmtp2_ext.plotting.audit import plot_feature_audit
        from cmtp2_ext.plotting.layout import plot_panels

        return plot_panels(plot_feature_audit, self.features.values())
