"""The parameters and the column encoding that all of the study's LightGBM peers share."""

import pandas as pd

BASE_PARAMETERS = {
    "min_data_in_leaf": 10,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "feature_fraction": 0.8,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


def infer_categories(x: pd.DataFrame) -> dict[str, pd.CategoricalDtype]:
    """Return a categorical dtype for each column that is not numeric."""
    strings = [c for c in x if not pd.api.types.is_numeric_dtype(x[c])]
    return {c: pd.CategoricalDtype(x[c].dropna().unique()) for c in strings}
