"""Timing everything else that users call, at a usual size and at ten times that."""

import importlib
import pkgutil
import statistics
import subprocess
import sys
from collections.abc import Iterator

import torch

from bench.speed import api, on_gpu, timing
from bench.speed.baselines import OURS
from bench.speed.ops import Row


def _iter_cpu_groups() -> Iterator[api.Group]:
    for area in pkgutil.iter_modules(api.__path__, f"{api.__name__}."):
        yield from importlib.import_module(area.name).iter_groups()


def _measure_import_ms() -> float:
    code = "import torch; from time import perf_counter as now\n"
    code += "start = now(); import cmtp2_ext; print(now() - start)"
    return 1e3 * statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)
    )


def time_entry_points(device: str, seed: int, count: int) -> Iterator[Row]:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    for case, steps in on_gpu.iter_groups() if device == "cuda" else _iter_cpu_groups():
        peaks = {name: timing.measure_peak_mib(step, device) for name, step in steps.items()}
        for name, ms in timing.measure_milliseconds(steps, device, rounds=15).items():
            yield {
                "suite": "entry points",
                "case": case,
                "method": name,
                "ms": ms,
                "peak_mib": peaks[name],
            }
    yield {
        "suite": "entry points",
        "case": "import cmtp2_ext, after torch",
        "method": OURS,
        "ms": _measure_import_ms(),
    }
