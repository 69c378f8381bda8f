"""Scores from quantiles alone, so that one piece of code judges every method."""

import contextlib
import io
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from cmtp2_ext import audit

LEVELS = (np.arange(200) + 0.5) / 200
AUDITED_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
AUDITED_ROWS = 100
TOLERANCE = 1e-5  # of the prediction; a smaller move is rounding
LARGE = 0.01  # of the target's standard deviation

Predict = Callable[[pd.DataFrame, np.ndarray], np.ndarray]  # from rows and levels to quantiles


def compute_crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """Twice the pinball loss, averaged over rows and LEVELS."""
    error = y[:, None] - quantiles
    return float(2 * (error * (LEVELS - (error < 0))).mean())


def compute_coverage(quantiles: np.ndarray, y: np.ndarray) -> float:
    """The expected share of rows whose randomised PIT lies between 0.05 and 0.95."""
    low, high = (quantiles < y[:, None]).mean(1), (quantiles <= y[:, None]).mean(1)
    # Each level stands for a cell of the unit interval, so an untied PIT has that cell's width.
    low, high = low - 0.5 / len(LEVELS), high + 0.5 / len(LEVELS)
    return float(((high.clip(0.05, 0.95) - low.clip(0.05, 0.95)) / (high - low)).mean())


def extend_spans(x: pd.DataFrame, directions: Mapping[str, int]) -> dict[str, tuple[float, float]]:
    """Each constrained column's range and half of it again on both sides, but not past 0."""
    span = {}
    for name in filter(directions.get, directions):
        low, high = float(x[name].min()), float(x[name].max())
        half = (high - low) / 2
        span[name] = low - (half if low < 0 else min(half, low)), high + half
    return span


def measure_violations(
    predict: Predict, x: pd.DataFrame, directions: Mapping[str, int], span: dict | None, sd: float
) -> dict[str, float]:
    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bars would break the study's.
        report = audit(
            lambda rows: predict(rows, AUDITED_LEVELS),
            x[:AUDITED_ROWS],
            directions,
            span=span,
            values=16,
            tolerance=TOLERANCE,
        )
    assert not report.rows_unchecked
    moves, worst = report.to_frame(), report.worst.amount if report.worst else 0.0
    return {
        "affected": report.rows_affected,
        "large": moves.row[moves.amount > LARGE * sd].nunique() / report.rows,
        "worst": worst,
        "worst_sd": worst / sd,
    }
