"""Both ops under PyTorch's compiler, transforms and modes."""

import pytest
import torch
from helpers.tensors import (
    compute_value_and_grads,
    make_exact_log_cdf,
    make_lattice_inputs,
    make_random_log_cdf,
)
from torch.func import grad, jacrev, vmap
from torch.testing import assert_close

import cmtp2_ext
from cmtp2_ext import log_cumulative_softmax, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compute_chain_penalty(module, log_cdf):
    return module.chain_penalty(log_cdf, log_cdf.detach().sum(-1).sin())


def compute_lattice_penalty(module, log_cdf):
    pairs = torch.arange(log_cdf.shape[0], device=log_cdf.device)
    pairs = torch.stack([pairs, pairs.roll(1)])
    return module.lattice_penalty(log_cdf, log_cdf.flip(0) * 1.25, log_cdf.flip(1) * 0.75, pairs)


@pytest.fixture(params=[compute_chain_penalty, compute_lattice_penalty])
def op_and_reference(request):
    return lambda t: request.param(cmtp2_ext, t), lambda t: request.param(reference, t)


def make_device_log_cdf(*shape, **options):
    return make_random_log_cdf(*shape, **options).detach().to(DEVICE)


def test_dynamic_shapes_compile_once(op_and_reference):
    op, reference_op = op_and_reference
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, dynamic=True)
    for step, shape in enumerate([(7, 5), (12, 9), (33, 4)]):
        log_cdf = make_device_log_cdf(*shape)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_close(
                compute_value_and_grads(compiled, [log_cdf]),
                compute_value_and_grads(reference_op, [log_cdf]),
            )
    assert_close(compiled(log_cdf), reference_op(log_cdf))  # without a gradient


def test_compiled_all_pairs_and_unreduced_chains_match_eager():
    def compute_penalties(log_cdf, meet, join):
        chain_penalties = cmtp2_ext.chain_penalty(
            meet.unflatten(0, (2, -1)), None, grid_dims=2, reduction="none"
        )
        return (
            cmtp2_ext.lattice_penalty(log_cdf, meet, join)
            + chain_penalties[0]
            - 2 * chain_penalties[1]
        )

    compiled = torch.compile(compute_penalties, fullgraph=True, dynamic=True, backend="aot_eager")
    for log_cdf in (5, 8):
        log_cdfs = make_lattice_inputs(make_device_log_cdf, log_cdf, 3, 4)
        assert_close(
            compute_value_and_grads(compiled, log_cdfs),
            compute_value_and_grads(compute_penalties, log_cdfs),
        )


def test_compiled_reference_has_the_eager_gradient_on_two_axes():
    def compute_penalties(log_cdf, meet, join):
        chain_value = cmtp2_ext.chain_penalty(log_cdf, None, grid_dims=2, backend="reference")
        return chain_value + cmtp2_ext.lattice_penalty(log_cdf, meet, join, backend="reference")

    torch.compiler.reset()
    log_cdfs = make_lattice_inputs(make_device_log_cdf, 8, 3, 4, dtype=torch.float32)
    actual = compute_value_and_grads(torch.compile(compute_penalties, fullgraph=True), log_cdfs)
    assert_close(actual, compute_value_and_grads(compute_penalties, log_cdfs), rtol=1e-4, atol=1e-8)


def test_second_compilation_hits_the_autograd_cache():
    def compute_penalty(logits):
        return cmtp2_ext.chain_penalty(log_cumulative_softmax(logits), None)

    logits, counters = make_device_log_cdf(6, 4), torch._dynamo.utils.counters
    for _ in range(2):
        torch.compiler.reset()
        counters.clear()
        assert torch.compile(compute_penalty, fullgraph=True)(logits) == compute_penalty(logits)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_operators_pass_opcheck(backend):
    if backend.name == "reference":
        pytest.skip("plain PyTorch, with no operator")
    log_cdf, pair_log_cdf = (make_exact_log_cdf(3, n).detach().to(backend.device).T for n in (4, 6))
    a = torch.randn(4, device=backend.device)
    ops, name = torch.ops.cmtp2_ext, backend.name
    for op, args in (
        (ops.chain, (log_cdf, a, 1, "mean", False, name)),
        (ops.chain, (log_cdf.expand(2, 4, 3), None, 1, "none", True, name)),
        (ops.lattice, (log_cdf, pair_log_cdf, pair_log_cdf, None, "mean", name)),
        (ops.snapshot, (log_cdf,)),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_every_backend_runs_compiled_in_inference_mode_and_under_func_grad(backend):
    log_cdf = make_exact_log_cdf(4, 3).detach()
    value, expected_grad = compute_value_and_grads(reference.chain_penalty, [log_cdf], None)
    assert_close(grad(backend.chain)(log_cdf, None), expected_grad)
    torch.compiler.reset()
    compiled = torch.compile(backend.chain, fullgraph=True, backend="aot_eager")
    assert_close(compute_value_and_grads(compiled, [log_cdf], None), (value, expected_grad))
    with torch.inference_mode():
        assert_close(backend.chain(log_cdf.clone(), None), value)


def test_func_transforms_match_reference(op_and_reference):
    op, reference_op = op_and_reference
    log_cdfs = make_device_log_cdf(5, 3, 4)
    assert_close(grad(op)(log_cdfs[:, 0]), grad(reference_op)(log_cdfs[:, 0]))
    assert_close(jacrev(op)(log_cdfs[:, 0]), grad(reference_op)(log_cdfs[:, 0]))
    expected = torch.stack([grad(reference_op)(t) for t in log_cdfs.unbind(1)])
    assert_close(vmap(grad(op), in_dims=1)(log_cdfs), expected)
    assert_close(grad(lambda t: vmap(op, in_dims=1)(t).sum())(log_cdfs), expected.movedim(0, 1))
    assert_close(vmap(op)(log_cdfs), torch.stack([reference_op(t) for t in log_cdfs]))


def test_compiled_func_grad_and_vmap_are_correct(op_and_reference):
    op, reference_op = op_and_reference
    torch.compiler.reset()
    log_cdf = make_device_log_cdf(5, 4)
    assert_close(
        torch.compile(grad(op), fullgraph=True, backend="aot_eager")(log_cdf),
        grad(reference_op)(log_cdf),
    )
    log_cdfs = make_device_log_cdf(3, 5, 4)
    batched = torch.compile(vmap(op), backend="aot_eager")
    assert_close(
        compute_value_and_grads(batched, [log_cdfs]), compute_value_and_grads(vmap(op), [log_cdfs])
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("in_dims", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("a_shape", [(5,), (2, 5)])
def test_vmap_over_log_cdf_or_a_matches_loop(reduction, in_dims, a_shape):
    def compute_loss(op, log_cdf, a):
        return op(log_cdf, a, reduction=reduction).square().sum()

    inputs = make_device_log_cdf(3, 2, 5, 4), torch.randn(3, *a_shape, device=DEVICE)
    inputs = [x[0] if dim is None else x for x, dim in zip(inputs, in_dims, strict=True)]
    actual = vmap(grad(compute_loss, argnums=1), (None, *in_dims))(cmtp2_ext.chain_penalty, *inputs)
    for i in range(3):
        sample = [x if dim is None else x[i] for x, dim in zip(inputs, in_dims, strict=True)]
        assert_close(actual[i], grad(compute_loss, argnums=1)(reference.chain_penalty, *sample))


def test_double_backward_through_head_matches_reference(op_and_reference):
    op, reference_op = op_and_reference
    logits = make_device_log_cdf(4, 3).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: op(log_cumulative_softmax(x) - 1), logits)
    actual, expected = (
        torch.autograd.functional.hessian(lambda x, f=f: f(log_cumulative_softmax(x)) ** 2, logits)
        for f in (op, reference_op)
    )
    assert expected.any()
    assert_close(actual, expected)


def test_autocast_deterministic_and_inference_modes_preserve_result(op_and_reference):
    op, _ = op_and_reference
    log_cdf = make_device_log_cdf(9, 5, dtype=torch.float32)
    expected = compute_value_and_grads(op, [log_cdf])
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        assert_close(compute_value_and_grads(op, [log_cdf]), expected, rtol=0, atol=0)
        assert op(-(log_cdf @ log_cdf.T).abs()).dtype == torch.float32
    with torch.inference_mode():
        assert op(log_cdf) == expected[0]
    torch.use_deterministic_algorithms(True)  # This also fills every new tensor with NaN.
    try:
        assert_close(compute_value_and_grads(op, [log_cdf]), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_meta_tensors_give_output_shapes(op_and_reference):
    value, log_cdf_grad = compute_value_and_grads(
        op_and_reference[0], [torch.empty(6, 4, device="meta")]
    )
    assert (value.device.type, value.shape, log_cdf_grad.shape) == ("meta", (), (6, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vjp_under_no_grad_matches_autograd(backend, dtype):
    """The saved tensors are then functorch wrappers, which have no storage."""
    log_cdf, pair_log_cdf = (
        make_exact_log_cdf(row_count, 3, dtype=dtype).detach() for row_count in (4, 6)
    )
    for op in (
        lambda x: backend.chain(x, None),
        lambda x: backend.lattice(x, pair_log_cdf, pair_log_cdf),
        lambda x: backend.log_cdf(x).sum(),
    ):
        _, compute_vjp = torch.func.vjp(op, log_cdf)
        with torch.no_grad():
            actual = compute_vjp(torch.ones(()))
        assert_close(actual, compute_value_and_grads(op, [log_cdf])[1:])
