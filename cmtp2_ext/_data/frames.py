"""Recognition of DataFrames."""

from collections import Counter
from typing import Any

import narwhals.stable.v2 as nw
from narwhals.exceptions import DuplicateError


def to_frame(X: Any) -> nw.DataFrame[Any] | None:
    """Return a pandas, polars or Arrow frame wrapped by narwhals, and ``None`` for other types."""
    try:
        frame = nw.from_native(X, pass_through=True)
    except DuplicateError:
        name, count = Counter(getattr(X, "column_names", X.columns)).most_common(1)[0]
        raise ValueError(
            f"X must have distinct column names, but {count} columns are called {name!r}"
        ) from None
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"X must hold its rows, got a lazy {type(X).__name__}; pass X.collect()")
    return frame if isinstance(frame, nw.DataFrame) else None
