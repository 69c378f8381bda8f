"""Reading and encoding columns, in each form in which users hold them."""

import datetime
import decimal
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from cmtp2_ext._data.directions import Directions
from cmtp2_ext._data.features import FeatureEncoder, Features
from cmtp2_ext._data.targets import read_targets

pytestmark = pytest.mark.filterwarnings("error")

NAN = np.nan
RNG = np.random.default_rng(0)
DECIMALS = [f"{x:.2f}" for x in RNG.uniform(1, 9, 60)]
DATES = pd.Series(pd.date_range("2020-05-01", periods=40))
LIBRARIES = {
    "polars": lambda X: pl.from_pandas(X).cast({"grade": pl.Enum(list(X.grade.cat.categories))}),
    "arrow": lambda X: pa.Table.from_pandas(X, preserve_index=False),
    "arrow in chunks": lambda X: pa.concat_tables(
        pa.Table.from_pandas(part, preserve_index=False) for part in (X[:3], X[3:])
    ),
    "nullable pandas": lambda X: X.convert_dtypes(),
    "pandas on arrow": lambda X: pa.Table.from_pandas(X).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas objects": lambda X: X.astype(object).assign(grade=X.grade),
}


def fit_encode(X, weight=None):
    features = Features(X)
    weight = torch.tensor(np.ones(features.shape[0]) if weight is None else weight, dtype=float)
    directions = Directions(None, data=features, all_free=True)
    return FeatureEncoder.fit_encode(features, directions, weight)


def encode_column(fit_values, values):
    encoder, _ = fit_encode(pd.DataFrame({"c": fit_values}))
    return encoder.encode(pd.DataFrame({"c": values}), "Model")[:, 0].numpy()


def make_frame():
    grades = ["low", "high", None, "mid", "low", "mid"]
    return pd.DataFrame(
        {
            "area": [1.5, 2.5, NAN, 4, 8, 3],
            "rooms": pd.array([1, None, 3, 2, 2, 5], "Int64"),
            "pool": pd.array([True, False, None, True, True, False], "boolean"),
            "sold": DATES[:6].where(DATES.dt.day != 2).dt.tz_localize("US/Eastern"),
            "day": DATES[:6],
            "wait": pd.to_timedelta([1, 2, None, 4, 5, 9], "D"),
            "street": ["Elm", "Oak", None, "Oak", "Elm", None],
            "town": pd.Categorical(["b", None, "a", "a", "b", "b"]),
            "grade": pd.Categorical(grades, ["low", "mid", "unused", "high"], ordered=True),
        }
    )


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("weight", [None, [1, 1, 1, 0, 1, 1]])
def test_every_library_encodes_as_pandas_does(library, weight):
    X = make_frame()
    expected_encoder, expected = fit_encode(X, weight)
    encoder, actual = fit_encode(LIBRARIES[library](X), weight)
    assert encoder == expected_encoder
    assert_array_equal(actual, expected)
    encoded = encoder.encode(LIBRARIES[library](X[X.columns[::-1]]), "Model")
    assert_array_equal(encoded, encoder.encode(X, "Model"))
    assert_array_equal(encoded[:, -1], [0, 3, NAN, 1, 0, 1])
    for row in range(len(X)):
        one_row = LIBRARIES[library](X)[row : row + 1]
        assert_array_equal(encoder.encode(one_row, "Model"), encoded[row : row + 1])


@pytest.mark.parametrize("name", list(make_frame()))
def test_a_single_cell_encodes_as_in_its_column(name):
    X = make_frame().astype({"day": "M8[ns]", "wait": "m8[ns]", "area": "float32"})[[name]]
    encoder, _ = fit_encode(X)
    assert_array_equal(encoder.encode(X[3:4], "Model"), encoder.encode(X, "Model")[3:4])


@pytest.mark.parametrize(
    ("levels", "values"),
    [
        (["green", "red", "straße", "été"], [" green\xa0", "Red", "STRASSE", "E\u0301te\u0301"]),
        (["green", "red"], ["Green.", "ｒｅｄ"]),
        (["A", "a"], ["A", "a"]),
        (["green", "red"], [b"green", b"RED"]),
        ([b"green", b"red"], ["green", "red"]),
        (["b'green'", "b'r\\xc3\\xa9d'"], [b"green", "réd".encode()]),  # as format 1 has bytes
        ([0.1, 0.7], np.float32([0.1, 0.7])),
        ([0.1, 0.7], pd.Categorical(np.float32([0.1, 0.7]))),
        ([0.1, 0.7], np.float16([0.1, 0.7])),
        (np.float32([0.1, 0.3]), [0.1, 0.1 + 0.2]),
        ([20000001, 30000001], np.float32([20000001, 30000001])),
        ([2**60 + 1, 2**60 + 2], pd.array([2**60 + 1, 2**60 + 2, None], "Int64")),
        (["12", "A1"], [12, "A1"]),
        (pd.cut([1, 5], [0, 2, 10]), pd.cut([1, 5], [0.0, 2.0, 10.0])),
        (pd.cut([1, 5], [0.0, 2.0, 10.0]), ["(0, 2]", "(2, 10]"]),
    ],
)
def test_a_level_matches_in_another_case_or_type(levels, values):
    codes = encode_column(pd.Categorical(levels).repeat(2), values)
    assert_array_equal(codes[: len(levels)], range(len(levels)))


@pytest.mark.parametrize(
    ("levels", "value"), [(["012", "b"], "12"), ([20000001, 5], 20000000.0), ([0.1, 0.2], 0.1001)]
)
def test_a_different_value_matches_no_level(levels, value):
    assert np.isnan(encode_column(pd.Categorical(levels * 2), [value]))


def test_an_ambiguous_level_raises_unless_it_was_in_fit():
    colours = ["red", "Red"] * 2 + ["RED"]
    assert_array_equal(encode_column(colours, ["Red", "red", "RED"]), [0, 1, 2])
    with pytest.raises(ValueError, match=r"'c' holds 'red ', which matches several.*'Red', 'red'"):
        encode_column(colours, ["red "])


def test_a_new_ordered_level_raises_only_where_a_row_has_it():
    grades = pd.Categorical(["low", "high"], ["low", "mid", "high"], ordered=True)
    wider = pd.Categorical(["mid", None, "top"], ["low", "mid", "high", "top"], ordered=True)
    assert_array_equal(encode_column(grades, wider[:2]), [1, NAN])
    with pytest.raises(ValueError, match="'c' holds 'top', which has no rank"):
        encode_column(grades, wider)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*DECIMALS, "?", "?"], r"'\?' is not a number.*to_numeric"),
        ([*map(float, DECIMALS), "?"], r"'\?' is not a number"),
        (["6.37", "2.7", "?"] * 9, r"'\?' is not a number"),
        ([*DECIMALS, *["-"] * 200], "'-' is not a number"),
        (DECIMALS, "numbers as text"),
        ([*map(str, range(60, 160)), "?"], r"'\?' is not a number"),
        ([*map(str, range(50000, 50100)), "n/a"], "'n/a' is not a number"),
        ([x.replace(".", ",") for x in DECIMALS], "is not a number"),
        ([f"${x:,}" for x in range(990, 1100)], r"'\$990' is not a number"),
        ([f"{x} kg" for x in DECIMALS], "kg' is not a number"),
        ([f" {x}% " for x in DECIMALS], "%' is not a number"),
        ([*DATES.astype(str), "unknown"], "'unknown' is not a date.*to_datetime"),
        ([f"{year} Q1" for year in range(1990, 2010)], "dates as text"),
        ([*DATES, "?"], r"dates without a time zone, and text such as '\?'"),
        *(
            (DATES.dt.strftime(form), "dates as text")
            for form in ("%m/%d/%Y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT%H:%MZ")
        ),
    ],
)
def test_numbers_or_dates_as_text_raise(values, message):
    with pytest.raises(ValueError, match=f"column 'c' holds .*{message}"):
        fit_encode(pd.DataFrame({"c": values}))


@pytest.mark.parametrize(
    "levels",
    [
        [f"{x:05}" for x in range(2100, 99000, 2000)],
        [*map(str, range(94100, 94140)), "unknown"],
        [f"{x} {a}{a}" for x in range(1011, 1020) for a in "ABCD"],
        [f"SW{x} 1AA" for x in range(30)],
        ["Ann", "May", "Nan", "3M", "7-Eleven"],
        ["1", "2", "3", "4+"],
        pd.Categorical(["1.1", "1.10", "2.0"]),
    ],
)
def test_postcodes_and_names_stay_categories(levels):
    assert sorted(encode_column(pd.Series(levels).repeat(2), levels)) == list(range(len(levels)))


@pytest.mark.parametrize(
    ("first", "second", "kinds"),
    [
        (DATES, [20200530], ["dates without a time zone", "numbers"]),
        (DATES, DATES.dt.tz_localize("EST"), ["dates without a", "dates with a time zone"]),
        (DATES.dt.date, DATES - DATES[0], ["dates without a time zone", "durations"]),
        (DATES - DATES[0], [3], ["durations", "numbers"]),
        (DATES.repeat(2).astype("category"), [3], ["dates without a time zone", "numbers"]),
        (["a", "a"], [3], ["text", "numbers"]),
    ],
)
def test_another_kind_of_column_raises_and_names_both(first, second, kinds):
    with pytest.raises(ValueError, match="'c' held {}.* in fit, but now holds {}".format(*kinds)):
        encode_column(first, second)
    with pytest.raises(ValueError, match="'c' held {1}.* in fit, but now holds {0}".format(*kinds)):
        encode_column(second, first)


def test_times_encode_alike_in_every_unit_and_zone():
    months = np.arange("2020-01", "2020-06", dtype="M8[M]")
    encoder, expected = fit_encode(months[:, None])
    assert_allclose(expected[:, 0], np.array([-60, -29, 0, 31, 61]) / 45.5)
    for other in (months.astype("M8[ns]"), months.astype(object), pd.PeriodIndex(months, "M")):
        assert_allclose(encoder.encode(np.asarray(other)[:, None], "Model"), expected)
    zoned = DATES.dt.tz_localize("US/Eastern")
    assert_array_equal(
        encode_column(zoned, zoned.dt.tz_convert("Asia/Tokyo")), encode_column(DATES, DATES)
    )
    assert_allclose(encode_column([datetime.time(h) for h in (1, 2, 3)], [datetime.time(4)]), [2])
    assert_allclose(encode_column([1, 2, 3], [decimal.Decimal("2.5")]), [0.5])


@pytest.mark.parametrize("dtype", ["str", "category", object, float, "M8[s]"])
def test_a_column_missing_in_all_of_fit_has_no_effect(dtype):
    assert np.isnan(encode_column(pd.Series([None] * 3, dtype=dtype), ["a", "b"])).all()


@pytest.mark.parametrize("dtype", [float, int, object, "M8[D]"])
def test_a_masked_entry_is_missing(dtype):
    X = np.ma.masked_array(np.array([[1], [2], [3], [999]]).astype(dtype), [0, 0, 0, 1])
    assert_array_equal(fit_encode(X)[1][:, 0], [-1, 0, 1, NAN])


def test_numpy_strings_are_categories():
    X = np.array([["a"], ["b"], ["b"], ["a"]], np.dtypes.StringDType())
    assert_array_equal(fit_encode(X)[1][:, 0], [0, 1, 1, 0])


@pytest.mark.parametrize(
    "values",
    [
        [0.3, 0.1 + 0.2] * 3,
        [0.3, float(np.float32(0.3)), 0.3],
        np.float32(0.3) + np.float32([0, 3e-8, 6e-8]),
        RNG.dirichlet(np.ones(50), 99).cumsum(1)[:, -1],
        [1e9 / 3 * 3, 1e9 + 1e-7, 1e9 - 1e-7],
        [0.3] * 3,
    ],
)
def test_a_column_constant_up_to_rounding_has_no_effect(values):
    assert not encode_column(values, [*values, 0.29, -1e20]).any()


def test_rounding_does_not_set_the_scale_but_small_real_differences_do():
    assert_allclose(encode_column([0.3, 0.1 + 0.2] * 5 + [0.5], [0.3, 0.1 + 0.2, 0.4]), [0, 0, 0.5])
    for values in (1e9 + np.array([0, 0.5, 1]), 10**15 + np.arange(3), np.arange(3) * 1e-300):
        assert_allclose(encode_column(values, values), [-1, 0, 1])


@pytest.mark.parametrize("seed", range(5))
def test_weights_are_counts(seed):
    X, counts = make_frame(), np.random.default_rng(seed).integers(0, 4, 6)
    assert fit_encode(X, counts)[0] == fit_encode(X.loc[X.index.repeat(counts)][::-1])[0]
    assert fit_encode(X, np.full(6, 10.0**-seed / 3))[0] == fit_encode(X)[0]


def test_negligible_weights_do_not_move_the_scale():
    encoder, _ = fit_encode([[1], [2], [3], [1e6], [2e6]], [1, 1, 1, 1e-12, 1e-12])
    assert (encoder.columns[0].centre, encoder.columns[0].unit) == (2, 1)


def test_feature_names_warn_as_in_scikit_learn():
    X = pd.DataFrame(np.eye(2), columns=["a", "b"])
    with pytest.warns(UserWarning, match="X does not have valid feature names, but Model was"):
        fit_encode(X)[0].encode(X.to_numpy(), "Model")
    with pytest.warns(UserWarning, match="X has feature names, but Model was fitted without"):
        fit_encode(X.to_numpy())[0].encode(X, "Model")
    with warnings.catch_warnings(record=True) as caught:
        fit_encode(pd.DataFrame(np.eye(2)))[0].encode(np.eye(2), "Model")
    assert not caught


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"Area ": [1]}), "lacks the columns.*is 'area' now 'Area '"),
        (pd.DataFrame([[1, 2]], columns=["area", "area"]), "2 columns are called 'area'"),
        (pa.table([[1], [2]], names=["area", "area"]), "2 columns are called 'area'"),
        (pl.LazyFrame({"area": [1]}), r"X.collect\(\)"),
        (pl.DataFrame({"area": [[1], [2]]}), "'area' must hold numbers, dates or text"),
        (pl.DataFrame({"area": ["1", "?"]}), r"held numbers in fit.*text, such as '\?'"),
        (pl.DataFrame({"area": []}), "at least one row"),
    ],
)
def test_bad_frames_raise(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit_encode(pd.DataFrame({"area": [1, 2]}))[0].encode(X, "Model")


def test_the_state_is_plain_data():
    encoder, _ = fit_encode(make_frame())
    stored = pickle.dumps(encoder.to_state())
    assert not any(name in stored for name in (b"cmtp2_ext", b"numpy", b"pandas"))
    assert FeatureEncoder.pop_state(pickle.loads(stored)) == encoder


@pytest.mark.parametrize(
    "convert", [list, np.array, pd.Series, pl.Series, pa.array, lambda x: pa.chunked_array([x])]
)
def test_targets_in_every_library(convert):
    days = [datetime.timedelta(1), None, datetime.timedelta(2), datetime.timedelta(3)]
    arguments = days, [1, 0, 2, 1], [True, None, False, True], ["z", None, "a", "z"]
    targets = read_targets(4, *map(convert, arguments))
    expected = [[86400, 172800, 259200], [1, 2, 1], [True, False, True], [0, 1, 0], [1, 0, 2, 1]]
    assert [part.tolist() for part in targets] == expected
    with pytest.raises(ValueError, match=r"y must be finite.*first in row 1"):
        read_targets(4, convert(days))
    with pytest.raises(ValueError, match="groups must have a label in every row, but row 1"):
        read_targets(4, [1, 2, 3, 4], groups=convert(arguments[3]))
    with pytest.raises(ValueError, match=r"y must hold one number for each row.*'\?'"):
        read_targets(2, convert(["1", "?"]))


def test_a_masked_or_nat_target_raises():
    for y in (np.ma.masked_equal([1, -999, 3], -999), np.array([1, "NaT", 3], "m8[D]")):
        with pytest.raises(ValueError, match=r"y must be finite.*first in row 1"):
            read_targets(3, y)
