"""log_cumulative_softmax, on every backend and under PyTorch's transforms."""

import io
import math

import mpmath
import pytest
import torch
from helpers.kernel_calls import expect_kernels
from helpers.tensors import compute_value_and_grads
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, vmap
from torch.testing import assert_close

from cmtp2_ext import log_cumulative_softmax, reference


def assert_matches_reference(backend, logits, grad_output=None):
    grad_output = torch.randn(logits.shape) if grad_output is None else grad_output
    value, actual_grad = compute_value_and_grads(backend.log_cdf, [logits], grad_output=grad_output)
    expected, expected_grad = compute_value_and_grads(
        reference.log_cumulative_softmax, [logits.double()], grad_output=grad_output
    )
    rtol = 1e-12 if logits.dtype == torch.float64 else 1e-5
    assert value.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert_close(value.double(), expected, rtol=rtol, atol=torch.finfo(value.dtype).tiny)
    scale = max(rtol, torch.finfo(logits.dtype).eps) * logits.shape[-1] ** 0.5
    assert actual_grad.dtype == logits.dtype
    assert_close(actual_grad.double(), expected_grad, rtol=scale, atol=scale)
    assert not value[..., -1].any()


@pytest.mark.parametrize("logit_scale", [1, 40, 1000])
def test_reference_matches_definition(logit_scale):
    logits = logit_scale * torch.randn(9, dtype=torch.float64)
    with mpmath.workdps(3000):
        masses = [mpmath.exp(x) for x in logits.tolist()]
        expected = [float(mpmath.log(sum(masses[: k + 1]) / sum(masses))) for k in range(9)]
    actual = reference.log_cumulative_softmax(logits).tolist()
    assert actual == pytest.approx(expected, rel=1e-12, abs=1e-300)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("logit_scale", [1, 30, 3000])
def test_matches_reference(backend, dtype, logit_scale):
    shapes = [(3, 5), (1,), (2, 1, 9)] + backend.supports_large_inputs * [
        (2, 2, 33),
        (37, 16),
        (50, 2),
        (17, 130),
        (2, 4096),
    ]
    for shape in shapes:
        assert_matches_reference(backend, logit_scale * torch.randn(shape, dtype=dtype))


@pytest.mark.parametrize("step", [0.01, 5, 31, 33, 200])
def test_monotone_logits_match_reference(backend, step):
    increasing = step * torch.arange(40.0 if backend.supports_large_inputs else 12.0)
    assert_matches_reference(backend, torch.stack([increasing, -increasing, increasing.roll(7)]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_strided_and_half_precision_input_matches_reference(backend, dtype):
    row_count, column_count = (36, 20) if backend.supports_large_inputs else (4, 4)
    base = torch.randn(row_count, column_count).to(dtype)
    for view in (
        base,
        base.T,
        base[::2, 1::3],
        base[:1].expand(3, -1),
        base.view(2, -1, column_count).mT,
    ):
        assert_matches_reference(backend, view, torch.randn(view.shape[-1]).expand(view.shape))


def test_upper_bin_likelihood_matches_log_softmax(backend):
    """Its grad_output is about 1e20, of both signs."""
    logits = torch.tensor([0.0, -1, -45, -46], requires_grad=True)
    log_cdf = backend.log_cdf(logits)
    log_mass = log_cdf[2] + (-(log_cdf[1] - log_cdf[2]).expm1()).log()
    expected = logits.log_softmax(0)[2]
    assert_close(log_mass, expected)
    assert_close(*(torch.autograd.grad(x, logits) for x in (log_mass, expected)))


@pytest.mark.parametrize("empty_logit", [-math.inf, -1e9, torch.finfo(torch.float32).min])
def test_empty_bins_add_no_mass(backend, empty_logit):
    shape = (20, 40) if backend.supports_large_inputs else (4, 15)
    logits = torch.randn(shape).masked_fill(torch.rand(shape) < 0.4, empty_logit)
    assert_matches_reference(backend, logits)
    is_interior_empty = (logits == empty_logit) & ((logits != empty_logit).cumsum(1) > 0)
    steps = backend.log_cdf(logits).diff()[is_interior_empty[:, 1:]]
    assert steps.abs().max() <= (0 if backend.name == "cpp" else 1e-6)


def test_log_cdf_is_nondecreasing(variant):
    assert (log_cumulative_softmax(12 * torch.randn(2000, 50)).diff() >= 0).all()


def test_nan_propagates_only_within_row(backend):
    logits = torch.randn(4, 3)
    logits[0, 1], logits[1, 1], logits[2] = math.nan, math.inf, -math.inf
    for result in compute_value_and_grads(backend.log_cdf, [logits], grad_output=torch.ones(4, 3)):
        assert result[:3].isnan().all() and result[3].isfinite().all()


def test_supports_zero_rows_and_bins_past_kernel_limit(backend):
    logits, grad_output = torch.ones(2, 0, 3)
    results = compute_value_and_grads(backend.log_cdf, [logits], grad_output=grad_output)
    assert [x.shape for x in results] == [(0, 3)] * 2
    assert_matches_reference(backend, torch.randn(2, 5000))


def test_first_and_second_derivatives_pass_gradcheck(backend):
    row_count = 2 if backend.supports_large_inputs else 1
    logits = torch.randn(row_count, 3, dtype=torch.float64, requires_grad=True)
    options = {"check_batched_grad": True}
    assert torch.autograd.gradcheck(backend.log_cdf, logits, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(backend.log_cdf, logits, check_fwd_over_rev=True, **options)


def test_result_is_bitwise_independent_of_threads_and_other_rows(variant):
    logits, grad_output = torch.randn(2, 1000, 33)
    logits[::50] *= 100
    expected = compute_value_and_grads(log_cumulative_softmax, [logits], grad_output=grad_output)
    torch.set_num_threads(3)
    actual = compute_value_and_grads(
        log_cumulative_softmax, [logits[5:]], grad_output=grad_output[5:]
    )
    assert_close(actual, tuple(x[5:] for x in expected), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saved_softmax_gradient_equals_recomputed_gradient(variant, dtype):
    logits, grad_output = torch.randn(2, 83, 37, dtype=dtype)
    logits[40, 0], logits[7, 20:] = -200, -math.inf
    recomputed_grad = torch.ops.cmtp2_ext.log_cdf_backward(logits, grad_output, "cpp")
    _, actual_grad = compute_value_and_grads(
        log_cumulative_softmax, [logits], grad_output=grad_output
    )
    assert torch.equal(actual_grad, recomputed_grad)


@pytest.mark.parametrize("pack", [lambda x: x.T.contiguous().T, torch.Tensor.bfloat16])
def test_saved_tensor_hook_does_not_change_gradient(pack):
    logits, grad_output = torch.randn(2, 64, 9).bfloat16().float()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        actual = compute_value_and_grads(log_cumulative_softmax, [logits], grad_output=grad_output)
    expected = compute_value_and_grads(log_cumulative_softmax, [logits], grad_output=grad_output)
    assert_close(actual, expected)


def test_func_transforms_match_kernel():
    """The transforms run the reference, so the kernel and torch's own scan are the oracles."""
    logits = torch.randn(3, 4, dtype=torch.float64)
    with expect_kernels("log_cdf", "log_cdf_backward"):
        value = log_cumulative_softmax(logits)
        jacobian = torch.autograd.functional.jacobian(log_cumulative_softmax, logits)
    assert_close(vmap(log_cumulative_softmax)(logits), value)
    assert_close(jacfwd(log_cumulative_softmax)(logits), jacobian)
    expected = hessian(lambda x: x.softmax(-1).cumsum(-1).sum())(logits)
    assert_close(hessian(lambda x: log_cumulative_softmax(x).exp().sum())(logits), expected)


def test_backward_supports_vmap_and_forward_ad():
    logits, grad_outputs = torch.randn(3, 4, requires_grad=True), torch.randn(2, 3, 4)
    log_cdf = log_cumulative_softmax(logits)

    def compute_vjp(grad_output):
        return torch.autograd.grad(log_cdf, logits, grad_output, retain_graph=True)[0]

    expected = torch.stack([compute_vjp(grad_output) for grad_output in grad_outputs])
    assert_close(vmap(compute_vjp)(grad_outputs), expected)
    with forward_ad.dual_level():
        assert_close(
            forward_ad.unpack_dual(compute_vjp(forward_ad.make_dual(*grad_outputs))),
            expected.unbind(),
        )


def test_hook_on_logits_runs_once():
    logits, hook_calls = torch.randn(4, requires_grad=True), []
    logits.register_hook(hook_calls.append)
    torch.autograd.grad(log_cumulative_softmax(logits).sum(), logits, create_graph=True)
    assert len(hook_calls) == 1


def test_compiled_op_matches_eager():
    torch.compiler.reset()
    options = {"fullgraph": True, "backend": "aot_eager"}
    compiled = torch.compile(log_cumulative_softmax, dynamic=True, **options)
    for step, shape in enumerate([(7, 5), (12, 9)]):
        logits, grad_output = torch.randn(shape), torch.randn(shape)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = compute_value_and_grads(compiled, [logits], grad_output=grad_output)
        expected = compute_value_and_grads(
            log_cumulative_softmax, [logits], grad_output=grad_output
        )
        assert_close(actual, expected, rtol=0, atol=0)
    compute_row_grads = vmap(grad(lambda x: log_cumulative_softmax(x).exp().sum()))
    expected = grad(lambda x: x.softmax(-1).cumsum(-1).sum())(logits)
    assert_close(torch.compile(compute_row_grads, **options)(logits), expected)


def test_operators_pass_opcheck():
    logits, ops = torch.randn(4, 3).T, torch.ops.cmtp2_ext
    for op, tensors in ((ops.log_cdf, [logits.half()]), (ops.log_cdf_backward, [logits, logits])):
        assert set(torch.library.opcheck(op, (*tensors, "auto")).values()) == {"SUCCESS"}


class Head(torch.nn.Module):
    def forward(self, logits):
        return log_cumulative_softmax(logits)


def test_exported_graphs_need_only_torch():
    example, logits = torch.randn(2, 3, 5)
    for strict in (False, True):
        module = torch.export.export(Head(), (example,), strict=strict).module()
        assert "ops.cmtp2_ext" not in module.code
        assert_close(
            compute_value_and_grads(module, [logits], grad_output=example),
            compute_value_and_grads(Head(), [logits], grad_output=example),
        )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_legacy_onnx_exporter_records_the_reference():
    onnx_reference = pytest.importorskip("onnx.reference")
    example, logits = torch.randn(2, 3, 5)
    torch.onnx.export(Head(), (example,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    (actual,) = onnx_reference.ReferenceEvaluator(file.getvalue()).run(None, {"x": logits.numpy()})
    assert_close(torch.from_numpy(actual), Head()(logits))


def test_device_without_kernel_runs_reference():
    logits = torch.empty(3, 4, device="meta")
    results = compute_value_and_grads(log_cumulative_softmax, [logits], grad_output=logits)
    assert [x.shape for x in results] == [(3, 4)] * 2
