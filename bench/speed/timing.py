"""Time and peak memory of several methods, interleaved in one run."""

import ctypes
import gc
import math
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

Step = Callable[[], object]
ROUND_SECONDS = 0.02


def _measure_seconds(step: Step, call_count: int, device: str) -> float:
    if device == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(call_count):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / call_count
    begin = time.perf_counter()
    for _ in range(call_count):
        step()
    return (time.perf_counter() - begin) / call_count


def measure_milliseconds(
    steps: dict[str, Step], device: str = "cpu", rounds: int = 9
) -> dict[str, float]:
    """Return each step's median time, over rounds in which they take turns.

    The steps must have been called before. One is skipped once it has had two seconds.
    """
    first = {name: _measure_seconds(step, 1, device) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for round_index in range(1, rounds + 1):
        for name, step in steps.items():
            if round_index * first[name] < 2:
                call_count = math.ceil(ROUND_SECONDS / max(first[name], 5e-5))
                samples[name].append(_measure_seconds(step, call_count, device))
    return {name: 1e3 * statistics.median(samples[name] or [first[name]]) for name in steps}


def capture_graph(step: Step) -> Step:
    """Return the step as a CUDA-graph replay, which leaves out the host's overhead."""
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


def _read_status_kib(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_mib(step: Step, device: str = "cpu") -> float:
    """Return one call's peak resident memory (Linux, glibc), or torch's peak GPU allocation."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    ctypes.CDLL(None).malloc_trim(0)  # so that the call cannot reuse resident pages
    Path("/proc/self/clear_refs").write_text("5")
    before = _read_status_kib("VmRSS")
    step()
    return (_read_status_kib("VmHWM") - before) / 2**10


def get_hardware_name(device: str) -> str:
    """Return a name for the results, such as ``h100`` or ``amd-epyc-family-26``."""
    if device == "cuda":
        words = torch.cuda.get_device_name().split()
        return next((word for word in words if re.search(r"\d", word)), words[-1]).lower()
    info = Path("/proc/cpuinfo").read_text()
    model, family = (re.findall(rf"{key}\s*: (.*)", info) for key in ("model name", "cpu family"))
    return re.sub(r"\W+", "-", " family ".join(model[:1] + family[:1]).lower()) or "cpu"
