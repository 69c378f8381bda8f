"""Every public call, by area. Each module's ``iter_groups()`` yields what to time side by side."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import cmtp2_ext
from bench.speed import timing

DIRECTIONS = [1, -1, 1, 1]
Group = tuple[str, dict[str, timing.Step]]


def build_mlp(width: int) -> nn.Module:
    head = cmtp2_ext.CumulativeSoftmaxHead(torch.linspace(-3, 3, 31))
    hidden = nn.Linear(4, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 32), head)


def build_forward_backward(function: Callable[[Tensor], Tensor], x: Tensor) -> timing.Step:
    x = x.clone().requires_grad_()
    grad_output = torch.randn_like(function(x))
    return lambda: torch.autograd.grad(function(x), x, grad_output)
