"""The head, a training step and a fit on a GPU, each beside its alternative or its limit."""

import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import cmtp2_ext
from bench.speed import timing
from bench.speed.api import Group, build_forward_backward
from bench.speed.api.ops import build_overhead_group, compute_naive_log_cdf
from bench.speed.baselines import OURS
from cmtp2_ext.estimator import MonotoneRegressor

FIT_ROW_COUNT = 1_000_000


def build_training_steps(device: str, capturable: bool = False) -> dict[str, timing.Step]:
    """Return the README's training step, and two cross-entropy steps of the same network."""
    x = torch.randn(256, 3, device=device)
    y = x[:, 0] - x[:, 1] + torch.randn(256, device=device)
    head = cmtp2_ext.CumulativeSoftmaxHead(cmtp2_ext.tail_dense_thresholds(y, 32))
    network = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 32))
    model, penalty = nn.Sequential(network, head).to(device), cmtp2_ext.AxisTP2Loss([1, -1, 0])
    optimizer = torch.optim.Adam(model.parameters(), 0.01, capturable=capturable)
    labels = head.grid.bins(y)

    def run_penalised_step() -> None:
        optimizer.zero_grad()
        logits = network(x)
        task_loss = head.nll(logits, y) + head.roughness(logits)
        cmtp2_ext.balance_losses(task_loss, penalty(model, x), model.parameters()).backward()
        optimizer.step()

    def run_cross_entropy_steps() -> None:
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(network(x), labels).backward()
            optimizer.step()

    return {OURS: run_penalised_step, "two cross-entropy steps": run_cross_entropy_steps}


def _build_log_cdf_groups(row_count: int, bin_count: int) -> Iterator[Group]:
    logits = torch.randn(row_count, bin_count, device="cuda")
    # Forward moves two tensors of this size, and backward three.
    source, target = torch.randn(2, logits.numel() * 5 // 2, device="cuda")
    compiled = torch.compile(compute_naive_log_cdf, dynamic=False)
    kernel_step = build_forward_backward(cmtp2_ext.log_cumulative_softmax, logits)
    for label, name, step in [
        (
            "eager",
            "softmax().cumsum().log()",
            build_forward_backward(compute_naive_log_cdf, logits),
        ),
        (
            "compiled",
            "softmax().cumsum().log(), compiled",
            build_forward_backward(compiled, logits),
        ),
        ("a copy", "a copy that moves as many bytes", lambda: target.copy_(source)),
    ]:
        case = f"log_cumulative_softmax, {row_count} x {bin_count}, beside {label}"
        yield case, {OURS: kernel_step, name: step}


def iter_groups() -> Iterator[Group]:
    yield build_overhead_group("cuda")
    for shape in ((4096, 64), (1_000_000, 32), (100_000, 200)):
        yield from _build_log_cdf_groups(*shape)
    yield "The README's step", build_training_steps("cuda")
    steps = build_training_steps("cuda", capturable=True)
    yield "The same, in a CUDA graph", {n: timing.capture_graph(s) for n, s in steps.items()}


def time_fits(device: str, seed: int, count: int) -> Iterator[dict[str, object]]:
    """Time one default fit on the GPU and one on the CPU, with torch's default thread count."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(FIT_ROW_COUNT + 10_000, 8))
    y = X[:, 0] - X[:, 1] + np.sin(2 * X[:, 2]) * X[:, 3] + 0.3 * rng.normal(size=len(X))
    for name, fit_device in ((OURS, device), ('device="cpu"', "cpu")):
        model = MonotoneRegressor({0: 1, 1: -1}, device=fit_device, progress=False, random_state=0)
        start = time.perf_counter()
        model.fit(X[:FIT_ROW_COUNT], y[:FIT_ROW_COUNT])
        yield {
            "suite": "fit",
            "case": f"MonotoneRegressor.fit, {FIT_ROW_COUNT} x 8",
            "method": name,
            "ms": 1e3 * (time.perf_counter() - start),
            "test_r2": model.score(X[FIT_ROW_COUNT:], y[FIT_ROW_COUNT:]),
        }
