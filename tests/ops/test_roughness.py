"""The Triton kernel of ``head.roughness`` gives the reference's value and derivatives."""

import pytest
import torch
from torch.testing import assert_close

from cmtp2_ext.backends.reference import roughness as reference
from cmtp2_ext.backends.registry import load_backend
from cmtp2_ext.ops.roughness import compute_roughness

pytestmark = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def select_triton(backend, monkeypatch):
    kernel = load_backend("triton")["roughness"]
    monkeypatch.setattr("cmtp2_ext.ops._dispatch.find_kernel", lambda *_: kernel)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3,), (256, 32), (2, 301, 33), (2, 9000)])
def test_kernel_matches_reference(backend, dtype, shape):
    logits = torch.randn(*shape, 2, dtype=dtype, device=backend.device)[..., 0].requires_grad_()
    actual, (expected,) = compute_roughness(logits), reference.compute_roughness(logits)
    assert "Pointwise" in actual.grad_fn.name()
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(logits.numel() * x / 9, logits) for x in (actual, expected)))


@pytest.mark.parametrize("shape", [(0, 5), (4, 2)])
def test_logits_without_a_second_difference_give_zero(backend, shape):
    assert compute_roughness(torch.randn(shape, device=backend.device)) == 0


def test_second_derivative_passes_gradgradcheck(backend):
    logits = torch.randn(4, dtype=torch.float64, device=backend.device, requires_grad=True)
    assert torch.autograd.gradgradcheck(compute_roughness, logits, fast_mode=True)
