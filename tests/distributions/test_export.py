"""A network with its head and its quantiles, through torch.compile, torch.export and ONNX."""

import pytest
import torch
from helpers.targets import GRIDS, get_grid
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import CumulativeSoftmaxHead, LogisticHead, NormalHead, metrics

HEADS = [CumulativeSoftmaxHead, NormalHead, LogisticHead]
DYNAMIC_SHAPES = ({0: torch.export.Dim("rows")},)


class Forecast(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.network, self.head = nn.Linear(3, head.in_features), head

    def forward(self, x):
        output = self.network(x)
        d = self.head.distribution(output)
        return self.head(output), metrics.quantiles(d, [1e-4, 0.05, 0.5, 0.8, 0.999]), d.mean


def assert_outputs_close(actual, expected):
    assert_close(tuple(map(torch.as_tensor, actual)), expected, rtol=1e-4, atol=1e-5)


def run_onnx(model, x):
    runtime = pytest.importorskip("onnxruntime", reason="onnxruntime has no build for Python 3.15")
    onnx = torch.onnx.export(
        model, (x[:5],), dynamic_shapes=DYNAMIC_SHAPES, verbose=False
    ).model_proto
    return runtime.InferenceSession(onnx.SerializeToString()).run(None, {"x": x.numpy()})


@pytest.mark.parametrize("head", HEADS)
def test_torch_export_matches_eager(head):
    model, x = Forecast(head(get_grid("zeros"))).eval(), 2 * torch.randn(200, 3)
    assert_outputs_close(
        torch.export.export(model, (x[:5],), dynamic_shapes=DYNAMIC_SHAPES).module()(x), model(x)
    )


@pytest.mark.parametrize("head", HEADS)
def test_onnx_matches_eager(head):
    model, x = Forecast(head(get_grid("zeros"))).eval(), 2 * torch.randn(200, 3)
    assert_outputs_close(run_onnx(model, x), model(x))


@pytest.mark.large
@pytest.mark.parametrize("kind", GRIDS)
def test_onnx_matches_eager_on_every_grid(kind):
    model, x = Forecast(CumulativeSoftmaxHead(get_grid(kind))).eval(), 2 * torch.randn(200, 3)
    assert_outputs_close(run_onnx(model, x), model(x))


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_compile_matches_eager(head, backend):
    model, x, y = Forecast(head(get_grid("counts"))), torch.randn(50, 3), torch.arange(50.0)

    def step(x, y):
        output = model.network(x)
        loss = model.head.nll(output, y, event=y < 30, weight=y) + model.head.nll(output, y)
        return *model(x), loss, model.head.distribution(output).log_prob(y)

    torch.compiler.reset()
    assert_outputs_close(torch.compile(step, fullgraph=True, backend=backend)(x, y), step(x, y))
