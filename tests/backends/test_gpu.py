"""Determinism, launch counts, synchronization, streams and graph capture, on a GPU."""

from functools import partial

import pytest
import torch
from helpers.tensors import compute_value_and_grads, make_exact_log_cdf, make_lattice_inputs
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import cmtp2_ext
from cmtp2_ext import chain_penalty, lattice_penalty, log_cumulative_softmax

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_masked_log_cdf(*shape, scale=1):
    """With a scale of 4096, entries lie on both sides of the mask threshold."""
    log_cdf = make_exact_log_cdf(*shape).detach() * scale
    return log_cdf.masked_fill(torch.rand(shape) < 0.1, -1e4)


def compute_weighted_log_cdf(logits, weights):
    return log_cumulative_softmax(logits) * weights


# Together, these cases cover every kernel and every branch in it.
CASES = {
    "short chains": lambda: (chain_penalty, [make_masked_log_cdf(300, 8, 32)], torch.randn(300, 8)),
    "compared pairs": lambda: (chain_penalty, [make_masked_log_cdf(3, 40, 33)], torch.randn(40)),
    "longest tile": lambda: (chain_penalty, [make_masked_log_cdf(16_000, 3).float()], None),
    "long chain": lambda: (
        chain_penalty,
        [make_masked_log_cdf(1000, 33)],
        torch.randint(50, (1000,)),
    ),
    "overlapping masked keys": lambda: (
        chain_penalty,
        [make_masked_log_cdf(3000, 4, scale=4096)],
        None,
    ),
    "a few longer lines": lambda: (
        chain_penalty,
        [make_masked_log_cdf(40_000, 3)],
        torch.randn(40_000),
    ),
    "lines in chunks": lambda: (chain_penalty, [make_exact_log_cdf(9000, 33)], torch.randn(9000)),
    "lattice": lambda: (lattice_penalty, make_lattice_inputs(make_masked_log_cdf, 70, 33), None),
    "lattice in strips": lambda: (
        lattice_penalty,
        make_lattice_inputs(make_exact_log_cdf, 9, 300),
        None,
    ),
    "lattice on a grid": lambda: (
        lattice_penalty,
        make_lattice_inputs(make_exact_log_cdf, 20, 5, 6),
        None,
    ),
    "head": lambda: (
        compute_weighted_log_cdf,
        [torch.randn(500, 33).double() * 99],
        torch.randn(500, 33).double(),
    ),
}


def prepare_step(name, device="cuda"):
    """Return a function that runs the case on ``device``, and the result from the CPU."""
    op, inputs, last_argument = CASES[name]()
    expected = compute_value_and_grads(op, inputs, last_argument)
    inputs = [t.to(device) for t in inputs]
    last_argument = last_argument if last_argument is None else last_argument.to(device)
    return lambda: compute_value_and_grads(op, inputs, last_argument), tuple(
        x.to(device) for x in expected
    )


@pytest.mark.parametrize("name", CASES)
def test_result_is_bitwise_deterministic(name):
    step, expected = prepare_step(name)
    first_result = step()
    assert_close(first_result, expected, rtol=1e-5, atol=1e-13)
    for _ in range(20):
        assert_close(step(), first_result, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "max_launch_count"),
    [("short chains", 3), ("compared pairs", 4), ("lattice", 4), ("head", 2)],
)
def test_launch_count_is_within_limit(name, max_launch_count):
    op, inputs, last_argument = CASES[name]()
    inputs = [x.cuda().requires_grad_() for x in inputs]
    last_argument = None if last_argument is None else last_argument.cuda()
    step = (
        partial(log_cumulative_softmax, *inputs)
        if op is compute_weighted_log_cdf
        else partial(op, *inputs, last_argument)
    )
    grad_output = torch.ones_like(step())
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.autograd.grad(step(), inputs, grad_output)
        torch.cuda.synchronize()
    launches = [event.name for event in profiler.events() if event.device_type.name == "CUDA"]
    assert 0 < len(launches) <= max_launch_count, launches


def run_without_synchronization(step):
    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        return step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", CASES)
def test_no_host_synchronisation(name):
    step, expected = prepare_step(name)
    assert_close(run_without_synchronization(step), expected)


@pytest.mark.parametrize("loss", [cmtp2_ext.AxisTP2Loss, cmtp2_ext.CMTP2Loss])
def test_losses_do_not_synchronise(loss):
    model = nn.Sequential(nn.Linear(3, 4), cmtp2_ext.CumulativeSoftmaxHead([0, 1, 2])).cuda()
    x, loss = torch.randn(20, 3, device="cuda"), loss([1, -1, 0]).cuda()
    run_without_synchronization(lambda: loss(model, x).backward())
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("name", CASES)
def test_side_stream_and_graph_capture_match_cpu(name):
    step, expected = prepare_step(name)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        side_stream_result = step()
    torch.cuda.current_stream().wait_stream(stream)
    assert_close(side_stream_result, expected)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(2):
        captured[0].fill_(-1)
        graph.replay()
        assert_close(captured, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_input_on_noncurrent_device_matches_cpu():
    step, expected = prepare_step("long chain", "cuda:1")
    with torch.cuda.device(0):
        assert_close(step(), expected)


def test_cpp_backend_accepts_cuda_tensors():
    log_cdf = make_exact_log_cdf(9, 4).cuda()
    assert_close(
        *(
            compute_value_and_grads(chain_penalty, [log_cdf], None, backend=b)
            for b in ("cpp", "triton")
        )
    )
