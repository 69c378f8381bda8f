import datetime
import decimal
import math
import operator
import pickle
import pickletools
import tracemalloc
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as td

from cmtp2_ext import MonotonePredictor, audit, make_monotone

DATA = Path(__file__).parents[1] / "data"
GRADES = ["poor", "fair", "good", "excellent"]


def make_rows(row_count=60, column_count=3, value_count=12):
    return np.random.default_rng(0).integers(value_count, size=(row_count, column_count)) / 4


def hash_rows(X):
    """Return an unrelated number in [0, 1) for each distinct row."""
    state = np.zeros(len(X), np.uint64)
    for bits in np.nan_to_num(X, nan=-7).T.copy().view(np.uint64):
        state = (state ^ bits ^ (bits >> 40) ^ (state >> 29)) * np.uint64(0x9E3779B97F4A7C15)
    return (state >> 11) / 2.0**53


def oscillate(X):
    return np.sin(7 * np.nansum(X, 1)) + np.nan_to_num(X[:, 0] * X[:, -1])


FUNCTIONS = {
    "oscillating": oscillate,
    "discontinuous": lambda X: np.nansum(np.floor(3 * X) % 3, 1) + np.nansum(X, 1) / 3,
    "hash": hash_rows,
    "rounding noise": lambda X: 1 / 3 + hash_rows(X) * 1e-15,
    "subnormal": lambda X: oscillate(X) * 1e-315,
    "huge": lambda X: (2 * hash_rows(X) - 1) * 1.7e308,
    "infinite": lambda X: np.select(
        [hash_rows(X) < 0.1, hash_rows(X) > 0.9], [-math.inf, math.inf], oscillate(X)
    ),
    "nan": lambda X: np.where(hash_rows(X) < 0.02, math.nan, oscillate(X)),
    "float32": lambda X: oscillate(X).astype(np.float32),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@settings(max_examples=5)
@given(
    directions=st.lists(st.sampled_from([1, -1]), min_size=1, max_size=3),
    max_evaluations=st.sampled_from([8, 20, None]),
    values=st.lists(st.floats(allow_nan=False) | st.floats(0, 3), max_size=6),
)
def test_result_is_exactly_monotone(name, directions, max_evaluations, values):
    X = make_rows(30, len(directions) + 1, 9)
    X[::7, 0], X[1, 0] = math.nan, math.inf
    with np.errstate(all="ignore"):
        monotone = make_monotone(
            FUNCTIONS[name], X, [*directions, 0], max_evaluations=max_evaluations
        )
    sweep = np.r_[values, np.arange(17) / 8, -math.inf, math.inf]
    sweep = np.unique([sweep, np.nextafter(sweep, -9), np.nextafter(sweep, 9), sweep + 1e-6])
    rows = X[:6] + np.linspace(-0.1, 0.1, 6)[:, None]
    for index, direction in enumerate(directions):
        points = rows.repeat(len(sweep), 0)
        points[:, index] = np.tile(sweep, len(rows))
        curves = direction * monotone(points).reshape(len(rows), -1)
        assert not (curves < np.fmax.accumulate(curves, 1)).any()
        assert name == "nan" or not np.isnan(curves).any()


def test_ordered_outputs_stay_ordered():
    def predict(X):
        gaps = np.stack([oscillate(X), hash_rows(X) * 1e-15, hash_rows(X + 1), 0 * X[:, 0]], 1)
        return gaps.cumsum(1)

    monotone = make_monotone(predict, make_rows(), [1, -1, 0])
    result = monotone(np.random.default_rng(1).uniform(-1, 4, (2000, 3)))
    assert result.shape == (2000, 4) and (np.diff(result) >= 0).all()


def test_result_does_not_depend_on_the_batch():
    X, sizes = make_rows(20), []

    def predict(rows):
        sizes.append(len(rows))
        return hash_rows(rows)

    expected = make_monotone(predict, X, [1, -1, 0])(X + 0.1)
    sizes.clear()
    monotone = make_monotone(predict, X, [1, -1, 0], batch_size=5)
    assert (monotone(X + 0.1) == expected).all() and max(sizes) == 5
    assert [monotone(row[None] + 0.1).item() for row in X] == expected.tolist()


def test_monotone_model_is_unchanged_on_discrete_features():
    def predict(X):
        return np.maximum(X[:, 0], 3 - X[:, 1]) * (1 + X[:, 2]) + np.sqrt(X[:, 0] * X[:, 2])

    X = make_rows(200)
    monotone = make_monotone(predict, X, [1, -1, 0])
    assert (monotone(X) == predict(X)).all() and monotone.mean_abs_change == 0


def test_steep_effects_of_five_features_are_followed():
    def predict(X):
        return ((X > 0.5) + 3 * (X > 2.25) + X**3 / 50).sum(1)

    X = make_rows(100, 5)
    monotone = make_monotone(predict, X, [1] * 5, max_evaluations=32)
    assert monotone.evaluations == 32 and monotone.mean_abs_change < 1e-4


def test_tails_of_a_continuous_feature_are_followed():
    X = np.random.default_rng(0).lognormal(size=(20_000, 1))
    monotone = make_monotone(np.log, X, [1], max_evaluations=2)
    assert abs(monotone(X) - np.log(X)).max() < 0.02


def test_budget_goes_to_the_feature_that_needs_it():
    X = make_rows(200)
    monotone = make_monotone(
        lambda X: X[:, 0] + (X[:, 1] > X[:, 2]), X, [1, 1, 0], max_evaluations=8
    )
    assert [len(knots) for knots in monotone.knots.values()] == [3, 12]


def test_dip_at_the_median_does_not_clamp_the_other_rows():
    X = np.arange(31.0)[:, None]
    monotone = make_monotone(lambda X: np.where(X[:, 0] == 15, -50, X[:, 0]), X, [1])
    changes = abs(monotone(X) - X[:, 0])
    assert changes[:15].max() < 10 and changes[16:].max() < 1e-3


def test_nan_prediction_affects_only_its_own_rows():
    X = np.arange(31.0)[:, None]
    monotone = make_monotone(lambda X: np.where(X[:, 0] == 15, math.nan, X[:, 0]), X, [1])
    np.testing.assert_allclose(np.delete(monotone(X), 15), np.delete(X, 15), atol=1e-3)


def test_mean_abs_change_is_measured_on_x():
    X = make_rows()
    monotone = make_monotone(oscillate, X, {0: 1})
    assert monotone.mean_abs_change == pytest.approx(abs(monotone(X) - oscillate(X)).mean())
    assert monotone.mean_abs_change > 0.1 and "x[0]" in repr(monotone)


def test_span_extends_the_range_that_is_followed():
    X, points = make_rows(), np.array([[-5.0, 0, 0], [8, 0, 0], [20, 0, 0]])
    for span, expected in ((None, [0, -2.75, -2.75]), ({0: (-10, 10)}, [5, -8, -10])):
        monotone = make_monotone(lambda X: -X[:, 0], X, [-1, 0, 0], span=span)
        np.testing.assert_allclose(monotone(points), expected, atol=1e-4)
        assert (np.diff(monotone.knots["x[0]"]) > 0).all()


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_span_of_an_integer_column_gives_integer_knots(create_frame):
    X = create_frame({"x": [1, 2, 3]})
    monotone = make_monotone(lambda rows: np.square(rows["x"]), X, [1], span={"x": (0, 6)})
    assert monotone.knots["x"].dtype == np.int64
    assert monotone(create_frame({"x": [0, 5, 9]})).tolist() == [0, 25, 36]


def test_missing_value_reaches_predict():
    def predict(X):
        return np.nan_to_num(X[:, 0], nan=100) + X[:, 1]

    monotone = make_monotone(predict, make_rows(), [1, 1, 0])
    assert monotone(np.array([[math.nan, 1, 0], [1, 1, 0]])).tolist() == [101, 2]
    assert monotone(np.array([[math.nan, 1, 0]])).tolist() == [101]
    masked = np.ma.masked_array([[5.0, 1, 0], [1, 1, 0]], [[1, 0, 0], [0, 0, 0]])
    monotone = make_monotone(lambda X: predict(np.ma.filled(X, math.nan)), make_rows(), [1, 1, 0])
    assert monotone(masked).tolist() == [101, 2]


def test_each_row_keeps_its_own_kind_of_missing_value():
    X = pl.DataFrame({"x": [1.0, None, math.nan, 2]})
    monotone = make_monotone(lambda rows: rows["x"].fill_nan(7).fill_null(9), X, [1])
    assert monotone(X).tolist() == [1, 9, 7, 2]
    monotone = make_monotone(lambda rows: rows.x.fillna(-1), pd.DataFrame({"x": [0, 999]}), [1])
    assert monotone(pd.DataFrame({"x": [0, None]}, dtype="Int8")).tolist() == [0, -1]


def test_lightgbm_quantiles_pass_the_audit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(make_rows(400, 2, 20), columns=["a", "b"])
    X["kind"] = pd.Categorical(rng.choice(list("xyz"), len(X)))
    y = X.a - X.b + (X.kind == "x") + rng.normal(size=len(X))
    options = {"objective": "quantile", "alpha": 0.9, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(options, lightgbm.Dataset(X, y), num_boost_round=20)

    def predict(rows):
        return booster.predict(rows, num_threads=1)

    directions = {"a": 1, "b": -1}
    monotone = make_monotone(predict, X, directions)
    assert audit(predict, X[:30], directions).rows_affected > 0.3
    assert audit(monotone, X[:30], directions, tolerance=0).clean
    assert monotone.mean_abs_change < 0.05 * predict(X).std()


DAYS = [datetime.datetime(2020, 1, day) for day in (1, 2, 4, 9)]
ZONED_DAYS = [day.replace(tzinfo=datetime.UTC) for day in DAYS]
DECIMALS = [decimal.Decimal(text) for text in ("0.10", "0.25", "1.00", "7.50")]
COLUMNS = {
    "pandas Int8": pd.Series([1, 2, 5, 9, None], dtype="Int8"),
    "pandas float32": pd.Series([0.1, 0.2, 0.5, 0.9, None], dtype="float32"),
    "pandas Arrow": pd.Series([1, 2, 5, 9, None], dtype="int16[pyarrow]"),
    "pandas boolean": pd.Series([False, True, None], dtype="boolean"),
    "pandas category": pd.Series([*GRADES, None], dtype=pd.CategoricalDtype(GRADES, True)),
    "pandas numeric category": pd.Series(
        [9, 5, 1, None], dtype=pd.CategoricalDtype([9, 5, 1], True)
    ),
    "pandas cut": pd.Series(pd.cut([1, 3, 12, 99], [0.5, 2, 10, 20])),
    "pandas dates": pd.Series([*DAYS, None], dtype="M8[ns]"),
    "pandas zoned dates": pd.Series([*ZONED_DAYS, None]).dt.tz_convert("Asia/Tokyo"),
    "pandas durations": pd.Series(pd.to_timedelta([1, 2, 5, None], "h")),
    "pandas periods": pd.Series(pd.PeriodIndex(["2020-01", "2020-03", "2021-01", None], freq="M")),
    "pandas decimals": pd.Series([*DECIMALS, None]),
    "polars UInt8": pl.Series([1, 2, 5, 9, None], dtype=pl.UInt8),
    "polars Float32": pl.Series([0.1, 0.2, 0.5, 0.9, None], dtype=pl.Float32),
    "polars Boolean": pl.Series([False, True, None]),
    "polars Enum": pl.Series([*GRADES, None], dtype=pl.Enum(GRADES)),
    "polars Date": pl.Series([*DAYS, None]).dt.date(),
    "polars zoned dates": pl.Series([*ZONED_DAYS, None]).dt.convert_time_zone("Asia/Tokyo"),
    "polars Decimal": pl.Series([*DECIMALS, None]),
    "Arrow int32": pa.array([1, 2, 5, 9, None], pa.int32()),
    "Arrow timestamp": pa.array([*DAYS, None], pa.timestamp("ms")),
    "Arrow decimal": pa.array([*DECIMALS, None]),
    "Arrow dictionary": pa.DictionaryArray.from_arrays(
        pa.array([0, 1, 2, 3, None], pa.int8()), GRADES, ordered=True
    ),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_predict_gets_the_dtypes_and_categories_of_x(name):
    """Each column is ascending, and ends with a missing value."""
    column, library = COLUMNS[name], name.split()[0]
    create_frame = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "Arrow": pa.table}[library]
    X = create_frame({"text": ["a"] * len(column), "x": column})

    def describe_rows(rows):
        schema = rows.dtypes.tolist() if library == "pandas" else rows.schema
        if name == "Arrow dictionary":
            schema = schema, rows["x"].combine_chunks().dictionary.to_pylist()
        return schema, list(map(str, rows["x"]))

    schema, texts = describe_rows(X)

    def predict(rows):
        actual_schema, actual_texts = describe_rows(rows)
        assert type(rows) is type(X) and actual_schema == schema
        return [texts.index(text) ** 2 for text in actual_texts]

    monotone = make_monotone(predict, X, {"x": 1})
    expected = np.arange(len(column)) ** 2
    assert monotone(X).tolist() == expected.tolist()
    assert monotone(X[1:2]).tolist() == [1] and monotone(X[:0]).shape == (0,)


def predict_frame(rows):
    return oscillate(np.stack([np.asarray(rows[name], float) for name in "abc"], 1))


def test_other_forms_of_the_rows_give_the_same_result():
    X = pd.DataFrame(make_rows(), columns=list("abc"))
    directions, rows = {"a": 1, "b": -1}, pd.DataFrame({"a": [0, 1, 2], "b": [2, 1, 1], "c": 1})
    monotone = make_monotone(predict_frame, X, directions, max_evaluations=9)
    expected = monotone(rows.astype(float))
    for form in (
        rows,
        rows.astype("Int8"),
        rows.astype("float32"),
        rows[["c", "b", "a"]].assign(extra="text"),
        pl.DataFrame(rows.to_dict("list")).select("b", "c", "a"),
        pa.table(rows),
    ):
        assert (monotone(form) == expected).all()
    for form in (X[["c", "b", "a"]], pl.DataFrame(X.to_dict("list"))):
        other = make_monotone(predict_frame, form, directions, max_evaluations=9)
        assert (other(rows) == expected).all()
    for convert in (np.asarray, torch.tensor):
        other = make_monotone(
            lambda rows: oscillate(np.asarray(rows)),
            convert(X.to_numpy()),
            [1, -1, 0],
            max_evaluations=9,
        )
        assert (other(convert(rows.to_numpy())) == expected).all()


def test_input_is_not_changed_by_a_predict_that_writes():
    def predict(rows):
        rows *= 2
        return rows[:, 0]

    X = make_rows()
    assert make_monotone(predict, X, [1, 0, 0])(X) == pytest.approx(2 * make_rows()[:, 0], abs=1e-5)
    assert (make_rows() == X).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensor_keeps_its_dtype_and_shape(dtype):
    X, weight = torch.tensor(make_rows()).to(dtype), torch.ones(2, 3, requires_grad=True)
    monotone = make_monotone(lambda x: (x[:, :1, None].sin() * weight).to(dtype), X, {0: 1})
    result = monotone(X)
    assert result.dtype == dtype and result.shape == (60, 2, 3) and not result.requires_grad
    assert audit(monotone, X, {0: 1}, tolerance=0).clean


def test_distribution_gives_its_quantiles():
    X = torch.tensor(make_rows())
    levels = torch.tensor([0.1, 0.9], dtype=X.dtype)
    monotone = make_monotone(
        lambda x: td.Normal(x[:, 0], 1 + x[:, 1]), X, {0: 1}, levels=levels.tolist()
    )
    expected = td.Normal(X[:, :1], 1 + X[:, 1:2]).icdf(levels)
    torch.testing.assert_close(monotone(X), expected, atol=1e-5, rtol=0)
    monotone = make_monotone(lambda x: td.Normal((3 * x[:, 0]).sin(), 1), X.float(), {0: 1})
    assert monotone(X.float()).dtype == torch.float32
    assert audit(monotone, X.float(), {0: 1}, tolerance=0).clean


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_dataframe_output_keeps_its_columns(create_frame):
    X = pd.DataFrame({"a": [1.0, 2, 4]}, index=list("uvw"))
    result = make_monotone(
        lambda rows: create_frame({"low": rows.a.tolist(), "high": (2 * rows.a).tolist()}), X, [1]
    )(X)
    assert type(result) is type(create_frame({"a": [1]}))
    assert np.asarray(result["high"]).tolist() == [2, 4, 8]
    assert create_frame is not pd.DataFrame or result.index.equals(X.index)


def test_memory_does_not_grow_with_the_evaluations():
    X = make_rows(2000, 4) + 0.1
    monotone = make_monotone(lambda X: X.min(1), X[:30] - 0.1, [1, 1, 1, 0], batch_size=512)
    tracemalloc.start()
    monotone(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert monotone.evaluations >= 64 and peak < 5 * X.nbytes


def test_too_many_features_raise_before_any_prediction():
    with pytest.raises(ValueError, match=r"11 features, past .* limit of 10.*MonotoneRegressor"):
        make_monotone(pytest.fail, make_rows(5, 11), [1] * 11)
    X = make_rows(20, 10, 3)
    monotone = make_monotone(lambda X: X.sum(1), X, [1] * 10)
    assert monotone.evaluations == 1024 and monotone.mean_abs_change < 1e-5


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_evaluations": 3}, ValueError, "from 4 to 65536 for 2 constrained"),
        ({"max_evaluations": 2**17}, ValueError, "from 4 to 65536"),
        ({"max_evaluations": 9.0}, TypeError, "max_evaluations must be an integer"),
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ({"X": make_rows(0)}, ValueError, "at least one row"),
        ({"X": make_rows() * [math.nan, 1, 1]}, ValueError, r"x\[0\] .* no finite value"),
        ({"X": make_rows().astype(str)}, TypeError, "have no order"),
        ({"predict": 3}, TypeError, "predict must be callable"),
        ({"predict": lambda X: np.random.random(len(X))}, ValueError, "different predictions"),
        ({"predict": lambda X: X.T}, ValueError, "first axis"),
        ({"predict": lambda X: np.c_[X[:, 0] / 4, 1 - X[:, 0] / 4]}, ValueError, "probabilities"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        make_monotone(
            **{"predict": oscillate, "X": make_rows(), "directions": [1, -1, 0]} | arguments
        )


def make_graded_rows():
    grades = pd.Categorical(GRADES * 2, GRADES, ordered=True)
    return pd.DataFrame({"size": [1.0, 2, 3, 4, 5, 6, 7, 8], "grade": grades})


@pytest.mark.parametrize(
    ("convert", "error", "message"),
    [
        (lambda X: X[["grade"]], ValueError, r"lacks \['size'\]"),
        (lambda X: np.ones((2, 3)), ValueError, r"shape \[N, 2\].* got \[2, 3\]"),
        (lambda X: np.ones(2), ValueError, r"shape \[N, 2\].* got \[2\]"),
        (lambda X: X.assign(size="big"), TypeError, "size must hold numbers.* got text"),
        (lambda X: X.assign(grade="superb"), ValueError, "grade has the value 'superb'"),
        (lambda X: X.assign(grade=pd.Categorical(["good"] * 8)), TypeError, "same categories"),
        (
            lambda X: pl.DataFrame(
                {"size": [1], "grade": pl.Series(["good"], dtype=pl.Enum(["good"]))}
            ),
            TypeError,
            "same categories",
        ),
    ],
)
def test_invalid_rows_raise(convert, error, message):
    X = make_graded_rows()
    monotone = make_monotone(lambda rows: rows["size"] + rows.grade.cat.codes, X, [1, 1])
    with pytest.raises(error, match=message):
        monotone(convert(X))


def test_pickle_round_trip_names_no_private_class():
    X = make_graded_rows()
    monotone = make_monotone(operator.itemgetter("size"), X, [-1, 1])
    data = pickle.dumps(monotone)
    assert (pickle.loads(data)(X) == monotone(X)).all()
    texts = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    modules = [text for text in texts if text.startswith(("cmtp2_ext", "pandas", "narwhals"))]
    assert modules == [MonotonePredictor.__module__]


def test_newer_format_raises():
    state = make_monotone(oscillate, make_rows(), {0: 1}).__getstate__() | {"format": 2}
    with pytest.raises(ValueError, match=r"format 2.*upgrade cmtp2_ext"):
        MonotonePredictor.__new__(MonotonePredictor).__setstate__(state)


def test_stored_format_1_opens():
    """The file holds a predictor of ``DataFrame.eval``, and its results when it was written."""
    stored = pickle.loads((DATA / "monotone_predictor_format_1.pickle").read_bytes())
    monotone, X = stored["predictor"], make_graded_rows()
    X["size"] = [-1, 1.5, math.nan, 4, 4.25, 6.5, 7, 99]
    np.testing.assert_array_equal(monotone(X), stored["predictions"])
    assert monotone.mean_abs_change == stored["mean_abs_change"] > 0
