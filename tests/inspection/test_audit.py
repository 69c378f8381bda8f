import datetime
import io
import itertools
import json
import math
import tracemalloc

import lightgbm
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers.models import build_mlp
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from torch import distributions as td
from torch import nn
from torch.distributions import Normal

from cmtp2_ext import Binned, CumulativeSoftmaxHead, audit, tail_dense_thresholds
from cmtp2_ext._data.adapters import ArrayAdapter
from cmtp2_ext._data.directions import Directions
from cmtp2_ext._data.sweeps import FeatureSweeps
from cmtp2_ext.inspection import search

plt.switch_backend("agg")


def make_uniform_rows(row_count, column_count=2):
    return np.random.default_rng(0).random((row_count, column_count))


def audit_curves(curves, direction=1, **options):
    """Audit a model that predicts ``curves[row, value]``."""
    row_count, size = curves.shape[:2]
    X = np.stack([np.arange(row_count) % size, np.arange(row_count)], 1)
    return audit(lambda X: curves[X[:, 1], X[:, 0]], X, [direction, 0], **options)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("batch_size", [1, 20, 1000])
def test_moves_match_loop_oracle(direction, batch_size):
    rng = np.random.default_rng(1)
    curves = rng.normal(size=(30, 6, 2)) + 2.5 * direction * np.arange(6)[:, None]
    curves[rng.random(curves.shape) < 0.03] = math.nan
    expected = {}
    for row, (i, j), q in itertools.product(range(30), itertools.combinations(range(6), 2), (0, 1)):
        amount = direction * (curves[row, i, q] - curves[row, j, q])
        if amount > expected.get(row, [0])[0]:
            expected[row] = [amount, i, j, curves[row, i, q], curves[row, j, q], f"output {q}"]
    report = audit_curves(curves, direction, batch_size=batch_size)
    frame, worst = report.to_frame(), report.worst
    assert {record[1]: list(record[2:]) for record in frame.itertuples(index=False)} == expected
    assert frame["amount"].is_monotonic_decreasing and 0 < len(expected) < 30
    assert report.rows_affected == len(expected) / 30
    assert [worst.amount, *worst.values, *worst.predictions, worst.output] == max(expected.values())
    assert worst.row == frame["row"][0] and worst.feature == "x[0]"
    assert report.features["x[0]"].unchecked == list(np.isnan(curves).any((1, 2)).nonzero()[0])


@given(st.lists(st.integers(-1, 90), min_size=1, max_size=120), st.integers(2, 20))
def test_sweep_contains_extremes_point_masses_and_row_value(numbers, values):
    column = np.array([40.0] * 8 + numbers)
    column[column < 0] = math.nan
    sweeps = FeatureSweeps(ArrayAdapter(column[:, None]), Directions([1]), 0, values, None)
    ranks, distinct = sweeps.get_ranks(np.arange(len(column))), np.unique(column[column >= 0])
    assert (np.diff(ranks) > 0).all() and min(values, len(distinct)) <= sweeps.size
    point_mass_rank = np.searchsorted(distinct, 40)
    for curve, row_value in zip(distinct[ranks], column, strict=True):
        assert {
            *distinct[[0, -1]],
            *distinct[max(point_mass_rank - 1, 0) : point_mass_rank + 2],
        } <= set(curve)
        assert values < 3 or np.isnan(row_value) or row_value in curve


def test_every_step_between_neighbours_is_taken_by_some_row():
    X = np.random.default_rng(0).permutation(1000)[:, None] * 1.0
    for index in (1, 2, 345, 998, 999):
        report = audit(lambda X, index=index: X[:, 0] - 1.5 * (X[:, 0] == index), X, [1], values=32)
        assert (report.worst.values, report.worst.amount) == ((index - 1, index), 0.5)
        assert report.features["x[0]"].points == 32


def test_point_mass_is_swept_in_every_row():
    X = np.arange(1000.0)[:, None]
    X[100:149] = 700  # 5% with the one that was there
    for wrong in (lambda X: X + 1.5 * (X == 700), lambda X: X - 1.5 * (X == 700)):
        assert audit(wrong, X, [1], values=32).rows_affected == 1
    X[100] = 100
    assert audit(wrong, X, [1], values=32).rows_affected < 0.1


def test_rows_count_once_over_the_features():
    X = make_uniform_rows(100, 3)
    X[:, 2] = np.arange(100)
    report = audit(lambda X: X[:, 0] * (X[:, 2] - 9.5) + X[:, 1] * (X[:, 2] - 2.5), X, [1, 1, 0])
    assert [feature.rows_affected for feature in report.features.values()] == [0.1, 0.03]
    assert report.rows_affected == 0.1 and len(report.to_frame()) == 13 and not report.clean
    assert (report.worst.feature, report.worst.row) == ("x[0]", 0)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy, pd.DataFrame])
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_span_extends_the_swept_range(convert, dtype):
    X = convert(np.arange(20, dtype=dtype).reshape(10, 2))

    def predict(rows):
        assert type(rows) is type(X) and np.asarray(rows).dtype == dtype
        return -abs(np.asarray(rows)[:, 0] - 30)

    assert audit(predict, X, {0: 1}).clean
    report = audit(predict, X, {0: 1}, span={0: (20, 50)})
    assert (report.worst.values, report.worst.amount) == ((30, 50), 20)
    assert report.features[report.worst.feature].covered == (0, 50)


def make_mixed_frame():
    sizes = pd.CategoricalDtype(["small", "unused", "medium", "large"], ordered=True)
    return pd.DataFrame(
        {
            "size": pd.Series(["small", "large", None, "medium"], dtype=sizes),
            "rooms": pd.array([1, None, 3, 2], dtype="Int8"),
            "pool": [True, False, False, True],
            "sold": pd.to_datetime(["2020", "2022", None, "2021"]).tz_localize("UTC"),
            "area": np.float32([1, 2, np.nan, 4]),
            "boxed": np.array([3, None, 1.5, 2], object),
            "town": pd.Categorical(list("abca")),
            "note": list("wxyz"),
        }
    ).set_axis(pd.MultiIndex.from_arrays([list("ppqq"), [1, 2, 1, 1]]))


@pytest.mark.parametrize(
    ("name", "number", "values"),
    [
        ("size", lambda c: c.cat.codes, ("small", "large")),
        ("rooms", lambda c: c, (1, 3)),
        ("pool", lambda c: c, (False, True)),
        ("sold", lambda c: c.dt.year, tuple(pd.to_datetime(["2020", "2022"], utc=True))),
        ("area", lambda c: c, (1, 4)),
        ("boxed", lambda c: c, (1.5, 3)),
    ],
)
def test_predict_receives_the_original_dtypes(name, number, values):
    X = make_mixed_frame()

    def predict(rows):
        assert rows.dtypes.equals(X.dtypes) and rows[name].notna().all()
        predictions = number(rows[name]) * (rows["note"] == "x")
        rows.iloc[:, 4] = np.float32(0)  # This must not reach X.
        return predictions

    assert audit(predict, X, {name: 1}).clean
    report = audit(predict, X, {name: -1})
    assert (report.worst.row, report.worst.values, report.rows_affected) == (("p", 2), values, 0.25)
    assert report.to_frame().loc[0, ["row", "from", "to"]].tolist() == [("p", 2), *values]
    assert name in str(report) and X.equals(make_mixed_frame())
    report.plot().canvas.draw()
    plt.close()


def test_report_is_invariant_to_row_and_column_order():
    X = pd.DataFrame(make_uniform_rows(200, 3), columns=list("abc"))
    frames = [
        audit(lambda X: np.sin(9 * X.a * X.b) + X.c, frame, {"a": 1, "b": -1}).to_frame()
        for frame in (X, X.iloc[::-1, ::-1])
    ]
    pd.testing.assert_frame_equal(*frames)


def test_report_with_unchecked_rows_is_not_clean():
    X = make_uniform_rows(50)
    gaps = audit(lambda X: np.where(X[:, 1] < 0.2, math.nan, X[:, 0]), X, [1, 0])
    assert gaps.rows_unchecked == (X[:, 1] < 0.2).mean() and "NaN in" in str(gaps)
    X[:, 1] = 3
    constant = audit(lambda X: X[:, 0], X, [1, 1])
    assert constant.rows_unchecked == 1 and "not checked" in str(constant).splitlines()[-1]
    nothing = audit(lambda X: X[:, 0], X * math.nan, [1, 1])
    for report in (gaps, constant, nothing):
        assert not report.clean and report.worst is None and str(report).startswith("INCOMPLETE")
        assert report.to_frame().shape == (0, 8) and len(report.plot().axes) == len(report.features)


@pytest.mark.parametrize(
    ("dtype", "size", "move"), [(np.float32, 1e6, 4), (np.float64, 1e9, 0.01), (np.int64, 1e15, 1)]
)
def test_tolerance_is_relative_to_the_two_predictions(dtype, size, move):
    def compute_amount(*curve, **options):
        worst = audit_curves(np.array([curve] * 3, dtype), **options).worst
        return worst and worst.amount

    assert compute_amount(size, size - move, 1e18) == pytest.approx(move, rel=1e-4)
    assert compute_amount(size, size - move, 1e18, tolerance=1.1 * move / size) is None
    if dtype != np.int64:
        assert compute_amount(size, np.nextafter(dtype(size), dtype(0)), size) is None
        assert compute_amount(2e-20, 1e-20, 1e20) == pytest.approx(1e-20, rel=1e-6, abs=0)


def test_infinite_predictions_are_compared():
    report = audit_curves(np.array([[1, math.inf, math.inf], [math.inf, 2, 3], [-math.inf, 0, 1]]))
    assert (report.rows_affected, report.rows_unchecked) == (1 / 3, 0)
    assert (report.worst.row, report.worst.amount) == (1, math.inf)
    report.plot().canvas.draw()


def test_distribution_is_audited_at_its_quantiles():
    def predict(x):  # The mean rises, but in the second output the spread rises faster.
        return Normal(x, x * torch.tensor([0, 1]) + 1)

    report = audit(predict, torch.linspace(0, 1, 9)[:, None], [1], levels=[0.1, 0.5])
    assert report.worst.output == "output 1, 10% quantile"
    assert report.worst.amount == pytest.approx(0.28155, abs=1e-5)


def test_float32_noise_in_a_quantile_near_zero_is_no_move():
    b = torch.linspace(-3, 3, 32)
    head = CumulativeSoftmaxHead(b[1:] - 3 / 31)
    x = torch.randn(500, 1) * 1e-4
    assert audit(lambda x: head.distribution(x * b - b**2 / 2), x, [1]).clean
    assert audit(lambda x: head.distribution(x * b - b**2 / 2), x, [-1]).rows_affected == 1


@pytest.mark.parametrize("layer", [nn.Dropout(0.1), nn.BatchNorm1d(8)])
def test_nondeterministic_model_raises(layer):
    network, x = nn.Sequential(nn.Linear(2, 8), layer, nn.Linear(8, 1)), torch.randn(40, 2)
    with pytest.raises(ValueError, match=r"noise.*eval\(\)"):
        audit(lambda x: network.train()(x), x, [1, 0])
    fractions = {audit(network.eval(), x, [sign, 0]).rows_affected for sign in (1, -1)}
    assert fractions == {0, 1}


def test_peak_memory_is_bounded_by_batch_size():
    X, sizes = make_uniform_rows(100_000), []
    tracemalloc.start()
    audit(lambda X: sizes.append(len(X)) or X[:, 0], X, [1, 0], batch_size=5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(sizes) <= 5000 and peak < 8 * X.nbytes  # All the sweeps would take 32 times X.


def test_str_lists_the_worst_move_of_each_feature():
    X = pd.DataFrame({"area": [900.0, 1000, 12000], "age": [3, 1, 2]}, index=["a", "b", "c"])
    report = audit(lambda X: X.area * X.index.map({"a": 1, "b": -2.5, "c": 1}), X, [1, -1])
    assert str(report).splitlines() == [
        "Monotonicity violations in 1 of 3 rows (33.3%).",
        "Worst: in row b, prediction falls by 27,750 as area goes from 900 to 12,000.",
        "",
        "feature  should  rows affected  max violation  in row  covered",
        "area     rise    33.3%          27,750         b       900 to 12,000, 3 values a row",
        "age      fall    0%             none                   1 to 3, 3 values a row",
    ]


def test_str_is_truncated_and_keeps_the_worst_feature():
    names = [f"{'long ' * 20}{i}" for i in range(40)]
    text = str(audit(lambda X: -X[:, -1], make_uniform_rows(5, 40), [1] * 40, names=names))
    assert len(text.splitlines()) <= 24 and max(map(len, text.splitlines())) <= 110
    assert "long 39" in text.splitlines()[4] and "28 more" in text


def test_plot_marks_the_worst_interval_and_renders_names_literally():
    curves = np.array([[0, 1, 2, 3], [0, 5, 4, 1], [0, 2, 1, 3], [0, 0, 0, 0]])[..., None] + [0, 9]
    figure = audit_curves(curves, names=["price_$_per_$m2", "id"], batch_size=4).plot()
    *quantile_lines, marker = figure.axes[0].lines
    assert [list(curve.get_ydata()) for curve in quantile_lines] == curves[1].T.tolist()
    assert marker.get_xydata().tolist() == [[1, 5], [3, 1]]
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := io.StringIO(), format="svg")
    assert ">price_$_per_$m2<" in svg.getvalue()


@pytest.mark.parametrize(
    ("predict", "X", "directions", "options", "message"),
    [
        (None, make_uniform_rows(5), [1, 0], {}, "must be callable"),
        (abs, [[1.0]], [1], {}, "X must be a tensor"),
        (abs, make_uniform_rows(0), [1, 0], {}, "at least one row"),
        (lambda X: X.T, make_uniform_rows(5), [1, 0], {}, "rows on the first axis"),
        (lambda X: X.astype(str), make_uniform_rows(5), [1, 0], {}, "to numbers"),
        (lambda X: {"mean": X}, make_uniform_rows(5), [1, 0], {}, "got dict"),
        (build_mlp(2), torch.randn(5, 2).double(), [1, 0], {}, "gives a log-CDF"),
        (abs, make_uniform_rows(5), [1, 0], {"tolerance": -1}, "tolerance"),
        (abs, make_mixed_frame(), {"town": 1}, {}, "town.*no order"),
        (abs, make_mixed_frame(), {"note": 1}, {}, "note.*no order"),
        (abs, make_mixed_frame(), {"size": 1}, {"span": {"size": (0, 1)}}, "column of numbers"),
        (abs, make_mixed_frame(), {"rooms": 1}, {"span": {"rooms": (0, 999)}}, "cannot hold"),
    ],
)
def test_invalid_arguments_raise(predict, X, directions, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        audit(predict, X, directions, **options)


def test_a_move_starts_where_a_plateau_ends():
    heights = np.array([0.0, 5, 5, 5, 1])
    report = audit(lambda X: heights[X[:, 0]], np.arange(5)[:, None], [1])
    assert report.worst.values == (3, 4)


@pytest.mark.parametrize("is_within_budget", [True, False])
def test_the_default_finds_the_narrow_dips_of_a_boosted_model(is_within_budget, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3400, 3))
    y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=len(X))
    model = lightgbm.LGBMRegressor(n_estimators=15, n_jobs=1, verbose=-1).fit(X[400:], y[400:])
    predict, X = model.booster_.predict, X[:400]
    points = X.repeat(400, 0)
    points[:, 0] = np.tile(np.sort(X[:, 0]), 400)
    expected = (np.diff(predict(points).reshape(400, 400)) < -1e-9).any(1).mean()
    if not is_within_budget:
        monkeypatch.setattr(search, "FULL_SWEEP_BUDGET", 0)
        monkeypatch.setattr(search, "MIN_SAMPLE_BUDGET", 400 * 50)
    actual = audit(predict, X, {0: 1}).rows_affected
    assert actual == expected if is_within_budget else 0.9 * expected <= actual <= expected
    assert audit(predict, X, {0: 1}, values=32).rows_affected < 0.7 * expected


def predict_narrow_dips(X):
    """Rises with column 0, but dips in one of four narrow intervals if column 1 is below 0.4."""
    start = 0.1 + 0.2 * (X[:, 1] * 10).astype(int)
    return X[:, 0] - (X[:, 1] < 0.4) * (start < X[:, 0]) * (X[:, 0] < start + 0.002) / 10


@pytest.mark.parametrize("row_count", [5000, pytest.param(10**6, marks=pytest.mark.large)])
def test_a_dense_sample_locates_the_dips_for_every_row(row_count):
    X, sizes = make_uniform_rows(row_count), []
    report = audit(lambda X: sizes.append(len(X)) or predict_narrow_dips(X), X, [1, 0])
    assert sorted(report.to_frame()["row"]) == np.flatnonzero(X[:, 1] < 0.4).tolist()
    assert sum(sizes) < 2**20 + 50 * row_count and max(sizes) <= 2**15
    sample_size, point_count = report.features["x[0]"].dense_sample
    assert f"32 values a row and {point_count} in {sample_size:,} rows" in str(report)


def test_the_dense_sample_does_not_depend_on_the_order_of_rows():
    X = pd.DataFrame(make_uniform_rows(3000))
    first, second = (
        audit(lambda X: predict_narrow_dips(X.to_numpy()), rows, [1, 0]).to_frame()
        for rows in (X, X[::-1])
    )
    pd.testing.assert_frame_equal(
        *(frame.set_index("row").sort_index() for frame in (first, second))
    )


def test_narrow_dip_is_found_in_a_span_or_a_sparse_tail():
    def predict(X):
        return X[:, 0] - 9 * (abs(X[:, 0] - 53) < 0.5)

    assert audit(predict, make_uniform_rows(50), [1, 0], span={0: (0, 100)}).rows_affected == 1
    X = make_uniform_rows(20_000)
    X[:6, 0] = 20, 40, 52, 53, 55, 100
    assert audit(predict, X, [1, 0]).rows_affected == 1


def predict_rare_claims(p):
    grid = tail_dense_thresholds(torch.cat([torch.zeros(900), torch.linspace(1, 9, 100)]), 8)
    mass = torch.cat([1 - p[:, None], p[:, None].expand(-1, len(grid.thresholds) - 1)], 1)
    mass[:, 1:] /= mass.shape[1] - 1
    return Binned(mass.cumsum(1).log(), grid)


@pytest.mark.parametrize(
    "family",
    [
        td.Poisson,
        td.Bernoulli,
        lambda p: td.NegativeBinomial(1, p),
        lambda p: td.TransformedDistribution(td.Poisson(p), td.AffineTransform(1.0, 0.1)),
        predict_rare_claims,
    ],
)
def test_a_rare_event_is_flagged_though_its_quantiles_are_constant(family):
    x = torch.linspace(0, 1, 20)[:, None]
    wrong, right = (audit(lambda x: family(0.04 - 0.039 * x[:, 0]), x, [sign]) for sign in (1, -1))
    assert wrong.rows_affected == 1 and right.clean
    assert wrong.worst.values == (0, 1) and wrong.worst.output in ("mean", "P(y >= 1.1)")


def test_point_mass_is_audited_where_the_mean_increases():
    def predict(x):  # A claim gets rarer, but so much larger that the mean rises.
        p, large = 0.04 - 0.02 * x, x
        cdf = torch.cat([1 - p, 1 - p * large, torch.ones_like(p)], 1)
        return Binned(cdf.log(), tail_dense_thresholds(torch.tensor([0, 1, 100.0]).repeat(9)))

    report = audit(predict, torch.linspace(0, 0.9, 10)[:, None], [1])
    assert report.worst.output == "P(y > 0)"
    assert report.worst.predictions == pytest.approx((0.04, 0.022), abs=1e-6)
    curve, _ = report.plot().axes[0].lines
    assert curve.get_ydata() == pytest.approx(0.04 - 0.002 * np.arange(10), abs=1e-6)


def test_a_distribution_without_a_mean_is_checked_in_full():
    x = torch.linspace(0, 1, 9)[:, None]
    assert audit(lambda x: td.Cauchy(x[:, 0], 1), x, [1]).clean
    assert audit(lambda x: td.StudentT(0.5 + x[:, 0] * 0, x[:, 0]), x, [1]).clean


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda z: CumulativeSoftmaxHead([0.0, 1])(torch.tensor(z)), "a log-CDF"),
        (lambda z: np.log(special.softmax(z, 1).astype("f4").cumsum(1)), "a log-CDF"),
        (lambda z: special.softmax(z, 1).cumsum(1), "a CDF"),
        (lambda z: special.softmax(z[:, :2], 1), r"class probabilities.*\[:, 1\]"),
        (lambda z: pl.DataFrame(special.softmax(z, 1)), "class probabilities"),
        (lambda z: special.log_softmax(z, 1), "class log-probabilities"),
        (lambda z: torch.tensor(z).bfloat16().softmax(1), "class probabilities"),
    ],
)
def test_a_cdf_or_class_probabilities_from_a_function_raise(convert, message):
    with pytest.raises(ValueError, match=f"but gives {message}"):
        audit(lambda X: convert(X[:, :1] * [0, -1, -2]), make_uniform_rows(20), [1, 0])


def test_outputs_that_only_resemble_a_distribution_are_audited():
    for predict in (
        lambda X: special.softmax(X[:, :1] * [0, 1, 2], 1)[:, :0:-1].cumsum(1),
        lambda X: X[:, :1] + [0, 0.3, 1] > 0.5,
    ):
        assert audit(predict, make_uniform_rows(20), [1, 0]).clean


@pytest.mark.parametrize("convert", [lambda X: X, pl.DataFrame.to_arrow])
@pytest.mark.parametrize("name", ["size", "rooms", "pool", "sold", "wait", "area"])
def test_polars_and_arrow_give_the_report_of_pandas(convert, name):
    X = make_mixed_frame().drop(columns="boxed").reset_index(drop=True)
    X["wait"] = pd.to_timedelta([1, None, 5, 3], "D")
    frame = pl.from_pandas(X).cast({"size": pl.Enum(list(X["size"].cat.categories))})
    other, span = convert(frame), {name: (0, 7)} if name in ("rooms", "area") else None

    def predict(rows):
        if not isinstance(rows, pd.DataFrame):
            assert type(rows) is type(other) and rows.schema == other.schema
        rows = pl.DataFrame(rows).cast(frame.schema)
        return rows.select(score=pl.col(name).to_physical().cast(float) * (pl.col("note") == "x"))

    expected, actual = (audit(predict, rows, {name: -1}, span=span) for rows in (X, other))
    assert actual.worst == expected.worst and actual.worst.output == "score"
    assert actual.rows_affected == 0.25 and len(actual.to_frame()) == 1
    curves = [report.plot().axes[0].lines[0].get_xydata().tolist() for report in (actual, expected)]
    assert curves[0] == curves[1]
    plt.close("all")


@pytest.mark.parametrize(
    ("values", "x", "ticks"),
    [
        (pd.to_timedelta([1, 2, 10], "D"), [1, 2, 10], None),
        (pd.PeriodIndex(["1970-01", "1970-02", "1970-04"], freq="M"), [0, 31, 90], None),
        ([datetime.date(1970, 1, day) for day in (1, 2, 9)], [0, 1, 8], None),
        (
            pd.IntervalIndex.from_breaks([1, 2, 10, 20]),
            [0, 1, 2],
            ["(1, 2]", "(2, 10]", "(10, 20]"],
        ),
        (pd.Categorical(["$1$", "$2", "b"], ordered=True), [0, 1, 2], ["$1$", "$2", "b"]),
    ],
)
def test_plot_axis_matches_the_column_type(values, x, ticks):
    X = pd.DataFrame({"c": values})
    heights = dict(zip(X.c, [0, 2, 1], strict=True))
    figure = audit(lambda X: [heights[value] for value in X.c], X[::-1], [1]).plot()
    figure.canvas.draw()
    assert figure.axes[0].lines[0].get_xydata().T.tolist() == [x, [0, 2, 1]]
    assert not ticks or [text.get_text() for text in figure.axes[0].get_xticklabels()] == ticks
    plt.close()


@pytest.mark.parametrize(
    "X",
    [
        np.array([["10"], ["9"]], np.dtypes.StringDType()),
        np.array([[b"10"], [b"9"]]),
        pd.DataFrame({"c": ["10", "9"]}, dtype="string[pyarrow]"),
        pl.DataFrame({"c": ["10", "9"]}, {"c": pl.Categorical}),
        pa.table({"c": ["10", "9"]}),
    ],
)
def test_constrained_text_column_raises(X):
    with pytest.raises(TypeError, match="have no order"):
        audit(lambda X: np.zeros(len(X)), X, [1])


def test_masked_entries_are_missing():
    X = np.ma.masked_equal([[1.0, 0], [-999, 0], [3, -999]], -999)
    report = audit(lambda X: X[:, 0] + X[:, 1], X, [1, 0], span={0: (2, 4)})
    assert report.features["x[0]"].covered == (1, 4) and report.features["x[0]"].unchecked == [2]


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_json_holds_the_report():
    X = pd.DataFrame({"a": [1.0, 3], 'b "é"': [0, 1], "c": 5}, index=["u", "v"])
    report = audit(lambda X: X['b "é"'] - X.a, X, [1, 1, -1])
    document = parse_strict_json(report.to_json())
    worst = {"feature": "a", "row": "u", "values": [1, 3], "predictions": [-1, -3]}
    worst |= {"output": "prediction", "amount": 2}
    features = document.pop("features")
    totals = {"clean": False, "rows": 2, "rows_affected": 1, "rows_unchecked": 1}
    assert document == totals | {"worst": worst} and list(features) == list(X)
    assert features["a"] == {
        "direction": 1,
        "rows_affected": 1,
        "rows_unchecked": 0,
        "worst": worst,
        "covered": [1, 3],
        "points": 2,
        "dense_sample": None,
    }
    assert features["c"]["rows_unchecked"] == 1 and features["c"]["covered"] is None
    assert parse_strict_json(audit(lambda X: X.a, X, {"a": 1}).to_json())["clean"] is True


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([-math.inf, math.inf], ["-Infinity", "Infinity"]),
        (np.array([0.5, 2], np.longdouble), [0.5, 2]),
        (pd.array([False, True]), [False, True]),
        (pd.array([1, 2**62 + 1], "Int64"), [1, 2**62 + 1]),
        (pd.to_datetime(["2020-01", "2021-02"]), ["2020-01-01T00:00:00", "2021-02-01T00:00:00"]),
        (pd.to_timedelta([1, 2], "D"), ["1 days 00:00:00", "2 days 00:00:00"]),
        (pd.cut([1, 3], [0, 2, 4]), ["(0, 2]", "(2, 4]"]),
    ],
)
def test_json_is_strict_for_any_value(column, expected):
    X = pd.DataFrame({"x": column}).set_axis(pd.MultiIndex.from_arrays([[1, 2], [math.nan] * 2]))
    report = audit(lambda rows: np.where(rows.x == X.x.iloc[0], math.inf, 0), X, [1])
    worst = parse_strict_json(report.to_json())["worst"]
    assert worst["values"] == expected and worst["row"] == [1, "NaN"]
    assert worst["amount"] == "Infinity"
