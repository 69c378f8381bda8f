"""The ops' call overhead, and the ways to a log-CDF."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import cmtp2_ext
from bench.speed.api import Group, build_forward_backward
from bench.speed.baselines import OURS


def compute_naive_log_cdf(logits: Tensor) -> Tensor:
    return logits.softmax(-1).cumsum(-1).log()


class _EmptyFunction(torch.autograd.Function):
    """The least that a Python op with a gradient can cost: it allocates only its two results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.new_empty(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0])


def build_overhead_group(device: str) -> Group:
    x = (-torch.rand(4, 4, device=device)).requires_grad_()
    return "chain_penalty, 4 x 4", {
        OURS: lambda: cmtp2_ext.chain_penalty(x, None).backward(),
        "an empty autograd Function": lambda: _EmptyFunction.apply(x).backward(),
    }


def _build_two_thread_group(row_count: int) -> Group:
    step = build_forward_backward(cmtp2_ext.log_cumulative_softmax, torch.randn(row_count, 64))
    return f"log_cumulative_softmax, {row_count} x 64, two threads", {
        OURS: lambda: (torch.set_num_threads(2), step(), torch.set_num_threads(1)),
        "one thread": step,
    }


def iter_groups() -> Iterator[Group]:
    yield build_overhead_group("cpu")
    for row_count, column_count in (
        (313, 32),
        (1000, 10),
        (50, 200),
        (3125, 32),
        (4096, 64),
        (40960, 64),
    ):
        logits, size = torch.randn(row_count, column_count), f"{row_count} x {column_count}"
        yield (
            f"log_cumulative_softmax, {size}",
            {
                OURS: build_forward_backward(cmtp2_ext.log_cumulative_softmax, logits),
                "softmax().cumsum().log()": build_forward_backward(compute_naive_log_cdf, logits),
            },
        )
    for row_count in (4096, 40960):
        yield _build_two_thread_group(row_count)
        cdf = torch.rand(row_count, 64)
        yield (
            f"floored_log, {row_count} x 64",
            {OURS: build_forward_backward(cmtp2_ext.floored_log, cdf)},
        )
    for row_count in (256, 810):
        a = torch.randn(row_count, 4)
        yield f"lattice_points, {row_count} x 4", {OURS: lambda a=a: cmtp2_ext.lattice_points(a)}
