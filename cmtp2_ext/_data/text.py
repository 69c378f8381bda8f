"""Detection of numbers and dates that were read as text, which would be encoded as categories."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cmtp2_ext._data.columns import Column, format_kinds

MAX_SAMPLE_SIZE = 1000  # distinct values
MAX_LABEL_COUNT = 10  # This many distinct values, such as "1", "2" and "3+", may be labels.
MIN_CODE_WIDTH = 4  # digits of a postcode

_NUMBER = re.compile(
    r"""[-+−(<>=~'"$€£¥₹\s]*
    (?:(?:\d{1,3}(?:[,.'’\s]\d{2,3})*[,.'’\s]\d{3}|\d+)(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?
    (?P<unit>\D{0,8})""",
    re.VERBOSE | re.IGNORECASE,
)
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"""(?:\d{{4}}[-/.]\d\d?[-/.]\d\d? | \d\d?[-/.]\d\d?[-/.]\d{{4}} | \d\d?[-/]\d\d?[-/]\d\d
    | \d{{4}}[-/](?:0[1-9]|1[0-2]) | \d{{4}}[-\s]?(?:Q[1-4]|W\d\d)
    | \d\d?:\d\d(?::\d\d(?:\.\d+)?)?
    | (?:[a-z]+,?\s)?(?:\d\d?[-\s]?{_MONTH}|{_MONTH}(?:\s\d\d?,?)?)[-\s]?(?:\d\d){{1,2}})
    (?:[T,\s].*)?""",
    re.VERBOSE | re.IGNORECASE,
)
_TO_NUMBERS = (
    "convert it, as with pd.to_numeric(column, errors='coerce') or "
    "column.cast(pl.Float64, strict=False), once any units and separators are removed"
)
_TO_DATES = "convert it, as with pd.to_datetime(column, format=...) or column.str.to_datetime(...)"


def check_text_is_categorical(column: Column) -> None:
    """Raise if most distinct values of a text column spell numbers or dates.

    Digits of one width or with leading zeros are codes, and a few integers are labels.
    """
    assert column.levels is not None
    if time_kinds := column.kinds - {"text", "intervals", "numbers"}:
        raise ValueError(
            f"{column.label} holds {format_kinds(time_kinds)}, and text such as "
            f"{get_text_example(column)!r}; replace the text with missing values"
        )
    texts = [str(level).strip() for level in column.levels if level is not None]
    sample = texts[:: len(texts) // MAX_SAMPLE_SIZE + 1]
    dates = list(filter(_DATE.fullmatch, sample))
    if len(dates) > max(len(sample) / 2, MAX_LABEL_COUNT):
        kind, noun, example, conversion = "dates", "date", dates[0], _TO_DATES
        unparsed = next((text for text in texts if not _DATE.fullmatch(text)), None)
    elif numbers := _find_measurements(sample, column):
        kind, noun, example, conversion = "numbers", "number", numbers[0], _TO_NUMBERS
        unparsed = next((text for text in texts if not _is_float(text)), None)
    else:
        return
    cause = "" if unparsed is None else f", and {unparsed!r} is not a {noun}"
    raise ValueError(
        f"{column.label} holds {kind} as text, such as {example!r}{cause}; {conversion}. If the "
        "values are labels, give the column a categorical dtype"
    )


def get_text_example(column: Column) -> str:
    """Return a text value of the column, preferably one that is not a number."""
    return min((level for level in column.levels or () if isinstance(level, str)), key=_is_float)


def _find_measurements(texts: Sequence[str], column: Column) -> list[str]:
    """Return the texts that are numbers in one unit, or none if they are few, codes or labels."""
    by_unit = defaultdict(list)
    for match in filter(None, map(_NUMBER.fullmatch, texts)):
        by_unit[match["unit"].strip(" )")].append(match[0])
    numbers = max(by_unit.values(), key=len, default=[])
    if len(numbers) <= len(texts) / 2:
        return []
    if any("." in text and _is_float(text) for text in numbers):
        return numbers
    if len(numbers) <= MAX_LABEL_COUNT:
        return []
    if all(map(str.isdigit, numbers)):
        if any(text.startswith("0") and text != "0" for text in numbers):
            return []
        if min(map(len, numbers)) == max(map(len, numbers)) >= MIN_CODE_WIDTH:
            # A placeholder explains why numbers are text, and as categories most would be lost.
            is_mostly_unique = (np.bincount(column.array) == 1).sum() > len(column.array) / 2
            has_placeholder = not all(any(map(str.isdigit, text)) for text in texts)
            return numbers if is_mostly_unique and has_placeholder else []
    return numbers


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
