"""Timing the two ops: beside their peers, and beside themselves on other input."""

import contextlib
import dataclasses
import importlib
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from threading import Barrier, BrokenBarrierError, Lock

import torch
from torch import Tensor

from bench.speed import timing
from bench.speed.baselines import OURS, Method, get_baselines, get_op, sorting
from bench.speed.cases import Case, draw_cases
from cmtp2_ext import reference
from cmtp2_ext.backends.cpp import extension

Row = dict[str, object]
COMPILE_TIMEOUT_SECONDS = 50


def make_chain_case(
    row_count: int, column_count: int, chain_count: int = 1, **options: object
) -> Case:
    return Case("chain", row_count, (column_count,), chain_count, **options)  # type: ignore[arg-type]


HEADLINE = {
    "cpu": [
        *(
            make_chain_case(*shape)
            for shape in [(4, 4), (64, 16), (256, 32), (1024, 64), (4096, 64)]
        ),
        make_chain_case(16, 64, 256),
        *(make_chain_case(row_count, 32, 4096, log_cdf="nearly") for row_count in (2, 3, 4)),
        *(
            Case("lattice", row_count, grid)
            for row_count, grid in [(128, (32,)), (256, (64,)), (64, (12, 12))]
        ),
    ],
    "cuda": [
        *(make_chain_case(*shape) for shape in [(64, 16), (1024, 64), (4096, 64), (16384, 128)]),
        *(
            make_chain_case(*shape)
            for shape in [(8, 32, 4096), (8, 32, 65536), (256, 32, 256), (1024, 64, 16)]
        ),
        *(
            Case("lattice", row_count, grid)
            for row_count, grid in [(16, (16,)), (256, (64,)), (1024, (64,)), (256, (12, 12))]
        ),
    ],
}


def _build_step(
    case: Case, method: Method, log_cdfs: list[Tensor], a_or_pairs: Tensor | None
) -> timing.Step:
    native = importlib.import_module(f"cmtp2_ext.backends._{case.variant or extension.variant}")

    def step() -> tuple[Tensor, ...]:
        extension.native = native
        if torch.get_num_threads() != case.thread_count:
            torch.set_num_threads(case.thread_count)
        value = method(*log_cdfs, a_or_pairs)
        if not case.compute_grad:
            return (value,)
        value.backward()
        grads = [log_cdf.grad for log_cdf in log_cdfs]
        for log_cdf in log_cdfs:
            log_cdf.grad = None
        return value.detach(), *grads

    return step


def _check_result(
    name: str, case: Case, actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]
) -> None:
    """Gradients are compared on random tables only: the others sit on kinks."""
    agrees = math.isclose(actual[0].item(), expected[0].item(), rel_tol=1e-3, abs_tol=1e-6)
    if case.log_cdf == "random" and case.dtype != "bfloat16":
        for actual_grad, expected_grad in zip(actual[1:], expected[1:], strict=True):
            agrees &= bool((actual_grad - expected_grad).norm() <= 1e-2 * expected_grad.norm())
    if not agrees:
        raise AssertionError(
            f"{name} disagrees on {case}: {actual[0].item()}, not {expected[0].item()}"
        )


def _get_methods(case: Case, device: str, include_slow: bool) -> dict[str, Method]:
    return {OURS: get_op(case)} | get_baselines(case, device, include_slow)


def _time_in_worker(
    suite: str, cases: Sequence[Case], include_slow: bool, barrier: Barrier, lock: Lock
) -> list[Row]:
    """Compile for some cases while the other workers do, and then time them alone on the GPU."""
    torch.set_num_threads(1)
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.recompile_limit = 64  # Past it, a peer would run uncompiled.
    all_methods = [_get_methods(case, "cuda", include_slow) for case in cases]
    for case, methods in zip(cases, all_methods, strict=True):
        inputs = case.inputs("cuda")
        for name in (name for name in methods if name == OURS or "compile" in name):
            with contextlib.suppress(torch.OutOfMemoryError):  # The workers share the memory.
                _build_step(case, methods[name], *inputs)()
            torch.cuda.empty_cache()
    with contextlib.suppress(BrokenBarrierError):  # One slow compilation must not hold up the rest.
        barrier.wait(COMPILE_TIMEOUT_SECONDS)
    rows = []
    with lock:
        for case, methods in zip(cases, all_methods, strict=True):
            rows += _time_methods(suite, case, methods, "cuda", include_slow)
            torch.cuda.empty_cache()
    return rows


def _time_cases(
    suite: str, cases: Sequence[Case], device: str, include_slow: bool
) -> Iterator[Row]:
    if device == "cpu":
        for case in cases:
            torch.compiler.reset()
            methods = _get_methods(case, device, include_slow)
            yield from _time_methods(suite, case, methods, device, include_slow)
        return
    # Compilation takes far longer than timing, so it runs on every core.
    context, count = multiprocessing.get_context("spawn"), min(os.cpu_count(), len(cases))
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        arguments = include_slow, manager.Barrier(count), manager.Lock()
        jobs = [
            pool.submit(_time_in_worker, suite, cases[i::count], *arguments) for i in range(count)
        ]
        for job in as_completed(jobs):
            yield from () if job.exception() else job.result()
    for job in jobs:  # A failure is raised only now, so that it loses no other worker's results.
        job.result()


def _time_methods(
    suite: str, case: Case, methods: dict[str, Method], device: str, include_slow: bool
) -> Iterator[Row]:
    """Each method is checked against the reference where that fits, and else against ours."""
    log_cdfs, a_or_pairs = case.inputs(device)
    if len(methods) == 1:  # No peer fits.
        return
    steps = {
        name: _build_step(case, method, log_cdfs, a_or_pairs) for name, method in methods.items()
    }
    oracle = steps[OURS]
    if case.quadruples <= 2**25:
        reference_op = getattr(reference, f"{case.op}_penalty")
        oracle = _build_step(
            case,
            lambda *x: reference_op(*(t.double() for t in x[:-1]), x[-1]),
            log_cdfs,
            a_or_pairs,
        )
    expected = oracle()
    for name, step in steps.items():
        _check_result(name, case, step(), expected)
    inputs = sum(log_cdf.nbytes for log_cdf in log_cdfs) / 2**20
    graph_ms, round_count = None, 9
    if device == "cuda":
        # A compiled peer can keep its leaves' autograd nodes, which belong to another stream.
        leaves = [log_cdf.detach().requires_grad_(case.compute_grad) for log_cdf in log_cdfs]
        replay = timing.capture_graph(_build_step(case, methods[OURS], leaves, a_or_pairs))
        round_count = 5
        graph_ms = timing.measure_milliseconds({OURS: replay}, device, round_count)[OURS]
    for name, ms in timing.measure_milliseconds(steps, device, round_count).items():
        peak = timing.measure_peak_mib(steps[name], device) if include_slow else None
        yield {
            "suite": suite,
            "case": str(case),
            "method": name,
            "ms": ms,
            "peak_mib": peak,
            "input_mib": inputs,
            "graph_ms": graph_ms if name == OURS else None,
        }


def time_headline(device: str, seed: int, count: int, cases: Sequence[Case] = ()) -> Iterator[Row]:
    return _time_cases("headline", cases or HEADLINE[device], device, include_slow=True)


def time_random_shapes(device: str, seed: int, count: int) -> Iterator[Row]:
    variants: list[str | None] = [None, "avx2"] if extension.variant == "avx512" else [None]
    cases = list(draw_cases(seed, count, variants))
    if device == "cuda":
        cases = [dataclasses.replace(case, thread_count=1, variant=None) for case in cases]
    return _time_cases(f"draws, seed {seed}", cases, device, include_slow=False)


def _iter_comparisons() -> Iterator[list[Case]]:
    """Each list is a baseline and then variations on it."""
    shapes = [(256, 32), (1024, 64), (4096, 64), (16, 64, 256), (8, 32, 4096)]
    narrower = [{"variant": "avx2"}] if extension.variant == "avx512" else []
    changes = [{"a": "shuffled"}, {"a": "tied"}, {"log_cdf": "nearly"}, {"log_cdf": "satisfied"}]
    changes += [{"dtype": "float64"}, {"dtype": "bfloat16"}, {"strided": True}, *narrower]
    for shape in shapes:
        cases = [
            make_chain_case(*shape),
            *(make_chain_case(*shape, **change) for change in changes),
            make_chain_case(*shape, thread_count=2),
        ]
        yield cases + [make_chain_case(shape[0] + 1, *shape[1:])] * (len(shape) == 2)
    for row_count in (512, 2048, 8192):
        yield [make_chain_case(row_count, 64), make_chain_case(row_count + 1, 64)]
    orders = [
        make_chain_case(16384, 64, log_cdf=log_cdf)
        for log_cdf in ("constant", "satisfied", "reversed", "two-valued")
    ]
    yield [
        make_chain_case(16384, 64),
        make_chain_case(16385, 64),
        make_chain_case(163840, 64),
        *orders,
    ]
    changes = [{}, *narrower, {"thread_count": 2}, {"dtype": "bfloat16"}]
    for row_count, grid in ((256, (64,)), (128, (12, 12))):
        yield [Case("lattice", row_count, grid, **change) for change in changes]
    # With 163,840 rows above, these reach each special path of docs/cpu-kernels.md.
    yield [
        make_chain_case(4096, 63, a=a, compute_grad=compute_grad)
        for compute_grad in (True, False)
        for a in ("absent", "rarely tied")
    ]
    yield [make_chain_case(18, 5, 4096), make_chain_case(18, 2, 4096)]
    yield [
        make_chain_case(32768, 64),
        make_chain_case(32768, 64, thread_count=2),
        make_chain_case(32768, 64, dtype="bfloat16"),
    ]


def time_variations(device: str, seed: int, count: int) -> Iterator[Row]:
    for cases in _iter_comparisons():
        inputs = {str(case): (case, *case.inputs(device)) for case in cases}
        steps = {
            name: _build_step(case, get_op(case), *rest) for name, (case, *rest) in inputs.items()
        }
        if cases[0] == make_chain_case(4096, 64):
            log_cdf = inputs[str(cases[0])][1][0]
            steps["NumPy, only forming and sorting the keys"] = lambda t=log_cdf: (
                sorting.sort_keys_only(t)
            )
        for step in steps.values():
            step()
        for name, ms in timing.measure_milliseconds(steps, device, rounds=15).items():
            row: Row = {"suite": "variations", "case": str(cases[0]), "method": name, "ms": ms}
            if name in inputs:
                row["peak_mib"] = timing.measure_peak_mib(steps[name], device)
                row["input_mib"] = sum(log_cdf.nbytes for log_cdf in inputs[name][1]) / 2**20
            yield row
