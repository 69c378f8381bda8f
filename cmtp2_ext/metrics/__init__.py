"""Scores for predicted distributions, such as ``head.distribution(output)``.

``y``, ``event``, ``weight`` and ``by`` have one value for each row of the distribution's batch.
They may be tensors, arrays, lists, or pandas, polars or Arrow columns. A duration is read in
seconds. A single distribution stands for every row. Results have no gradient, and are float64
wherever the device has it. ``LEVELS``, the default for ``levels``, is 0.05, 0.10, ..., 0.95.
"""

from cmtp2_ext.metrics.arguments import LEVELS
from cmtp2_ext.metrics.calibration import calibration_error, quantiles, tail_coverage
from cmtp2_ext.metrics.crossing import crossing_between_rows, crossing_within_rows
from cmtp2_ext.metrics.scoring import brier, crps, nll

__all__ = [
    "LEVELS",
    "brier",
    "calibration_error",
    "crossing_between_rows",
    "crossing_within_rows",
    "crps",
    "nll",
    "quantiles",
    "tail_coverage",
]
