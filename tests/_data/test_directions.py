import numpy as np
import pandas as pd
import pytest
import torch

from cmtp2_ext._data.directions import Directions

NAMES = ["area", "zip", "age"]


@pytest.mark.parametrize(
    "directions",
    [
        [1, 0, -1],
        (True, False, -1.0),
        np.array([1, 0, -1]),
        torch.tensor([1.0, 0, -1]),
        {"age": -1, "area": 1},
        {2: -1, np.int64(0): 1, 1: 0},
        {"area": 1, 2: -1},
        pd.Series({"age": -1, "area": 1}),
    ],
)
def test_all_input_forms_parse_equally(directions):
    frame = pd.DataFrame(columns=NAMES)
    for parsed in Directions(directions, np.array(NAMES)), Directions(directions, data=frame):
        assert list(parsed.constrained.items()) == [(0, 1), (2, -1)]
        assert parsed.get_signs(3) == (1, 0, -1)
        assert repr(parsed) == "{'area': 1, 'age': -1}"


def test_index_mapping_accepts_any_sufficient_width():
    parsed = Directions({1: -1})
    assert (parsed.column_count, parsed.get_signs(4), parsed.get_label(1)) == (
        None,
        (0, -1, 0, 0),
        "x[1]",
    )
    with pytest.raises(ValueError, match="1 features, but directions names column 1"):
        parsed.get_signs(1)


def test_integer_labels_are_names():
    frame = pd.DataFrame(columns=[2, 7, 1])
    assert Directions({2: 1}, data=frame).constrained == {0: 1}
    with pytest.raises(ValueError, match="none of the columns"):
        Directions({0: 1}, data=frame)


@pytest.mark.parametrize("directions", [None, {}, [0, 0]])
def test_all_free_accepts_no_constraint(directions):
    assert Directions(directions, data=np.zeros((5, 2)), all_free=True).get_signs(2) == (0, 0)


@pytest.mark.parametrize(
    ("directions", "options", "message"),
    [
        ([0, 0], {}, "constrain some"),
        ([1, 2], {}, r"got 2 for x\[1\]"),
        (torch.ones(2, 1), {}, "must give 1"),
        ({0: pd.NA}, {}, "must give 1"),
        ("+-", {}, "must list"),
        ({1, -1}, {}, "must list"),
        (1, {}, "must list"),
        ({"area": 1}, {}, "no names"),
        ({"aera": 1}, {"names": NAMES}, "'aera'.*did you mean 'area'"),
        ({"area": 1, 0: -1}, {"names": NAMES}, "area twice"),
        ({-1: 1}, {}, "count from 0"),
        ({3: 1}, {"names": NAMES}, "from 0 to 2"),
        ([1, 1], {"names": NAMES}, "3 feature names, but directions has 2"),
        (None, {"data": np.zeros((5, 3))}, "3 features, but directions was not given"),
        ({0: 1}, {"names": NAMES, "data": np.zeros((5, 2))}, "2 features, but names has 3"),
        ([1], {"data": np.zeros(5)}, "must have shape"),
        ([1, 1], {"names": "ab"}, "one name for each"),
        ([1, 1], {"names": ["a", "a"]}, "distinct"),
        ({0: 1}, {"names": NAMES[::-1], "data": pd.DataFrame(columns=NAMES)}, "leave names out"),
    ],
)
def test_invalid_directions_raise(directions, options, message):
    with pytest.raises(ValueError, match=message):
        Directions(directions, **options)
