"""The losses, with backward."""

import itertools
from collections.abc import Iterator

import torch
from torch import nn

import cmtp2_ext
from bench.accuracy.networks import Transformer
from bench.speed import timing
from bench.speed.api import DIRECTIONS, Group, build_mlp
from bench.speed.baselines import OURS
from cmtp2_ext.losses.orders import ORDERS


def _build_loss_group(loss: nn.Module, width: int, row_count: int, probe_rows: int | None) -> Group:
    model, x = build_mlp(width), torch.randn(row_count, 4)
    steps: dict[str, timing.Step] = {OURS: lambda: loss(model, x).backward()}
    if probe_rows:
        points = torch.randn(probe_rows, 4)
        steps["the model on the probe rows"] = lambda: model(points).mean().backward()
    sampled = f", {loss.pairs} pairs" if getattr(loss, "pairs", None) else ""
    order = f", {loss.order}" if hasattr(loss, "order") else ""
    return f"{type(loss).__name__}{order}, B = {row_count}{sampled}, 2 x {width} MLP", steps


def _build_network_group(row_count: int) -> Group:
    hidden = nn.Linear(5, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    network = nn.Sequential(*hidden, nn.Linear(64, 32))
    model = nn.Sequential(network, cmtp2_ext.CumulativeSoftmaxHead(torch.linspace(-3, 3, 31)))
    loss, points = cmtp2_ext.AxisTP2Loss([1, -1, 1, 1, -1]), torch.randn(5 * 8 * 8, 5)
    batches = itertools.cycle(torch.randn(64, row_count, 5))  # A repeated sort would be too quick.
    return f"AxisTP2Loss, B = {row_count}, 5 features, 2 x 64 MLP", {
        OURS: lambda: loss(model, next(batches)).backward(),
        "the network without its head, on as many points": lambda: (
            network(points).mean().backward()
        ),
    }


def _build_balancing_group(name: str, network: nn.Module, directions: list[int]) -> Group:
    """A whole training step. At a learning rate of 0, both methods keep the same violations."""
    head = cmtp2_ext.CumulativeSoftmaxHead(torch.linspace(-3, 3, 31))
    model, loss = nn.Sequential(network, head), cmtp2_ext.AxisTP2Loss(directions)
    optimizer = torch.optim.Adam(model.parameters(), 0.0)
    x, y = torch.randn(256, len(directions)), torch.randn(256)

    def run_step(is_balanced: bool) -> None:
        optimizer.zero_grad()
        logits = network(x)
        task_loss, penalty = head.nll(logits, y) + head.roughness(logits), loss(model, x)
        if is_balanced:
            cmtp2_ext.balance_losses(task_loss, penalty, model.parameters()).backward()
        else:
            (task_loss + 300 * penalty).backward()
        optimizer.step()

    steps = {OURS: lambda: run_step(True), "a fixed weight": lambda: run_step(False)}
    return f"A step with balance_losses, B = 256, {name}", steps


def iter_balancing_groups() -> Iterator[Group]:
    readme_network = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 32))
    yield _build_balancing_group("the README's network", readme_network, [1, -1, 0])
    for width in (64, 256):
        yield _build_balancing_group(f"2 x {width} MLP", build_mlp(width)[:-1], DIRECTIONS)
    yield _build_balancing_group("the study's transformer", Transformer(4, 32), DIRECTIONS)


def iter_groups() -> Iterator[Group]:
    yield from iter_balancing_groups()
    for row_count in (256, 2560):
        yield _build_network_group(row_count)
    for order in ORDERS:
        yield _build_loss_group(cmtp2_ext.AxisTP2Loss(DIRECTIONS, order=order), 128, 256, 4 * 8 * 8)
    yield _build_loss_group(cmtp2_ext.CMTP2Loss(DIRECTIONS, pairs=256), 128, 256, 3 * 256)
    yield _build_loss_group(cmtp2_ext.CMTP2Loss(DIRECTIONS), 128, 256, 256 * 256)
    yield _build_loss_group(cmtp2_ext.CMTP2Loss(DIRECTIONS), 256, 1024, None)
