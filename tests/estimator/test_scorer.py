"""crps_scorer in scikit-learn's model selection."""

import pickle

import numpy as np
import pytest
import sklearn
from helpers.estimators import draw_linear
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from cmtp2_ext import metrics
from cmtp2_ext.estimator import MonotoneRegressor, crps_scorer

pytestmark = pytest.mark.filterwarnings("error", "ignore:directions is -1")

X, Y = draw_linear(80)
WEIGHT, EVENT = 1.0 + 9 * (X[:, 0] > 0.5), X[:, 1] < 0.8
TRAIN, TEST = np.arange(50), np.arange(50, 80)
SPLITS = [(TRAIN, TEST)]


def create_model(steps=2):
    return MonotoneRegressor([1, 0], steps=steps, width=8, random_state=0)


def compute_score(model, X=X, **arguments):
    arguments = {name: values[TEST] for name, values in arguments.items()}
    return -metrics.crps(model.predict_distribution(X[TEST]), Y[TEST], **arguments).item()


def test_search_through_a_pipeline_selects_the_true_direction():
    grid = {"monotoneregressor__directions": [[-1, 0], [1, 0]]}
    pipeline = make_pipeline(StandardScaler(), create_model(30))
    search = GridSearchCV(pipeline, grid, scoring=crps_scorer, cv=SPLITS).fit(X, Y)
    assert search.best_index_ == 1
    stored = pickle.dumps(search)
    assert b"estimator.scorer" not in stored
    assert pickle.loads(stored).score(X, Y) == crps_scorer(search, X, Y)


def test_nested_meta_estimators_are_unwrapped():
    inner = make_pipeline("passthrough", make_pipeline(create_model()))
    search = GridSearchCV(inner, {}, scoring=crps_scorer, cv=[(TRAIN[:30], TRAIN[30:])])
    pipeline = make_pipeline(StandardScaler(), search)
    result = cross_validate(pipeline, X, Y, scoring=crps_scorer, cv=SPLITS, return_estimator=True)
    scaler, search = fitted = result["estimator"][0]
    expected = compute_score(search.best_estimator_[-1][-1], scaler.transform(X))
    assert_allclose(result["test_score"], expected)
    assert_allclose(crps_scorer(FrozenEstimator(fitted), X[TEST], Y[TEST]), expected)


@pytest.mark.parametrize("scoring", [crps_scorer, {"score": crps_scorer, "r2": "r2"}])
def test_search_passes_sample_weight_without_routing(scoring):
    search = GridSearchCV(create_model(), {}, scoring=scoring, cv=SPLITS, refit=False)
    model = create_model().fit(X[TRAIN], Y[TRAIN], WEIGHT[TRAIN])
    scores = search.fit(X, Y, sample_weight=WEIGHT).cv_results_["mean_test_score"]
    assert_allclose(scores, compute_score(model, weight=WEIGHT))


def test_routing_passes_sample_weight_and_event():
    with sklearn.config_context(enable_metadata_routing=True):
        model = create_model().set_fit_request(sample_weight=True, event=True)
        result = cross_validate(
            make_pipeline(clone(model)),
            X,
            Y,
            scoring=crps_scorer,
            cv=SPLITS,
            params={"sample_weight": WEIGHT, "event": EVENT},
            return_estimator=True,
        )
    model = result["estimator"][0][-1]
    assert_allclose(result["test_score"], compute_score(model, weight=WEIGHT, event=EVENT))
    with pytest.raises(ValueError, match="got no event"):
        crps_scorer(model, X, Y)


def test_estimator_without_a_distribution_raises():
    with pytest.raises(TypeError, match=r"predict_distribution.* got LinearRegression"):
        crps_scorer(make_pipeline(LinearRegression()).fit(X, Y), X, Y)
