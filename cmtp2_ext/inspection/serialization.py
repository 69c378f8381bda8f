"""The conversion of a report's values to strict JSON."""

import dataclasses
import datetime
import json
import math
from typing import Any

import numpy as np


def format_json(document: dict[str, Any]) -> str:
    return json.dumps(_convert_value(document), indent=2, allow_nan=False)


def _convert_value(value: Any) -> Any:
    """Return ``value`` in JSON's types. What has none becomes a string."""
    if isinstance(value, np.floating):
        value = float(value)
    elif isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # Null would pass a threshold in jq, and "Infinity" fails it.
    if value is None or isinstance(value, int | float | str):
        return value
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_convert_value(item) for item in value]
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
