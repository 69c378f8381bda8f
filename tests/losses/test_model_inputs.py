"""The losses on missing values and extra model inputs."""

import collections
import dataclasses
import itertools
import math
import types

import pytest
import torch
from helpers.models import (
    FunctionModel,
    assert_same_value_and_grads,
    build_additive_model,
    build_diagnosis_loss,
    build_mlp,
    compute_normal_log_cdf,
    compute_parameter_grads,
)
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss, CMTP2Loss
from cmtp2_ext.losses.inputs import FROZEN_DICT
from cmtp2_ext.losses.orders import ORDERS

LOSSES = [AxisTP2Loss, CMTP2Loss]


def insert_nan(x, fraction=0.2):
    return x.masked_fill(torch.rand(x.shape) < fraction, math.nan)


def wrap_with_imputation(inner):
    return nn.Sequential(FunctionModel(torch.nan_to_num), inner).eval()


@pytest.mark.parametrize("loss", [*LOSSES, build_diagnosis_loss])
@pytest.mark.parametrize("weights", [(1,), (1, 2)])
def test_missing_values_cause_no_spurious_violation(loss, weights):
    x = insert_nan(torch.randn(40, len(weights)))
    assert loss({0: 1})(wrap_with_imputation(build_additive_model(*weights)), x) < 1e-14


def test_missing_values_do_not_change_binary_feature_loss():
    model, x = wrap_with_imputation(build_additive_model(-1, 0)), torch.randint(2, (50, 2)).double()
    expected = AxisTP2Loss([1, 0])(model, x)
    assert expected > 0.01
    assert_close(AxisTP2Loss([1, 0])(model, insert_nan(x)), expected)
    assert not model[0].calls[-1][:, 0].isnan().any()


@pytest.mark.parametrize("order", ORDERS)
def test_chain_excludes_missing_rows(order):
    model = build_mlp(1)
    x = insert_nan(torch.randn(30, 1).double())
    loss = AxisTP2Loss([1], order=order)
    actual, expected = loss(model, x), loss(model, x[~x[:, 0].isnan()])
    assert expected > 0
    assert_same_value_and_grads(actual, expected, model)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("column_count", [1, 2])
def test_all_missing_feature_gives_zero(loss, column_count):
    assert (
        loss({0: 1})(
            wrap_with_imputation(build_mlp(column_count)), torch.full((9, column_count), math.nan)
        )
        < 1e-15
    )


def test_missing_feature_is_unconstrained_within_pair():
    model, x = wrap_with_imputation(build_mlp(2)), insert_nan(torch.randn(7, 2).double(), 0.3)
    expected = 0
    for pair in itertools.combinations(x, 2):
        pair = torch.stack(pair)
        signs = torch.tensor([1, -1]) * ~pair.isnan().any(0)
        expected += CMTP2Loss(signs)(model, pair.nan_to_num()) / 21 if signs.any() else 0
    assert_close(CMTP2Loss([1, -1], chunk_size=8)(model, x), expected)


@dataclasses.dataclass(frozen=True)
class Box:
    value: object


Pair = collections.namedtuple("Pair", "first second")


class NestedInputModel(nn.Module):
    """Calls ``inner`` on the concatenated columns of its nested inputs."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, pair, metadata, *, extra):
        assert metadata == ["label", 3]
        return self.inner(torch.cat([x, pair.second[0], extra["box"].value[:, 0]], 1))


@pytest.mark.parametrize("loss", [AxisTP2Loss({0: -1}), CMTP2Loss({0: -1}, chunk_size=16)])
@pytest.mark.parametrize(
    "mapping_type", [dict, collections.UserDict, types.MappingProxyType, FROZEN_DICT]
)
def test_extra_inputs_are_indexed_like_free_columns(loss, mapping_type):
    model, x = build_mlp(), torch.randn(10, 3, dtype=torch.float64, requires_grad=True)
    extra = mapping_type({"box": Box(x[:, None, 2:])})
    torch.manual_seed(1)
    nested, received_types = NestedInputModel(model), set()
    nested.register_forward_pre_hook(
        lambda module, args, kwargs: received_types.add(type(kwargs["extra"])), with_kwargs=True
    )
    actual = loss(nested, x[:, :1], Pair(None, [x[:, 1:2]]), ["label", 3], extra=extra)
    assert received_types == {mapping_type}
    torch.manual_seed(1)
    expected = loss(model, x)
    assert expected > 0 and len(extra["box"].value) == 10
    results = [(v, torch.autograd.grad(v, [x, *model.parameters()])) for v in (actual, expected)]
    assert_close(*results)


class HistoryModel(nn.Module):
    def forward(self, x, history):
        return compute_normal_log_cdf(history.sum(1).double() - x[:, 0])


@pytest.mark.parametrize("loss", LOSSES)
def test_per_row_extra_input_disables_single_chain_path(loss):
    price, history = torch.rand(20, 1), torch.randn(20, 4)
    assert loss([-1])(HistoryModel(), price, history) < 1e-14
    assert loss([1])(HistoryModel(), price, history=history) > 0.01
    with pytest.raises(ValueError, match=r"kwargs\['history'\] must have one row for each row"):
        loss([-1])(HistoryModel(), price, history=history.T)


@pytest.mark.parametrize(
    "loss", [AxisTP2Loss({0: 1}, order="hazard", span={0: (0, 1)}), CMTP2Loss({0: 1})]
)
@pytest.mark.parametrize("column_count", [1, 2])
def test_losses_read_no_values_on_accelerator(loss, column_count):
    x = torch.empty(8, column_count, dtype=torch.float64, device="meta")
    model = nn.Sequential(nn.Linear(column_count, 4), nn.LogSigmoid()).double().to("meta")
    assert loss(model, x).is_meta and AxisTP2Loss({0: 1})(model, x).is_meta


class MultiHorizonModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.submodels = nn.ModuleList([build_mlp(), build_mlp()])

    def forward(self, x, extra):
        x = torch.cat([x, extra["history"]], 1).nan_to_num()
        return torch.stack([submodel(x) for submodel in self.submodels], 1)


NAMED_OPTIONS = {"directions": {"price": -1}, "names": ["price", "size"], "grid_dims": 1}


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.large)]
)
@pytest.mark.parametrize(
    "loss",
    [
        AxisTP2Loss(**NAMED_OPTIONS, order="likelihood_ratio", span={"price": (-4, 4)}),
        CMTP2Loss(**NAMED_OPTIONS, chunk_size=30),
    ],
)
def test_all_options_compile_without_graph_break(loss, backend):
    model, x, results = MultiHorizonModel(), insert_nan(torch.randn(10, 3).double()), []

    def compute_loss(x):
        return loss(model, x[:, :2], {"history": x[:, 2:]})

    torch.compiler.reset()
    for run in (compute_loss, torch.compile(compute_loss, fullgraph=True, backend=backend)):
        torch.manual_seed(0)
        with torch._inductor.config.patch(fallback_random=True):
            results.append((value := run(x), compute_parameter_grads(value, model)))
    assert value > 0
    assert_close(*results)


def test_compiled_chain_skips_missing_rows_and_validates_output():
    model, x, loss = build_mlp(1), insert_nan(torch.randn(10, 1).double()), AxisTP2Loss()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(compiled(model, x), loss(model, x))
    with pytest.raises(ValueError, match="the top"):
        compiled(nn.Sequential(model, nn.LogSoftmax(1)), x)
