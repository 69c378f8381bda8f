"""The formatting of the values in an audit's report."""


def format_value(value: object, digits: int = 4) -> str:
    """Return a number with at least ``digits`` digits, or other text cut to 28 characters."""
    if isinstance(value, float):
        omits_decimals = 10 ** (digits - 1) <= abs(value) < 1e15
        separator = "," if abs(value) >= 10_000 else ""  # A year has none.
        return f"{value:{separator}.0f}" if omits_decimals else f"{value:{separator}.{digits}g}"
    text = " ".join(str(value).removesuffix(" 00:00:00").split())
    return text if len(text) <= 28 else f"{text[:17]}...{text[-8:]}"


def format_range(low: object, high: object) -> str:
    """Return "low to high", with enough digits to distinguish the two."""
    digits = next((d for d in range(4, 18) if format_value(low, d) != format_value(high, d)), 4)
    return f"{format_value(low, digits)} to {format_value(high, digits)}"


def format_percent(fraction: float) -> str:
    return ">99.9%" if 0.999 < fraction < 1 else f"{100 * fraction:.3g}%"


def format_row_count(count: int) -> str:
    return f"{count:,} row" + "s" * (count != 1)
