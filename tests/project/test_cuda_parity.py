"""Each public call gives on a GPU what it gives on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers.balancing import compute_balanced_grads, compute_losses
from helpers.models import build_mlp, compute_parameter_grads
from torch import distributions as td
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import cmtp2_ext
from cmtp2_ext import AxisTP2Loss, CMTP2Loss, balance_losses, metrics
from cmtp2_ext.losses.orders import ORDERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda"

TARGETS = {
    "amounts": lambda: torch.randn(300).double().exp() * (torch.rand(300) < 0.7),
    "counts": lambda: torch.poisson(torch.full((300,), 20.0)).double(),
    "ratings": lambda: torch.randint(1, 6, (300,)).double(),
}
HEADS = [
    cmtp2_ext.CumulativeSoftmaxHead,
    cmtp2_ext.NormalHead,
    cmtp2_ext.LogisticHead,
    cmtp2_ext.TransformationHead,
]


def assert_matches_cpu(function, *inputs, **tolerances):
    """Compare the tensors that ``function`` returns, which must be on its inputs' device."""
    actual = function(*(copy.deepcopy(x).to(GPU) for x in inputs))
    assert {x.device.type for x in actual} == {GPU}
    assert_close(actual, function(*inputs), check_device=False, **tolerances)


def compute_scores(d, y):
    return [
        d.mean,
        d.cdf(y),
        d.log_prob(y),
        metrics.quantiles(d),
        metrics.nll(d, y, event=y < y.max()),
        metrics.crps(d, y, weight=y + 1),
        metrics.brier(d, y, [1.0, 2.0], event=y != 3),
        metrics.calibration_error(d, y),
        metrics.tail_coverage(d, y, torch.arange(len(y), device=y.device)),
        metrics.crossing_between_rows(d, y),
    ]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head", HEADS)
def test_heads_and_metrics_match_cpu(head, target):
    y = TARGETS[target]()
    head = head(cmtp2_ext.tail_dense_thresholds(y.to(GPU), 12)).cpu().double()

    def compute_results(head, output, y):
        log_cdf, nll = head(output.requires_grad_()), head.nll(output, y)
        (grad,) = torch.autograd.grad(log_cdf.exp().sum() + nll, output)
        d = head.distribution(output.detach())
        assert d.sample().device == y.device
        return [log_cdf, nll, grad, metrics.crossing_within_rows(log_cdf), *compute_scores(d, y)]

    assert_matches_cpu(compute_results, head, torch.randn(len(y), head.in_features).double(), y)


@pytest.mark.parametrize(
    "family", [td.Normal, td.LogNormal, td.StudentT, td.Gamma, td.Weibull, td.NegativeBinomial]
)
def test_torch_distributions_match_cpu(family):
    def compute_results(parameters, y):
        log_cdf = cmtp2_ext.log_cdf_of(family(*parameters.requires_grad_()), [1.0, 2.0, 5.0])
        (grad,) = torch.autograd.grad(log_cdf.sum(), parameters)
        return [
            log_cdf,
            grad,
            metrics.quantiles(family(*parameters)),
            metrics.crps(family(*parameters), y),
        ]

    parameters = torch.rand(2, 20).double() / 2 + torch.tensor([[2.0], [0.3]])
    assert_matches_cpu(
        compute_results, parameters, torch.randint(1, 5, (20,)).double(), rtol=1e-5, atol=1e-8
    )


def test_monotone_network_matches_cpu():
    x, y = torch.randn(300, 3).double(), TARGETS["amounts"]()
    x[::7, 1] = torch.nan
    grid = cmtp2_ext.tail_dense_thresholds(y)
    network = cmtp2_ext.MonotoneNetwork([1, -1, 0], grid, x=x.to(GPU), members=2).cpu().double()

    def compute_results(network, x, y):
        assert cmtp2_ext.audit(network.distribution, x[:20], [1, 0, 0]).clean
        return [
            network(x),
            *compute_parameter_grads(network.nll(x, y), network),
            *compute_scores(network.distribution(x), y),
        ]

    assert_matches_cpu(compute_results, network, x, y)


def test_estimator_trains_on_gpu():
    estimator = pytest.importorskip("cmtp2_ext.estimator")
    x = torch.randn(600, 3).numpy()
    y = x[:, 0] - x[:, 1] + 0.3 * torch.randn(600).numpy()
    model = estimator.MonotoneRegressor([1, -1, 0], steps=300, device=GPU, random_state=0)
    assert model.fit(x[:500], y[:500]).score(x[500:], y[500:]) > 0.9


@pytest.mark.parametrize("order", ORDERS)
def test_single_chain_matches_cpu(order):
    def compute_results(model, x):
        loss = AxisTP2Loss(order=order)(model, x)
        assert loss > 0
        return [loss, *compute_parameter_grads(loss, model)]

    x = torch.randn(90, 1).double()
    x[::9] = torch.nan
    assert_matches_cpu(compute_results, build_mlp(1), x)


def test_chunked_pairs_match_cpu():
    def compute_results(model, x):
        loss = CMTP2Loss([1, -1, 0], chunk_size=100)(model, x)
        return [loss, *compute_parameter_grads(loss, model)]

    assert_matches_cpu(compute_results, build_mlp(), torch.randn(30, 3).double())


def test_reports_match_cpu():
    model, x = build_mlp(), torch.randn(50, 3).double()
    log_cdf = model(x).detach()
    reports = [
        cmtp2_ext.diagnose(log_cdf.to(device), x[:, 0].to(device)) for device in ("cpu", GPU)
    ]
    assert str(reports[0]) == str(reports[1])

    def run_audit(model, x):
        return cmtp2_ext.audit(lambda x: model[-1].distribution(model[:-1](x)), x, [1, -1, 0])

    expected = run_audit(model, x), cmtp2_ext.diagnose_model(model, x, [1, -1, 0])
    model, x = model.to(GPU), x.to(GPU)
    assert str(run_audit(model, x)) == str(expected[0])
    assert str(cmtp2_ext.diagnose_model(model, x, [1, -1, 0])) == str(expected[1])


class LstmModel(nn.Module):
    """cuDNN has no backward for an LSTM in eval mode."""

    def __init__(self):
        super().__init__()
        self.lstm, self.rest = nn.LSTM(1, 3, 2, batch_first=True, dropout=0.5), build_mlp().float()

    def forward(self, x):
        return self.rest(self.lstm(x[..., None])[0][:, -1])


def call_eagerly(loss, model, x):
    return loss(model, x)


def call_with_autocast(loss, model, x):
    with torch.autocast(GPU, torch.bfloat16):
        return loss(model, x)


def call_compiled(loss, model, x):
    return torch.compile(loss, fullgraph=True)(model, x)


@pytest.mark.parametrize("loss", [AxisTP2Loss, CMTP2Loss])
@pytest.mark.parametrize(
    ("model", "call_loss"),
    [(LstmModel, call_eagerly), (build_mlp, call_with_autocast), (build_mlp, call_compiled)],
)
def test_training_lowers_the_penalty(loss, model, call_loss):
    model, x = model().float().to(GPU), 2 * torch.randn(40, 3, device=GPU)
    loss, optimizer = loss([1, -1, 1]).to(GPU), torch.optim.Adam(model.parameters(), 0.01)
    initial_loss = CMTP2Loss([1, -1, 1])(model, x)
    for _ in range(60):
        optimizer.zero_grad()
        call_loss(loss, model, x).backward()
        optimizer.step()
    assert CMTP2Loss([1, -1, 1])(model, x) < initial_loss / 2


@pytest.mark.parametrize("order", ORDERS)
def test_cuda_graph_replay_draws_new_sweeps(order):
    model, x = build_mlp().to(GPU), torch.randn(40, 3, device=GPU).double()
    loss = AxisTP2Loss([1, -1, 1], order=order).to(GPU)
    compute_parameter_grads(loss(model, x), model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        grads = compute_parameter_grads(loss(model, x), model)
    replayed_grads = []
    for seed in (0, 1, 0):
        torch.manual_seed(seed)
        graph.replay()
        replayed_grads.append(grads[0].clone())
    torch.manual_seed(0)
    assert_close(replayed_grads[0], compute_parameter_grads(loss(model, x), model)[0])
    assert torch.equal(replayed_grads[0], replayed_grads[2]) and not torch.equal(
        replayed_grads[0], replayed_grads[1]
    )


class ReadmeTraining:
    """The README's model and its training step, on a GPU."""

    def __init__(self, **optimizer_options):
        torch.manual_seed(0)
        self.x = torch.randn(256, 3, device=GPU)
        self.y = self.x[:, 0] - self.x[:, 1] + torch.randn(256, device=GPU)
        self.head = cmtp2_ext.CumulativeSoftmaxHead(cmtp2_ext.tail_dense_thresholds(self.y, 32))
        self.network = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 32))
        self.model = nn.Sequential(self.network, self.head).to(GPU)
        self.penalty, self.weights = AxisTP2Loss([1, -1, 0]), []
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01, **optimizer_options)

    def run_step(self):
        self.optimizer.zero_grad()
        logits = self.network(self.x)
        task_loss = self.head.nll(logits, self.y) + self.head.roughness(logits)
        penalty, parameters = self.penalty(self.model, self.x), self.model.parameters()
        balance_losses(task_loss, penalty, parameters, weight_hook=self.weights.append).backward()
        self.optimizer.step()


def record_launches(step):
    step()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    return [event.name[:100] for event in events if not event.name.startswith("Optimizer.")]


def test_readme_step_takes_few_launches():
    training = ReadmeTraining()
    labels = training.head.grid.bins(training.y)

    def run_cross_entropy_step():
        training.optimizer.zero_grad()
        nn.functional.cross_entropy(training.network(training.x), labels).backward()
        training.optimizer.step()

    launches, baseline = map(record_launches, (training.run_step, run_cross_entropy_step))
    print(f"{len(launches)} launches, against {2 * len(baseline)} in two cross-entropy steps")
    assert 0 < len(launches) <= 1.5 * 2 * len(baseline), launches


@pytest.mark.parametrize("span", [None, {0: (-5, 5), 1: (-9, 9)}])
def test_sweeps_take_at_most_eight_launches(span):
    loss, x = AxisTP2Loss([1, -1, 1], span=span), torch.randn(256, 3, device=GPU)
    launches = record_launches(lambda: loss._sample_sweeps(x))
    assert 0 < len(launches) <= 8, launches


def test_readme_step_does_not_synchronize():
    training = ReadmeTraining()
    training.run_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        training.run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert training.weights[-1].is_cuda and training.weights[-1] > 0


def test_readme_step_in_cuda_graph_matches_eager():
    """The capture would fail at a read on the host. Each later batch extends the range."""
    eager, captured = ReadmeTraining(capturable=True), ReadmeTraining(capturable=True)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for training in (eager, captured):
            torch.manual_seed(0)
            training.run_step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured.run_step()

    batches = [factor * eager.x for factor in (2, 3, 0.5)]
    for seed, batch in enumerate(batches):
        for training, step in ((eager, eager.run_step), (captured, graph.replay)):
            training.x.copy_(batch)
            torch.manual_seed(seed)
            step()
        assert_close(captured.weights[-1], eager.weights[-1], rtol=1e-2, atol=0)
    assert_close(captured.model.state_dict(), eager.model.state_dict(), rtol=0, atol=1e-3)
    expected_bounds = torch.stack(batches[1][:, :2].aminmax(dim=0), 1)
    assert torch.equal(captured.penalty.observed_range.bounds, expected_bounds)


@pytest.mark.parametrize("wrapper", ["none", "GradScaler", "DDP", "fully_shard"])
def test_balanced_gradient_matches_formula(wrapper, tmp_path):
    from torch.distributed.fsdp import fully_shard

    model, x = build_mlp().float().to(GPU), torch.randn(30, 3, device=GPU)
    expected = compute_balanced_grads(*compute_losses(model, x), list(model.parameters()))
    wrap = {"DDP": nn.parallel.DistributedDataParallel, "fully_shard": fully_shard}.get(wrapper)
    scaler = torch.amp.GradScaler(GPU, 1024.0, enabled=wrapper == "GradScaler")
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with torch.autocast(GPU, torch.float16, enabled=scaler.is_enabled()):
            losses = compute_losses(wrapped := wrap(model) if wrap else model, x)
        scaler.scale(balance_losses(*losses, wrapped.parameters())).backward()
        grads = [getattr(p.grad, "to_local", p.grad.detach)() for p in model.parameters()]
    finally:
        dist.destroy_process_group()
    actual = [grad / scaler.get_scale() for grad in grads]
    assert_close(actual, expected, rtol=0, atol=0.02 if scaler.is_enabled() else 1e-4)


@pytest.mark.parametrize("wrapper", ["DataParallel", "DDP", "FSDP", "fully_shard"])
def test_wrapped_model_matches_unwrapped(wrapper, tmp_path):
    from torch.distributed import fsdp

    wrap = {
        "DataParallel": nn.DataParallel,
        "DDP": nn.parallel.DistributedDataParallel,
        "FSDP": lambda model: fsdp.FullyShardedDataParallel(model, use_orig_params=True),
        "fully_shard": fsdp.fully_shard,
    }[wrapper]
    model, x = build_mlp(extra=nn.BatchNorm1d).float().to(GPU), torch.randn(30, 3, device=GPU)
    loss = CMTP2Loss([1, -1, 0], chunk_size=200)
    expected = compute_parameter_grads(loss(model, x), model)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert torch.equal(cmtp2_ext.gather_rows(x), x)
        loss(wrap(model), x).backward()
        actual = [
            getattr(p.grad, "to_local", p.grad.detach)().flatten() for p in model.parameters()
        ]
    finally:
        dist.destroy_process_group()
    assert_close(actual, [grad.flatten() for grad in expected])


def test_balance_losses_rejects_the_first_fsdp(tmp_path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model, x = build_mlp().float().to(GPU), torch.randn(30, 3, device=GPU)
    dist.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model = FullyShardedDataParallel(model, use_orig_params=True)
        with pytest.raises(ValueError, match="use fully_shard"):
            balance_losses(*compute_losses(model, x), model.parameters())
    finally:
        dist.destroy_process_group()


def test_invalid_log_cdf_gives_nan():
    model = nn.Sequential(nn.Linear(2, 4), nn.LogSoftmax(1)).to(GPU)
    assert AxisTP2Loss([1, 1])(model, torch.randn(9, 2, device=GPU)).isnan()
