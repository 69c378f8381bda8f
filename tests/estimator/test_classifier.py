"""MonotoneClassifier: its interface, labels, weights, pickle and monotonicity."""

import io
import pickle
import pickletools
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import parametrize_with_checks

from cmtp2_ext import audit
from cmtp2_ext.estimator import MonotoneClassifier, _trainer
from cmtp2_ext.nn.classification import OrdinalNetwork

ROOT = Path(__file__).parents[2]
LEVELS = ["low", "medium", "high"]  # not in sorted order


def fit_small_model(X, y, directions=(1, 0), steps=3, **arguments):
    return MonotoneClassifier(directions, steps=steps, width=8, random_state=0).fit(
        X, y, **arguments
    )


def draw_classes(thresholds, row_count=200, seed=0):
    """Return rows, class indices and the true P(y > k) of a proportional odds model."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 2))
    exceedance = special.expit((2 * X[:, :1] - X[:, 1:]) - np.array(thresholds))
    return X, (rng.random((row_count, 1)) < exceedance).sum(1), exceedance


@pytest.fixture(autouse=True)
def validate_rarely(monkeypatch):
    monkeypatch.setattr(_trainer, "VALIDATION_COUNT", 1)  # for speed


@parametrize_with_checks([MonotoneClassifier(steps=30, width=8)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("thresholds", [[0.0], [6.0], [-3.0, 0.0, 0.3, 4.0]])
def test_probabilities_approach_the_truth(thresholds):
    X, y, _ = draw_classes(thresholds, 3000)
    model = fit_small_model(X, y, steps=120)
    X, _, expected = draw_classes(thresholds, 1000, seed=1)
    actual = model.predict_exceedance_proba(X)
    assert (abs(actual - expected).mean(0) < 0.2 * expected.std(0)).all()
    assert_allclose(actual.mean(0), expected.mean(0), rtol=0.2)
    assert_allclose(model.predict_proba(X)[:, :0:-1].cumsum(1)[:, ::-1], actual)


def test_a_rare_class_keeps_its_frequency():
    X, y, _ = draw_classes([9.0], 20_000)
    model = fit_small_model(X, y, steps=100)
    assert y.mean() < 0.002 and model.predict_proba(X)[:, 1].sum() == pytest.approx(y.sum(), 1e-3)
    assert np.corrcoef(model.decision_function(X), X @ [2, -1])[0, 1] > 0.9


def test_unconstrained_classes_need_no_order():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    X = 3 * np.array([[0, 0], [1, 0], [0.5, 0.87]])[y] + rng.normal(size=(600, 2))
    model = fit_small_model(X, np.array(list("abc"))[y], None, steps=100)
    # Midway between the first and the last class, an ordinal model would predict the second.
    assert_allclose(model.predict_proba([[0.75, 1.3]]), [[0.48, 0.04, 0.48]], atol=0.15)
    assert_allclose(model.predict_exceedance_proba(X)[:, 0], 1 - model.predict_proba(X)[:, 0])
    assert not hasattr(model, "decision_function")


@given(
    st.integers(0, 2**16), st.sampled_from([2, 3, 12]), st.sampled_from([0.1, 0.5, 2.0]), st.data()
)
def test_any_weights_keep_the_directions(seed, class_count, scale, data):
    directions = data.draw(st.lists(st.sampled_from([1, -1, 0]), min_size=2, max_size=2))
    generator = torch.Generator().manual_seed(seed)
    network = OrdinalNetwork([1, *directions], class_count, width=8, members=2, generator=generator)
    for parameter in network.double().requires_grad_(False).parameters():
        parameter.normal_(0, scale, generator=generator)
    x = torch.randn(200, 3, dtype=torch.float64, generator=generator)
    x *= 10.0 ** torch.randint(-1, 30, (200, 1), generator=generator).where(x[:, :1] > 1, 0)
    x[::7, 2] = torch.nan
    shift = torch.rand(200, 3, generator=generator) * torch.tensor(network.directions)
    before, after = (network.compute_probabilities(network.output(v)) for v in (x, x + shift))
    assert (before >= 0).all() and torch.allclose(before.sum(1), x.new_ones(200))
    assert (after.cumsum(1) <= before.cumsum(1) + 1e-12).all()
    assert (after.argmax(1) >= before.argmax(1)).all()


def test_contradicting_data_warn_and_keep_the_direction():
    X, y, _ = draw_classes([-1, 1])
    with pytest.warns(UserWarning, match=r"directions is -1 for column 'x\[0\]'"):
        model = fit_small_model(X, y, [-1, -1], steps=30)
    for predict in (model.predict_exceedance_proba, model.predict):
        assert audit(predict, X[:20], [-1, -1], span={0: (-1e30, 1e30)}).clean


@pytest.mark.parametrize(
    ("ordered_classes", "convert"),
    [
        ([False, True], np.array),
        (["bad", "good"], list),
        (["bad", "good"], lambda y: pd.Series(pd.Categorical(y, ["good", "bad"]))),
        (["low", "high"], lambda y: pd.Categorical(y, LEVELS, ordered=True)),
        ([-5, 2, 10], torch.tensor),
        ([-5, 2, 10], lambda y: pd.Series(y, dtype="category")),
        ([2**60, 2**60 + 1], lambda y: pd.Series(y, dtype="Int64")),
        ([2.5, 1.5, 0.5], lambda y: pd.Categorical(y, [2.5, 1.5, 0.5], ordered=True)),
        ([pd.Interval(2, 10), pd.Interval(10, 20), pd.Interval(20, 100)], pd.Series),
        (LEVELS, lambda y: pd.Series(y, dtype=pd.CategoricalDtype(["none", *LEVELS], True))),
        (LEVELS, lambda y: pl.Series(y, dtype=pl.Enum(LEVELS))),
        (LEVELS, lambda y: pa.array(pd.Categorical(y, LEVELS, ordered=True))),
        (["bad", "good"], lambda y: pa.chunked_array([y])),
    ],
)
def test_label_type_does_not_change_the_fit(ordered_classes, convert):
    X, indices, _ = draw_classes(range(len(ordered_classes) - 1), 40)
    expected = fit_small_model(X, indices, steps=1)
    model = fit_small_model(X, convert([ordered_classes[i] for i in indices]), steps=1)
    assert model.ordered_classes_.tolist() == ordered_classes
    assert model.classes_.tolist() == sorted(ordered_classes)
    assert model.predict(X).tolist() == [ordered_classes[i] for i in expected.predict(X)]
    ranks = [ordered_classes.index(label) for label in model.classes_]
    assert_array_equal(model.predict_proba(X), expected.predict_proba(X)[:, ranks])
    if len(ordered_classes) == 2:
        assert_allclose(special.expit(model.decision_function(X)), model.predict_proba(X)[:, 1])


def test_log_loss_reads_an_ordered_category_correctly():
    X, indices, _ = draw_classes([-2, 0])
    y = pd.Categorical.from_codes(indices, LEVELS, ordered=True)
    actual = log_loss(y, fit_small_model(X, y).predict_proba(X))
    assert actual == pytest.approx(log_loss(indices, fit_small_model(X, indices).predict_proba(X)))


def test_weights_equal_copies_and_zero_drops_a_row():
    X, y, _ = draw_classes([0], 60)
    weight = np.arange(60) % 4
    labels = np.where(weight > 0, np.array(["no", "yes"])[y], np.resize([None, "maybe", None], 60))
    weighted = fit_small_model(X, labels, sample_weight=weight)
    repeated = fit_small_model(X.repeat(weight, 0)[::-1], y.repeat(weight)[::-1])
    assert weighted.classes_.tolist() == ["no", "yes"]
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X))


def test_groups_prevent_memorizing_entities(monkeypatch):
    monkeypatch.setattr(_trainer, "VALIDATION_COUNT", 8)
    rng = np.random.default_rng(0)
    groups = np.arange(40).repeat(15)
    X = rng.normal(size=(40, 6))[groups] + rng.normal(0, 0.01, (600, 6))
    new_rows = rng.normal(size=(300, 6))
    grouped, ungrouped = (
        fit_small_model(X, groups % 2, None, 80, groups=labels).decision_function(new_rows).std()
        for labels in (groups, None)
    )
    assert grouped < 0.5 < 1 < ungrouped


def test_bad_input_keeps_the_earlier_fit():
    X, y, _ = draw_classes([0], 300)
    model = fit_small_model(X, y)
    expected = model.predict_proba(X)
    for arguments, message in [
        ({"y": np.resize(LEVELS, 300)}, "directions needs an order of the classes"),
        ({"y": ["only"] * 300}, "two classes, got one class, 'only'"),
        ({"y": y, "sample_weight": y}, "two classes, got one class, 1"),
        ({"y": X[:, 0]}, "y is continuous"),
        ({"y": np.arange(300)}, "300 classes, past the limit of 256"),
        ({"y": ["a", 1] * 150}, "y mixes numbers and text"),
        ({"y": ["a", "b", None] * 100}, "first in row 2"),
        ({"y": y[1:]}, "y must have one value for each"),
        ({"y": np.c_[y, y]}, "y must have one value for each"),
        ({"y": y, "groups": np.zeros(300)}, "groups must have at least two"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, **arguments)
        assert_array_equal(model.predict_proba(X), expected)


def test_keyboard_interrupt_keeps_the_earlier_fit(monkeypatch):
    X, y, _ = draw_classes([0], 60)
    model = fit_small_model(X, y)
    expected = pickle.dumps(model)
    train_network = _trainer.train_network

    def train_and_interrupt(*arguments):
        train_network(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(_trainer, "train_network", train_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(pd.DataFrame(X, columns=["a", "b"]), np.arange(60) % 3)
    assert pickle.dumps(model) == expected


def test_format_1_pickle_gives_stored_predictions():
    X, cases = pickle.loads((ROOT / "tests/data/classifier_format_1.pickle").read_bytes())
    assert [len(model.classes_) for model, *_ in cases] == [2, 3, 4]  # The last has no order.
    for model, probabilities, labels in cases:
        for copy in (model, pickle.loads(pickle.dumps(model))):
            assert_allclose(copy.predict_proba(X), probabilities)
            assert copy.predict(X).tolist() == labels


def test_pickle_references_no_private_module():
    model = fit_small_model(*draw_classes([0], 40)[:2])
    pickletools.dis(pickle.dumps(model), listing := io.StringIO())
    assert listing.getvalue().count("cmtp2_ext") == 1 and "torch" not in listing.getvalue()
    with pytest.raises(ValueError, match="MonotoneClassifier is stored in format 2"):
        MonotoneClassifier().__setstate__(model.__getstate__() | {"format": 2})


@pytest.mark.large
def test_credit_example_plots_audits_and_exports(tmp_path, monkeypatch):
    monkeypatch.undo()
    reports = runpy.run_path(ROOT / "examples/credit.py")["main"](tmp_path)
    assert reports["monotone"].clean and reports["unconstrained LightGBM"].rows_affected > 0.5
    assert (tmp_path / "credit.png").exists() and (tmp_path / "credit.onnx").exists()
