"""The registry holds every op, and selects the right kernel for each device."""

import math

import pytest
import torch
from helpers.kernel_calls import disable_kernels, expect_kernels
from helpers.tensors import make_exact_log_cdf
from torch.testing import assert_close

from cmtp2_ext.backends import interface, registry
from cmtp2_ext.backends.interface import CHAIN, LOG_CDF, QUADRATURE
from cmtp2_ext.ops.max_violation import compute_max_violations

find_kernel = registry.find_kernel.__wrapped__
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("backend", ["reference", "cpp"])
def test_backend_has_every_op(backend):
    names = {op.name for op in vars(interface).values() if isinstance(op, interface.Op)}
    missing = {"roughness"} if backend == "cpp" else set()  # It only saves launches.
    assert len(names) == 18 and set(registry.load_backend(backend)) == names - missing


def test_auto_selects_triton_on_a_supported_card(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    assert find_kernel(CHAIN, "auto", GPU) is registry.KERNELS["triton"]["chain"]
    assert find_kernel(QUADRATURE, "auto", GPU) is None
    assert find_kernel(CHAIN, "auto", torch.device("cpu")) is registry.KERNELS["cpp"]["chain"]


def test_only_the_penalties_go_through_the_cpu_on_an_older_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    kernel = find_kernel(CHAIN, "auto", GPU).function
    assert kernel.args == (registry.KERNELS["cpp"]["chain"].function, GPU)
    assert find_kernel(LOG_CDF, "auto", GPU) is None


def test_cpu_fallback_moves_every_result_to_the_device():
    kernel = find_kernel(CHAIN, "cpp", torch.device("meta")).function
    result = kernel(make_exact_log_cdf(5, 3).detach(), None, 1, "mean", False, True)
    assert result.value.is_meta and result.grad.is_meta and result.grad.shape == (5, 3)


def test_max_violation_kernel_matches_reference(variant, monkeypatch):
    log_cdf, a = make_exact_log_cdf(3, 20, 21).detach(), torch.randint(9, (3, 20)).sort().values
    log_cdf[torch.rand(log_cdf.shape) < 0.02] = -1e4
    log_cdf[0, 3, 4] = -math.inf
    group_starts = torch.searchsorted(a, a)
    with expect_kernels("max_violation"):
        actual = compute_max_violations(log_cdf, group_starts)
    disable_kernels(monkeypatch)
    assert actual[:, :-1].all()
    assert_close(actual, compute_max_violations(log_cdf, group_starts))
