"""export_onnx, against predict in onnxruntime. An export takes seconds, so most tests are large."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from helpers.estimators import (
    HOUSE_DIRECTIONS,
    draw_houses,
    draw_linear,
    fit_small_model,
    load_stored,
)
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

from cmtp2_ext._data.directions import Directions
from cmtp2_ext._data.features import FeatureEncoder, Features
from cmtp2_ext.estimator import MonotoneClassifier, MonotoneRegressor, _onnx_graph
from cmtp2_ext.estimator._onnx_inputs import InputGraph

LEVELS = [1e-6, 0.05, 0.5, 0.9, 1 - 1e-6]
TOLERANCES = {"rtol": 1e-5, "atol": 1e-6}


def create_session(model):
    onnx.checker.check_model(model, full_check=True)
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(model.SerializeToString(), options)


def run_session(session, X):
    """Convert the columns as the docstring of export_onnx says, and return the outputs by name."""
    inputs = {}
    for node in session.get_inputs():
        column = X[node.name] if isinstance(X, pd.DataFrame) else pd.DataFrame(X)
        if node.type == "tensor(string)":
            inputs[node.name] = column.astype("string").to_numpy(object, na_value="")
            continue
        if column.ndim == 1 and column.dtype.kind == "M":
            column = (column - pd.Timestamp(0, tz=column.dt.tz)).dt.total_seconds()
        inputs[node.name] = column.to_numpy(float, na_value=np.nan)
    names = [node.name for node in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def export_and_compare(model, X, tmp_path):
    model.export_onnx(tmp_path / "model.onnx", LEVELS, coverage=0.8)
    session = create_session(onnx.load(tmp_path / "model.onnx"))
    for rows in (X, X[:1]):
        mean, quantiles, interval = run_session(session, rows).values()
        assert_allclose(mean, model.predict(rows), **TOLERANCES)
        assert_allclose(quantiles, model.predict_quantiles(rows, LEVELS), **TOLERANCES)
        assert_allclose(interval, model.predict_interval(rows, 0.8), **TOLERANCES)
    return session


def draw_new_houses():
    X, _ = draw_houses(200, seed=3)
    X.iloc[:4, 3] = ["Fir", None, " elm", "OAK."]
    X.iloc[4, 1], X.iloc[5, 2], X.iloc[6:8, 0], X.iloc[8, 6] = pd.NaT, None, [1e300, -1e300], np.nan
    return X


def encode_in_onnx(training_values, values):
    """Return the codes of the exported lookup, and the fitted encoder."""
    features = Features(pd.DataFrame({"a": training_values}))
    directions = Directions(None, data=features, all_free=True)
    encoder, _ = FeatureEncoder.fit_encode(features, directions, torch.ones(features.shape[0]))
    graph = InputGraph(encoder, "_")
    output = onnx.helper.make_tensor_value_info(graph.output, onnx.TensorProto.DOUBLE, [None, 1])
    model = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "inputs", graph.inputs, [output]),
        opset_imports=[onnx.helper.make_opsetid(*pair) for pair in [("", 20), ("ai.onnx.ml", 4)]],
        ir_version=10,
    )
    return run_session(create_session(model), pd.DataFrame({"a": values}))[graph.output], encoder


TEXTS = ["Zürich", "a.b", "a|b", "(0, 2]", "St.", "None", "x" * 300, "二", "\\d+", "  "]
VARIANTS = ["ZÜRICH ", unicodedata.normalize("NFD", "Zürich"), "axb", "a", "st", "none.", "1", " "]
MANY_LEVELS = [f"level {index}" for index in range(300)]


@pytest.mark.parametrize(
    ("training_values", "values"),
    [
        (TEXTS * 2, TEXTS + VARIANTS),
        (["none", ".", None] * 2, [".", None, "None", "c"]),
        (MANY_LEVELS * 2, [level.upper() for level in MANY_LEVELS]),
        (list("abc"), ["a", "d", None]),
        (pd.Categorical([3, 0.1, None] * 2), [3, 0.1, float(np.float32(0.1)), 4, None]),
        (pd.Categorical([2**60, 2**60 + 1] * 2), [2**60 + 1, 2**60, 5]),
        (pd.cut([1, 3, 5], [0, 2, 4, 6]), pd.cut([5, 1, 9], [0, 2, 4, 6])),
        (pd.Categorical(pd.to_datetime(["2020", "2021"] * 2)), pd.to_datetime(["2021", "2022"])),
    ],
)
def test_level_lookup_matches_the_encoder(training_values, values):
    codes, encoder = encode_in_onnx(training_values, values)
    assert_array_equal(codes, encoder.encode(pd.DataFrame({"a": values}), "model"))


def test_level_for_which_predict_raises_is_invalid():
    codes, _ = encode_in_onnx(["ab", "AB"] * 2, ["Ab", "ab"])
    assert np.isinf(codes).ravel().tolist() == [True, False]
    codes, _ = encode_in_onnx(pd.Categorical(["a", "b"], ordered=True), ["b", "c", None])
    assert_array_equal(codes.ravel(), [1, np.inf, np.nan])


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("count", [1, 7, 8])
def test_binary_search_matches_bucketize(count, right):
    boundaries = torch.arange(count).double() // 2
    values = torch.tensor([-np.inf, *np.arange(-1, 5, 0.5), np.inf]).double().view(2, -1)
    actual = _onnx_graph._bucketize(values, boundaries, right=right)
    assert actual.equal(torch.bucketize(values, boundaries, right=right))


def test_bad_arguments_write_nothing(tmp_path):
    model, *_ = load_stored("estimator_format_1")
    with pytest.raises(NotFittedError):
        MonotoneRegressor().export_onnx(tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="levels must be"):
        model.export_onnx(tmp_path / "model.onnx", [50])
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        model.export_onnx(tmp_path / "absent/model.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("labels", "directions"),
    [
        (["low", "middle", "high"], HOUSE_DIRECTIONS),
        pytest.param([False, True], HOUSE_DIRECTIONS, marks=pytest.mark.large),
        pytest.param(["b", "c", "a"], None, marks=pytest.mark.large),
    ],
)
def test_class_probabilities_match(labels, directions, tmp_path):
    X, y = draw_houses(100)
    y = pd.qcut(y, len(labels), labels)
    model = MonotoneClassifier(directions, steps=10, width=8, random_state=0)
    model.fit(X, y if directions else y.astype(str)).export_onnx(tmp_path / "model.onnx")
    session, X = create_session(onnx.load(tmp_path / "model.onnx")), draw_new_houses()
    assert_allclose(run_session(session, X)["probabilities"], model.predict_proba(X), **TOLERANCES)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == sorted(labels)


@pytest.mark.large
def test_mixture_with_a_point_mass_and_bounds_matches(tmp_path, capfd):
    model, *_ = load_stored("estimator_format_2")
    X = np.random.default_rng(0).normal(size=(300, 2)) * np.logspace(-1, 3, 300)[:, None]
    X[::7, 0] = np.nan
    model.calibrate_intervals(X[:50], np.linspace(0, 30, 50))
    session = export_and_compare(model, X, tmp_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["levels"]) == LEVELS
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]
    assert (
        Path(__file__).parents[2].as_posix().encode() not in (tmp_path / "model.onnx").read_bytes()
    )
    assert capfd.readouterr() == ("", "")


@pytest.mark.large
def test_format_1_pickle_matches(tmp_path):
    export_and_compare(load_stored("estimator_format_1")[0], draw_new_houses(), tmp_path)


@pytest.mark.large
def test_every_column_kind_and_name_matches(tmp_path):
    names = {"rooms": "mean", "garden": "_x", "town": "size in m² ($)"}
    X, y = draw_houses()
    model = fit_small_model(X.rename(columns=names).assign(empty=np.nan), y, HOUSE_DIRECTIONS)
    X = draw_new_houses().rename(columns=names).assign(empty=np.inf)
    session = export_and_compare(model, X, tmp_path)
    invalid = X[:3].assign(area=[np.inf, 50, 50], grade=["top", "unknown", "low"])
    outputs = run_session(session, invalid)
    assert list(outputs) == ["mean_", "quantiles", "interval"]
    for output in outputs.values():
        assert np.isnan(output[:2]).all() and np.isfinite(output[2]).all()


TARGETS = {
    "counts": lambda y: (40 * y).round().clip(0),
    "binary": lambda y: y > 0.5,
    "capped": lambda y: y.clip(max=0.6),
    "interior point mass": lambda y: np.where(abs(y - 0.5) < 0.2, 0, y - 0.5),
    "two modes": lambda y: y + 5 * (np.arange(len(y)) % 2),
    "large offset": lambda y: 1e9 + y,
    "censored": lambda y: y + 1,
}


@pytest.mark.large
@pytest.mark.parametrize("kind", TARGETS)
def test_every_model_form_matches(kind, tmp_path):
    X, y = draw_linear()
    event = X[:, 1] < 0.7 if kind == "censored" else None
    model = fit_small_model(X + 1e9, TARGETS[kind](y), [1, 0], event=event)
    model.calibrate_intervals(X[:50] + 1e9, TARGETS[kind](y[:50]) * 1.1, event=y[:50] < 0.9)
    export_and_compare(model, draw_linear(seed=1)[0] * 3 - 1 + 1e9, tmp_path)
