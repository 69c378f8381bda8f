"""The gradient that balance_losses must give, by its formula."""

import torch
from torch.testing import assert_close

from cmtp2_ext import AxisTP2Loss


def compute_losses(model, x, seed=0):
    """Return a task loss and a positive penalty, with seeded dropout and sweeps."""
    torch.manual_seed(seed)
    task_loss, penalty = -model(x)[:, 1].mean(), AxisTP2Loss([1, -1, 0])(model, x)
    assert penalty > 0
    return task_loss, penalty


def compute_balanced_grads(task_loss, penalty, parameters):
    task_grads, penalty_grads = (
        torch.autograd.grad(loss, parameters, retain_graph=True) for loss in (task_loss, penalty)
    )
    task_norm, penalty_norm = map(torch.nn.utils.get_total_norm, (task_grads, penalty_grads))
    weight = task_norm / penalty_norm.clamp_min(1e-6)
    return [a + weight * b for a, b in zip(task_grads, penalty_grads, strict=True)]


def assert_grads_close(model, expected):
    assert_close([parameter.grad for parameter in model.parameters()], list(expected))
