"""Matching a column's values with the levels of a fitted category."""

import ast
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cmtp2_ext._data.columns import Scalar

_INTERVAL_EDGE = re.compile(r"(?<=\d)\.0(?=[,)\]])")
_BYTES_LITERAL = re.compile(r"""b(['"])(?:(?!\1)[ -\[\]-~]|\\[\\'tnr]|\\x[0-9a-f]{2})*\1""")


def match_levels(values: Sequence[Scalar], levels: Sequence[Scalar]) -> dict[int, list[int]]:
    """Map the index of each value that matches any level to those of its closest levels.

    A value matches an equal level; else the same value in another type; else the same text in
    another letter case or Unicode form, or with other white space or a final period.
    """
    matches: dict[int, list[int]] = {}
    for normalize in (lambda value: value, _normalize_type, normalize_text):
        if len(matches) == len(values) or not levels:
            break
        indices = defaultdict(list)
        for index, level in enumerate(levels):
            indices[normalize(level)].append(index)
        keys = enumerate(map(normalize, values))
        matches = {index: indices[key] for index, key in keys if key in indices} | matches
    return matches


def find_ambiguous(values: Sequence[Scalar], levels: Sequence[Scalar]) -> list[Scalar]:
    """Return the values that match several levels."""
    if len(set(map(normalize_text, levels))) == len(levels):
        return []
    return [values[i] for i, match in match_levels(values, levels).items() if len(match) > 1]


def _normalize_type(value: Scalar) -> str | None:
    if isinstance(value, float):
        # str of a float32 has the fewest digits that identify it, so 0.1 is "0.1" in either type.
        return str(int(value) if value.is_integer() else np.float32(value))
    if isinstance(value, str) and value.startswith(("(", "[", "b")):
        if _BYTES_LITERAL.fullmatch(value):  # as format 1 stores bytes
            return ast.literal_eval(value).decode(errors="backslashreplace")
        return value if value[0] == "b" else _INTERVAL_EDGE.sub("", value)
    return None if value is None else str(value)


def normalize_text(value: Scalar) -> str | None:
    text = _normalize_type(value)
    return text and unicodedata.normalize("NFKC", text).strip().removesuffix(".").casefold()
