"""Partial dependence: the predictions along each feature, averaged over a sample of rows."""

import datetime
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._data.columns import EPOCH, Column, Scalar
from cmtp2_ext._data.directions import Directions
from cmtp2_ext._data.encoding import ColumnEncoder
from cmtp2_ext._data.features import FeatureEncoder, Features
from cmtp2_ext.inspection.formatting import format_value
from cmtp2_ext.plotting.effects import MISSING_LABEL, Effect, NumericAxis

MAX_FEATURE_COUNT = 100
MAX_ROW_COUNT = 100  # averaged at each value
VALUE_COUNT = 32  # at quantiles of a number, and as many in equal steps
MAX_LEVEL_COUNT = 24  # of a category: the most frequent
TRIMMED_FRACTION = 0.01  # of the rows at each end, so that an outlier does not set the axis
OTHER_LABEL = "(other)"  # the levels that fit did not keep, which share one prediction


def select_features(features: Any, encoder: FeatureEncoder) -> list[int]:
    """Return the index of each name or index in ``features``. ``None`` selects all."""
    if features is None:
        indices = list(range(len(encoder.columns)))
    else:
        is_single = isinstance(features, str) or not isinstance(features, Iterable)
        keys: Iterable[Hashable] = [features] if is_single else features
        parser = Directions([0] * len(encoder.columns), encoder.names, all_free=True)
        indices = [index for key in keys for index in parser.resolve_keys("features", {key: 0})]
    if not 0 < len(indices) <= MAX_FEATURE_COUNT:
        raise ValueError(
            f"features must select 1 to {MAX_FEATURE_COUNT} columns, got {len(indices)}; pass a "
            "list of names or indices"
        )
    return indices


def iter_effects(
    X: Any,
    indices: list[int],
    encoder: FeatureEncoder,
    predict: Callable[[Tensor], Tensor],
    estimator_name: str,
) -> Iterator[Effect]:
    """Yield each feature's effect on ``predict``, which maps encoded rows to ``[N, K]``."""
    x, features = encoder.encode(X, estimator_name), Features(X)
    x = x[np.random.default_rng(0).choice(len(x), min(len(x), MAX_ROW_COUNT), replace=False)]
    keys = features.columns and (encoder.names or features.columns)
    for index in indices:
        column_encoder = encoder.columns[index]
        column = features.read_column(keys[index] if keys else index, column_encoder.label)
        select_values = _select_numbers if column_encoder.levels is None else _select_levels
        encoded, axis = select_values(column, column_encoder)
        points = x.repeat(len(encoded), 1, 1)
        points[..., index] = torch.from_numpy(encoded)[:, None]
        curves = predict(points.flatten(0, 1)).unflatten(0, points.shape[:2]).mean(1)
        name = f"x[{index}]" if encoder.names is None else str(encoder.names[index])
        yield Effect(name, axis, curves.numpy())


def _select_numbers(
    column: Column, encoder: ColumnEncoder
) -> tuple[np.ndarray, NumericAxis | list[str]]:
    """Return encoded values in ascending order, then a missing one if there is any."""
    numbers = column.to_numbers() if encoder.kinds != [] else np.full(1, np.nan)
    present = numbers[~np.isnan(numbers)]
    values, deciles = np.unique(present), np.empty(0)
    if len(values) > VALUE_COUNT:
        levels = np.linspace(TRIMMED_FRACTION, 1 - TRIMMED_FRACTION, VALUE_COUNT)
        quantiles = np.quantile(present, levels, method="nearest")
        low, high = quantiles[[0, -1]] if np.ptp(quantiles) else values[[0, -1]]
        values = np.union1d(quantiles, np.linspace(low, high, VALUE_COUNT))
        deciles = np.quantile(present, np.arange(1, 10) / 10).clip(low, high)
    missing = [np.nan] * (len(present) < len(numbers))
    encoded = encoder.encode(column._replace(array=np.r_[values, missing], levels=None))
    if len(values) > 2:
        return encoded, NumericAxis(values, column.kinds, deciles)
    # A line between two values would suggest that there are others.
    labels = values.astype(bool if column.array.dtype == bool else float).tolist()
    return encoded, [_format_level(value, column) for value in labels + [None] * len(missing)]


def _select_levels(column: Column, encoder: ColumnEncoder) -> tuple[np.ndarray, list[str]]:
    """Return the codes of the most frequent levels, in ascending order, and their labels."""
    levels, (values, indices) = encoder.levels or [], column.factorize()
    codes = encoder.encode(column)
    is_missing = np.array([value is None for value in values])[indices]
    counts = np.bincount(codes[~np.isnan(codes) & ~is_missing].astype(np.int64))
    frequent = np.argsort(-counts, stable=True)[: min(np.count_nonzero(counts), MAX_LEVEL_COUNT)]
    encoded: list[Any] = sorted(frequent.tolist())
    if not encoder.ordered:
        encoded.sort(key=lambda code: (isinstance(levels[code], str), levels[code]))
    labels = [_format_level(levels[code], column) for code in encoded]
    for mask, label in ((np.isnan(codes) & ~is_missing, OTHER_LABEL), (is_missing, MISSING_LABEL)):
        if mask.any():
            encoded.append(codes[mask.argmax()])
            labels.append(label)
    return np.array(encoded, float), labels


def _format_level(level: Scalar, column: Column) -> str:
    if level is None:
        return MISSING_LABEL
    if isinstance(level, str) or column.kinds & {"numbers", "text"}:
        return format_value(level)
    offset = datetime.timedelta(seconds=level)
    if column.kinds & {"durations", "times of day"}:
        return format_value(offset)
    zone = datetime.UTC if "dates with a time zone" in column.kinds else None
    return format_value((EPOCH + offset).replace(tzinfo=zone))
