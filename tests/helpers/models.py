"""Small models for the tests of the losses."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.special import log_ndtr
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from cmtp2_ext import CumulativeSoftmaxHead, diagnose_model

GRID = torch.tensor([-1.0, 0.0, 1.0, 2.0], dtype=torch.float64)


def build_mlp(feature_count=3, extra=nn.Identity, width=8):
    layers = nn.Linear(feature_count, width), extra(width), nn.Tanh(), nn.Linear(width, 5)
    return nn.Sequential(*layers, CumulativeSoftmaxHead(GRID)).double()


def compute_parameter_grads(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


def assert_same_value_and_grads(actual, expected, model):
    """Compare two losses, and their gradients with respect to the model's parameters."""
    assert_close(actual, expected)
    assert_close(compute_parameter_grads(actual, model), compute_parameter_grads(expected, model))


class FunctionModel(nn.Module):
    """Wraps a function as a model with dropout, and records each input in ``calls``."""

    def __init__(self, function):
        super().__init__()
        self.function, self.dropout, self.calls = function, nn.Dropout(0.5), []

    def forward(self, x):
        self.calls.append(x)
        return self.function(self.dropout(x.double()))


def compute_normal_log_cdf(location):
    """Return a unit normal's log-CDF, which has no violation where ``location`` increases."""
    return F.pad(log_ndtr(GRID - location[..., None]), (0, 1))


def build_additive_model(*weights):
    weights = torch.tensor(weights, dtype=torch.float64)
    return FunctionModel(lambda x: compute_normal_log_cdf(x @ weights))


def build_diagnosis_loss(directions=None, **options):
    """Return ``diagnose_model``'s mean violation as a function with the signature of a loss."""
    return lambda model, x: diagnose_model(model, x, directions, **options).mean_violation


def build_block(norm=nn.BatchNorm1d):
    return nn.Sequential(nn.Linear(8, 8), norm(8), nn.Dropout(0.5), nn.Tanh()).double()


def build_model_with(middle):
    """Return a model around ``middle``, whose other layers have the same weights in each call."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        layers = nn.Linear(3, 8), middle, nn.Linear(8, 5), CumulativeSoftmaxHead(GRID)
    return nn.Sequential(*layers).double()


class IndirectCallModule(nn.Module):
    """Calls ``inner`` through ``route``, under a checkpoint unless ``reentrant`` is None."""

    def __init__(self, inner, route="child", reentrant=None):
        super().__init__()
        self.inner, self.route, self.reentrant = inner, route, reentrant
        self.method, self.block_list, self.block_dict = self.call_inner, [inner], {"inner": inner}
        self.closure = lambda x: self.inner(x)
        self.partial = functools.partial(IndirectCallModule.call_inner, self)
        self.default = lambda x, inner=inner: inner(x)

    def call_inner(self, x):
        return self.inner(x)

    def forward(self, x):
        routes = {"child": self.inner, "list": self.block_list[0], "dict": self.block_dict["inner"]}
        function = routes[self.route] if self.route in routes else getattr(self, self.route)
        if self.reentrant is None:
            return function(x)
        return checkpoint(function, x, use_reentrant=self.reentrant)
