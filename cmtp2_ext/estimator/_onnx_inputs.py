"""The inputs of an exported model: one for each raw column, and the lookup of its levels.

torch has no strings, so this part of the graph is written in ONNX's own operators.
"""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from cmtp2_ext._data.columns import MAX_EXACT_INTEGER, Scalar, format_kinds
from cmtp2_ext._data.encoding import ColumnEncoder
from cmtp2_ext._data.features import FeatureEncoder
from cmtp2_ext._data.levels import match_levels, normalize_text
from cmtp2_ext.estimator._onnx_graph import ROW_AXIS

# ONNX has no missing string. onnxruntime's Python API passes None and NaN as their str().
MISSING_TEXTS = ("", "nan", "None", "<NA>")
INVALID = math.inf  # the code of a value for which predict raises
MAX_PATTERN_LENGTH = 200  # A longer level matches only exactly, since RE2 limits a pattern's size.
WHITESPACE_PATTERN = r"[\s\v\pZ]*"


class InputGraph:
    """ONNX nodes that map the raw columns to ``output``, numbers and codes of shape ``[N, d]``.

    Args:
        encoder: The fitted columns.
        prefix: Starts the name of every value that is not an input.
    """

    def __init__(self, encoder: FeatureEncoder, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        columns = encoder.columns
        if encoder.names is None and all(column.levels is None for column in columns):
            shape = ROW_AXIS, len(columns)
            self.inputs.append(helper.make_tensor_value_info("X", TensorProto.DOUBLE, shape))
            self.output = "X"
            return
        names = encoder.names or [""] * len(columns)
        axis = self._add_constant(np.array([1]))
        parts = [
            self._add_node("Unsqueeze", self._add_column(str(name) or f"x{index}", column), axis)
            for index, (name, column) in enumerate(zip(names, columns, strict=True))
        ]
        self.output = self._add_node("Concat", *parts, axis=1)

    def _add_column(self, name: str, column: ColumnEncoder) -> str:
        is_text = _is_text(column)
        dtype = TensorProto.STRING if is_text else TensorProto.DOUBLE
        self.inputs.append(
            helper.make_tensor_value_info(name, dtype, [ROW_AXIS], _describe_input(column))
        )
        if column.levels is None:
            return name
        unseen = INVALID if column.ordered else math.nan
        missing = column.levels.index(None) if None in column.levels else math.nan
        add_lookup = self._add_text_lookup if is_text else self._add_number_lookup
        return add_lookup(name, column.levels, missing, unseen)

    def _add_text_lookup(
        self, name: str, levels: Sequence[Scalar], missing: float, unseen: float
    ) -> str:
        """Match a level exactly, or else in another letter case or with other white space.

        One pattern for each bit of the code keeps the pattern count logarithmic in the levels.
        """
        texts = [str(level) for level in levels if level is not None]
        exact = dict.fromkeys(MISSING_TEXTS, missing)
        exact |= _match_codes([*texts, *filter(None, MISSING_TEXTS)], levels)
        spellings: dict[str | None, set[str]] = defaultdict(set)
        codes_by_key = defaultdict(list)
        for code, level in enumerate(levels):
            if level is not None and len(str(level)) <= MAX_PATTERN_LENGTH:
                spellings[normalize_text(level)] |= _list_spellings(str(level))
                codes_by_key[normalize_text(level)].append(code)
        codes = [group[0] if len(group) == 1 else INVALID for group in codes_by_key.values()]

        index = self._add_constant(np.array(0))  # 0 is no match
        for bit in range(len(spellings).bit_length()):
            alternatives = "|".join(
                _escape_pattern(text)
                for number, group in enumerate(spellings.values(), 1)
                if number >> bit & 1
                for text in sorted(group)
            )
            pattern = rf"(?i){WHITESPACE_PATTERN}(?:{alternatives})\.?{WHITESPACE_PATTERN}"
            is_match = self._add_node("RegexFullMatch", name, pattern=pattern)
            flag = self._add_node("Cast", is_match, to=TensorProto.INT64)
            term = self._add_node("Mul", flag, self._add_constant(np.array(1 << bit)))
            index = self._add_node("Add", index, term)
        table = np.full(1 << len(spellings).bit_length(), INVALID)
        table[: len(codes) + 1] = unseen, *codes
        fallback = self._add_node("Gather", self._add_constant(table), index)
        return self._add_lookup(name, np.array(list(exact), object), [*exact.values()], fallback)

    def _add_number_lookup(
        self, name: str, levels: Sequence[Scalar], missing: float, unseen: float
    ) -> str:
        """Match a level exactly, or else rounded to float32."""
        numbers = [float(level) for level in levels if level is not None]
        rounded = [float(np.float32(number)) for number in numbers if not number.is_integer()]
        codes = _match_codes(numbers + rounded, levels)
        defaults = (self._add_constant(np.array(code, float)) for code in (missing, unseen))
        fallback = self._add_node("Where", self._add_node("IsNaN", name), *defaults)
        return self._add_lookup(name, np.array(list(codes), float), [*codes.values()], fallback)

    def _add_lookup(self, name: str, keys: np.ndarray, codes: list[float], fallback: str) -> str:
        """Return each value's code if it is among ``keys``, and else its entry of ``fallback``."""
        if not codes:
            return fallback
        result = self._add_node(
            "LabelEncoder",
            name,
            domain="ai.onnx.ml",
            keys_tensor=numpy_helper.from_array(keys),
            values_tensor=numpy_helper.from_array(np.array(codes, float)),
            default_tensor=numpy_helper.from_array(np.array([-1.0])),
        )
        is_absent = self._add_node("Less", result, self._add_constant(np.array(0.0)))
        return self._add_node("Where", is_absent, fallback, result)

    def _add_constant(self, value: np.ndarray) -> str:
        return self._add_node("Constant", value=numpy_helper.from_array(value))

    def _add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output


def _match_codes(values: list[Any], levels: Sequence[Scalar]) -> dict[Any, float]:
    """Return the code that ``predict`` gives to each value that matches a level."""
    matches = sorted(match_levels(values, levels).items())
    return {values[index]: codes[0] if len(codes) == 1 else INVALID for index, codes in matches}


def _list_spellings(text: str) -> set[str]:
    """Return a level's Unicode forms, and an interval with its edges as integers and as floats."""
    key, stripped = normalize_text(text) or "", text.strip().removesuffix(".")
    float_edges = re.sub(r"(?<![\d.])\d+(?=[,)\]])", r"\g<0>.0", key)
    forms = {unicodedata.normalize(form, stripped) for form in ("NFC", "NFD")}
    return {key, stripped, *forms, *([float_edges] if normalize_text(float_edges) == key else [])}


def _is_text(column: ColumnEncoder) -> bool:
    """Return whether the column's input is strings: text, or integers too long for float64."""
    if column.levels is None:
        return False
    has_text = {"text", "intervals"} & set(column.kinds or ())
    if has_text or (column.kinds is None and not column.levels):  # Format 1 has no kinds.
        return True
    return any(
        isinstance(level, str) or (isinstance(level, int) and abs(level) > MAX_EXACT_INTEGER)
        for level in column.levels
    )


def _describe_input(column: ColumnEncoder) -> str:
    if _is_text(column):
        return f"text; {MISSING_TEXTS['' in (column.levels or ())]!r} is a missing value"
    kinds = format_kinds(column.kinds or ["numbers"])
    unit = "" if kinds == "numbers" else ", in seconds"
    origin = " since 1970-01-01 00:00" if "dates" in kinds else ""
    return f"{kinds}{unit}{origin}; NaN is a missing value"


def _escape_pattern(text: str) -> str:
    """Return an RE2 pattern for a literal. ``re.escape`` follows Python's syntax."""
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)
