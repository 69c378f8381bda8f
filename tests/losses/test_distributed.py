"""Two gloo ranks on loopback, with uneven batches, against one process."""

import contextlib
import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from helpers.balancing import assert_grads_close, compute_balanced_grads, compute_losses
from helpers.models import (
    IndirectCallModule,
    build_block,
    build_mlp,
    build_model_with,
    compute_parameter_grads,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from cmtp2_ext import (
    AxisTP2Loss,
    CMTP2Loss,
    MonotoneNetwork,
    balance_losses,
    chain_penalty,
    diagnose_model,
    gather_rows,
)


def compute_mean_grads(compute_rank_loss, model):
    return [
        sum(rank_grads) / 2
        for rank_grads in zip(
            *(compute_parameter_grads(compute_rank_loss(r), model) for r in (0, 1)), strict=True
        )
    ]


# In eval mode, a loss that stands in for both ranks records neither rank's range.
LOSSES = AxisTP2Loss([1, -1, 0]).eval(), CMTP2Loss([1, -1, 0], chunk_size=4)
DDP = nn.parallel.DistributedDataParallel
WRAPPERS = [
    DDP,
    lambda model: nn.Sequential(DDP(model[:-1]), model[-1]),
    lambda model: torch.compile(DDP(model), backend="eager"),
]


def check_losses(rank, row_counts, wrap):
    x = torch.randn(sum(row_counts), 3, dtype=torch.float64).split(row_counts)
    for loss in LOSSES:
        model = build_mlp(extra=nn.BatchNorm1d)
        wrapped = wrap(model)
        replica = copy.deepcopy(model)

        def compute_penalty(model, r, loss=loss):
            torch.manual_seed(r)
            return loss(model, x[r])

        for _ in range(2):  # A missed gradient sync only shows in the next step.
            model.zero_grad()
            compute_penalty(wrapped, rank).backward()
            expected = compute_mean_grads(
                lambda r, replica=replica: compute_penalty(replica, r), replica
            )
            assert_close([p.grad for p in model.parameters()], expected)

        if min(row_counts) > 1:  # With a training forward too, the gradients stay synchronized.
            for _ in range(2):
                model.zero_grad()
                (wrapped(x[rank]).mean() + compute_penalty(wrapped, rank)).backward()
                rank_grads = gather_rows(model[0].weight.grad[None])
                assert rank_grads.any() and torch.equal(rank_grads[0], rank_grads[1])
            if rank == 0:  # diagnose_model needs no collective call.
                assert diagnose_model(wrapped, x[0], [1, -1, 0], anchors=2, pairs=8).features


def shard_model(model):
    """Apply FSDP2, with the block as a separate unit and the other modules in the root's."""
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model[1].inner, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_training(rank, wrap, reentrant):
    """Compare optimizer steps, with dropout and BatchNorm, with the unwrapped model's."""
    x = torch.randn(2, 6, 3, dtype=torch.float64)
    for loss in LOSSES:
        torch.manual_seed(0)
        inner = build_block()
        unwrapped_model = build_model_with(
            IndirectCallModule(copy.deepcopy(inner), reentrant=reentrant)
        )
        model = wrap(build_model_with(IndirectCallModule(inner, reentrant=reentrant)))
        reports = [
            diagnose_model(m, x[0], [1, -1, 0], anchors=2, pairs=8)
            for m in (model, unwrapped_model)
        ]
        assert reports[0].mean_violation == pytest.approx(reports[1].mean_violation)
        optimizers = [torch.optim.SGD(m.parameters(), 0.5) for m in (model, unwrapped_model)]

        def compute_objective(model, r, loss=loss):
            torch.manual_seed(r)
            return 10 * loss(model, x[r]) + model(x[0]).mean()

        for _ in range(2):
            compute_objective(model, rank).backward()
            other_rank_model = copy.deepcopy(unwrapped_model)
            rank_grads = (
                compute_parameter_grads(compute_objective(unwrapped_model, rank), unwrapped_model),
                compute_parameter_grads(
                    compute_objective(other_rank_model, 1 - rank), other_rank_model
                ),
            )
            for p, local_grad, other_rank_grad in zip(
                unwrapped_model.parameters(), *rank_grads, strict=True
            ):
                p.grad = (local_grad + other_rank_grad) / 2
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            full_parameters = [
                p.full_tensor() if wrap is shard_model else p for p in model.parameters()
            ]
            assert_close(full_parameters, list(unwrapped_model.parameters()))
            assert_close(list(model.buffers()), list(unwrapped_model.buffers()))


def check_chain(rank, row_counts):
    torch.manual_seed(0)
    model, x = build_mlp(1), torch.randn(sum(row_counts), 1, dtype=torch.float64)
    expected = compute_parameter_grads(chain_penalty(model(x), x), model)
    wrapped, local_rows = DDP(model), x.split(row_counts)[rank]
    assert torch.equal(gather_rows(local_rows), x)
    chain_penalty(gather_rows(wrapped(local_rows)), gather_rows(local_rows)).backward()
    assert_close(tuple(p.grad for p in model.parameters()), expected)


def check_monotone_network(rank):
    torch.manual_seed(0)
    network = MonotoneNetwork([1, -1, 0], [-1.0, 0.0, 1.0]).double()
    x = torch.randn(2, 9, 3).double()
    unwrapped_model, wrapped = copy.deepcopy(network), DDP(network)
    for _ in range(2):
        network.zero_grad()
        wrapped(x[rank]).mean().backward()
        expected = compute_mean_grads(lambda r: unwrapped_model(x[r]).mean(), unwrapped_model)
        assert_close([p.grad for p in network.parameters()], expected)


def check_balance_under_ddp(rank, **options):
    """Each rank has its own weight. The first micro-batch of two is not synchronized."""
    torch.manual_seed(0)
    model, x = build_mlp(), torch.randn(2, 2, 9, 3, dtype=torch.float64)
    parameters = list(model.parameters())
    grads = [compute_balanced_grads(*compute_losses(model, b), parameters) for b in x.flatten(0, 1)]
    expected = [sum(batch_grads) / 2 for batch_grads in zip(*grads, strict=True)]
    if options.get("find_unused_parameters"):
        model[-1].unused = nn.Parameter(torch.ones(1).double())
        expected.append(None)
    wrapped = DDP(model, **options)
    # DDP itself does not support no_sync in the first step of a static graph.
    first_context = contextlib.nullcontext if options.get("static_graph") else wrapped.no_sync
    for _ in range(3):
        model.zero_grad()
        for batch, context in zip(x[rank], (first_context, contextlib.nullcontext), strict=True):
            with context():
                balance_losses(*compute_losses(wrapped, batch), wrapped.parameters()).backward()
        assert_grads_close(model, expected)


def check_balance_under_fsdp2(rank, reentrant):
    """The ranks share one weight, from the gradients of their mean losses."""
    torch.manual_seed(0)
    model = build_model_with(IndirectCallModule(build_block(nn.Identity), reentrant=reentrant))
    x = torch.randn(2, 9, 3, dtype=torch.float64)
    losses = zip(*(compute_losses(model, batch) for batch in x), strict=True)
    expected = compute_balanced_grads(*(sum(pair) / 2 for pair in losses), list(model.parameters()))
    shard_model(model)
    for batch_count in (1, 2):  # The gradients accumulate.
        balance_losses(*compute_losses(model, x[rank]), model.parameters()).backward()
        assert_close([p.grad.full_tensor() / batch_count for p in model.parameters()], expected)
    model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError, match="set_requires_gradient_sync"):
        balance_losses(*compute_losses(model, x[rank]), model.parameters()).backward()


def run_rank(rank, store_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store_path}", timeout, world_size=2, rank=rank)
    for row_counts in ([7, 3], [0, 5]):
        for wrap in WRAPPERS:
            torch.manual_seed(0)
            check_losses(rank, row_counts, wrap)
        check_chain(rank, row_counts)
    for wrap, reentrant in ((DDP, False), (shard_model, None), (shard_model, False)):
        torch.manual_seed(0)
        check_training(rank, wrap, reentrant)
    check_monotone_network(rank)
    for options in ({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}):
        check_balance_under_ddp(rank, **options)
    check_balance_under_ddp(rank, static_graph=True)
    for reentrant in (None, False):
        check_balance_under_fsdp2(rank, reentrant)
    with pytest.raises(ValueError, match="equally wide"):
        gather_rows(torch.zeros(2, 3 + rank))
    dist.destroy_process_group()


def test_two_ranks_match_single_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
