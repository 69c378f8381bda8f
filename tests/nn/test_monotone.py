"""The guarantee holds for any weights, and the network fits into torch's machinery."""

import copy
import math
import pickle
from pathlib import Path

import pytest
import torch
from helpers.targets import GRIDS, get_grid, make_midpoints
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.testing import assert_close

from cmtp2_ext import (
    AxisTP2Loss,
    Binned,
    MonotoneNetwork,
    TransformationHead,
    chain_penalty,
    metrics,
    tail_dense_thresholds,
)

DIRECTIONS = [1, -1, 0, 1]
LEVELS = [1e-6, 0.05, 0.3, 0.5, 0.95, 1 - 1e-6]
every_grid = pytest.mark.parametrize("kind", GRIDS)


def build_random_network(kind="positive", scale=0.5, **options):
    net = MonotoneNetwork(DIRECTIONS, get_grid(kind), width=16, **options).double()
    for parameter in net.parameters():
        parameter.data.normal_(0, scale)
    return net.requires_grad_(False)


def build_sweeps(column, values):
    """[rows, values, features], in the order in which the outcome should rise."""
    x = 2 * torch.randn(20, 1, 4, dtype=torch.float64)
    x[torch.rand(x.shape) < 0.1] = math.nan
    x = x.repeat(1, len(values), 1)
    x[..., column] = values * DIRECTIONS[column]
    return x


@every_grid
@pytest.mark.parametrize("members", [1, 3])
def test_all_four_orders_hold_for_any_weights(kind, members):
    net = build_random_network(kind, 0.3, members=members, x=torch.randn(50, 4).exp())
    for column in (0, 1, 3):
        x = build_sweeps(column, 3 * torch.randn(12, dtype=torch.float64).sort().values)
        location, log_scale = net.output(x).split(1, -1)
        z = (net.head.transformation().heights[:-1] - location) / log_scale.exp()
        log_cdf, log_survival = net(x), nn.functional.pad(nn.functional.logsigmoid(-z), (1, 0))
        assert_close(log_cdf[..., :-1].exp() + log_survival[..., 1:].exp(), torch.ones_like(z))
        steps = nn.functional.pad((-(-z.diff()).expm1()).log(), (1, 1))
        assert_close((log_mass := log_cdf + log_survival + steps).exp().sum(-1).mean().item(), 1.0)
        for log_values in (log_cdf, log_survival, log_mass):
            assert chain_penalty(log_values, None) < 1e-12
        assert (
            chain_penalty(log_mass.flip(1), None) > 1e-4
        )  # The penalty detects the reverse order.


@every_grid
@pytest.mark.parametrize("scale", [0.3, 3])
def test_extrapolated_predictions_are_finite_and_ordered(kind, scale):
    net, far = build_random_network(kind, scale), torch.logspace(-1, 300, 12, dtype=torch.float64)
    for column in (0, 1, 3):
        d = net.distribution(build_sweeps(column, torch.cat([-far.flip(0), far])))
        values = torch.cat([metrics.quantiles(d, LEVELS), d.mean[..., None]], -1)
        assert (values.isfinite() | net.head.grid.horizon.isfinite() & (values > 0)).all()
        values = values.clamp_max(1e300)
        assert (values.diff(dim=1) >= -1e-9 * values[:, 1:].abs().clamp_min(1)).all()
        assert (values[..., :-1].diff() >= 0).all()


def test_only_free_features_change_the_spread():
    net, x = build_random_network(), torch.randn(30, 4, dtype=torch.float64).requires_grad_()
    location, log_scale = net.output(x).sum(0)
    spread, centre = (
        torch.autograd.grad(v, x, retain_graph=True)[0] for v in (log_scale, location)
    )
    assert not spread[:, [0, 1, 3]].any() and spread[:, 2].all()
    assert centre.all()


@every_grid
def test_distribution_agrees_with_log_cdf(kind):
    head = TransformationHead(get_grid(kind)).double()
    for parameter in head.parameters():
        parameter.data.normal_(0, 0.2)
    output = torch.tensor([[-2.5, -1.0], [0.3, -0.3], [3.5, -1.0]], dtype=torch.float64)
    d, log_values, grid = head.distribution(output), head(output), head.grid
    assert_close(d.cdf(grid.thresholds[:-1, None]).T, log_values[:, :-1].exp())

    p = make_midpoints(20_000).double()[:, None]
    y = d.icdf(p)
    cdf_left, cdf_right = d.cdf_jump(y)
    rounded = y.abs() < 1e-9  # to the floor at 0
    assert ((cdf_left <= p + 1e-7) & (p <= cdf_right + 1e-7) | rounded).all()
    assert_close(d.mean, y.clamp_max(grid.horizon).mean(0), rtol=0.02, atol=0.02)

    y = y[7777::2001]
    jump, density = d.cdf_jump(y), (d.cdf(y + 1e-7) - d.cdf(y)) / 1e-7
    expected = torch.where(jump[1] > jump[0], jump[1] - jump[0], density)
    assert_close(d.log_prob(y).exp(), expected, rtol=1e-3, atol=1e-6)


@every_grid
def test_nll_is_that_of_the_bins(kind):
    net, x = build_random_network(kind, 0.1), torch.randn(40, 4, dtype=torch.float64)
    y, weight = Binned(net(x), net.head.grid).sample().clamp_max(1e6), torch.rand(40).double()
    masses = nn.functional.pad(net(x).exp(), (1, 0)).diff()
    bin_nll = -masses.gather(1, net.head.grid.bins(y)[:, None])[:, 0].log()
    assert_close(net.nll(x, y, reduction="none"), bin_nll)
    assert_close(net.nll(x, y, weight=weight), bin_nll @ weight / weight.sum())
    event = torch.arange(40) % 2 == 0
    expected = torch.where(event, bin_nll, -net.distribution(x).log_survival(y))
    possible = expected.isfinite()
    assert_close(net.nll(x, y, event=event, reduction="none")[possible], expected[possible])


class Encoded(nn.Module):
    """The encoder never sees the constrained feature."""

    def __init__(self, grid):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
        self.net = MonotoneNetwork([1, 0, 0], grid, width=8)

    def features(self, x):
        return torch.cat([x[:, :1], self.encoder(x[:, 1:])], 1)

    def forward(self, x):
        return self.net(self.features(x))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_it_trains_behind_an_encoder_and_compiled(backend):
    x = torch.randn(256, 3)
    y = x[:, 0] + x[:, 1] * x[:, 2] + torch.randn(256) / 5
    model = Encoded(tail_dense_thresholds(y, 16))

    def loss():
        return model.net.nll(model.features(x), y)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=backend)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    first = loss()
    assert_close(*(torch.autograd.grad(v, list(model.parameters())) for v in (first, compiled())))
    for _ in range(100):
        optimizer.zero_grad()
        compiled().backward()
        optimizer.step()
    assert loss() < first - 1
    assert AxisTP2Loss([1, 0, 0])(model.double(), x.double()) < 1e-12


def test_onnx_export_matches_eager():
    class Forecast(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = build_random_network("zeros", 0.2, members=2, categories={2: 3}).float()

        def forward(self, x):
            d = self.net.distribution(x)
            return self.net(x), metrics.quantiles(d, [0.05, 0.5, 0.95]), d.mean

    model, x = Forecast().eval(), torch.randn(50, 4)
    x[:, 2], x[::7, 0] = torch.arange(50) % 4, math.nan
    rows = ({0: torch.export.Dim("rows")},)
    column_major = x.T.contiguous().T[:5]  # rows of what DataFrame.to_numpy() returns
    onnx = torch.onnx.export(model, (column_major,), dynamic_shapes=rows, verbose=False).model_proto
    actual = ReferenceEvaluator(onnx).run(None, {"x": x.numpy()})
    assert_close(tuple(map(torch.as_tensor, actual)), model(x), rtol=1e-4, atol=1e-4)


def test_a_state_loads_into_a_network_built_from_other_data(tmp_path):
    x = torch.randn(40, 4, dtype=torch.float64)
    net = build_random_network("zeros", x=1e9 + 1e3 * x)
    torch.save(net.state_dict(), tmp_path / "net.pt")
    other = MonotoneNetwork(DIRECTIONS, get_grid("positive"), width=16).double()
    other.load_state_dict(torch.load(tmp_path / "net.pt", weights_only=True))
    for model in (other, copy.deepcopy(net)):
        assert_close(*(metrics.quantiles(m.distribution(1e9 + 1e3 * x)) for m in (model, net)))


def build_stored_network(directions=(1, -1, 0, 0), categories=None):
    grid = torch.arange(7.0, device="cpu")
    options = {"categories": categories or {2: 3}, "ramps": 3, "width": 8, "members": 2}
    return MonotoneNetwork(directions, grid, **options)


def load_stored(version):
    return torch.load(
        Path(__file__).parents[1] / f"data/network_format_{version}.pt", weights_only=True
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("initialization", ["normal", "to_empty", "assign"])
def test_stored_state_gives_stored_predictions(version, initialization):
    stored = load_stored(version)
    with torch.device("cpu" if initialization == "normal" else "meta"):
        net = build_stored_network()
    if initialization == "to_empty":
        net.to_empty(device="cpu")
    net.load_state_dict(stored["state"], assign=initialization == "assign")
    distribution = net.distribution(stored["x"])
    assert_close(net(stored["x"]), stored["log_cdf"])
    assert_close(metrics.quantiles(distribution), stored["quantiles"], rtol=1e-5, atol=1e-5)
    assert_close(distribution.mean, stored["mean"])


def test_state_of_another_configuration_raises_before_loading():
    state = load_stored(2)["state"]
    net = build_stored_network([-1, -1, 0, 0])
    with pytest.raises(RuntimeError, match=r"directions=\[1, -1, 0, 0\].*=\[-1, -1, 0, 0\]"):
        net.load_state_dict(state)
    assert not net.emphasis.any()
    with pytest.raises(RuntimeError, match=r"categories=\{2: 3\}.*=\{3: 3\}"):
        build_stored_network(categories={3: 3}).load_state_dict(state)


@pytest.mark.parametrize(
    ("convert", "tolerance"),
    [
        (lambda module: module.type(torch.float32), 0),
        (lambda module: module.type(torch.float64), 1e-4),
        (lambda module: module.type(torch.float16), 0.02),
        (lambda module: module.half(), 0.02),
        (lambda module: module.bfloat16().float(), 0.1),
        (lambda module: module.double(), 1e-4),
        (copy.deepcopy, 0),
        (lambda module: pickle.loads(pickle.dumps(module)), 0),
    ],
)
def test_casts_and_copies_keep_predictions(convert, tolerance):
    x = 1e6 + 1e5 * torch.randn(40, 4)  # overflows in float16
    x[:, 2] = torch.arange(40) % 3
    net = build_random_network("zeros", 0.2, x=x, categories={2: 3}).float()
    output = net.output(x)
    expected = net(x).exp()
    head = convert(copy.deepcopy(net.head))
    for log_cdf in (convert(net)(x), head(output)):
        assert_close(log_cdf.exp().float(), expected, rtol=0, atol=tolerance)


def test_directions_by_name_and_all_free():
    net = MonotoneNetwork({"age": -1}, [0.0, 1.0], names=["area", "age"])
    assert net.directions == (0, -1)
    assert MonotoneNetwork([0, 0], [0.0, 1.0])(torch.randn(5, 7, 2)).shape == (5, 7, 3)


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="features must be known"):
        MonotoneNetwork({0: 1}, [0.0, 1.0])
    with pytest.raises(ValueError, match=r"x\[0\] has a direction, but is in categories"):
        MonotoneNetwork([1, 0], [0.0, 1.0], categories={0: 3})
    with pytest.raises(ValueError, match=r"x must have shape \[..., 2\]"):
        MonotoneNetwork([1, 0], [0.0, 1.0])(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="past the limit of 65536"):
        MonotoneNetwork([1] * 4000, [0.0, 1.0])
    with pytest.raises(ValueError, match="no scale"):
        MonotoneNetwork([1], [0.5]).distribution(torch.zeros(4, 1))
