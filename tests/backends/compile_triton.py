"""Compiles every Triton kernel without a GPU, and prints each variant's resource usage.

    python tests/backends/compile_triton.py sm_90 | gfx942

The backend runs as usual, but its launches stop after compilation, so the kernels are
specialised exactly as they would be on the device.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import cmtp2_ext
from cmtp2_ext._data.directions import Directions
from cmtp2_ext.backends import registry
from cmtp2_ext.backends.triton import launch
from cmtp2_ext.backends.triton.lattice import compute_lattice, compute_lattice_backward
from cmtp2_ext.backends.triton.log_cdf import MAX_BINS, compute_log_cdf, compute_log_cdf_backward
from cmtp2_ext.backends.triton.roughness import compute_roughness
from cmtp2_ext.losses.sampling import SweepSampler
from cmtp2_ext.ops.sweeps import extend_range

TARGETS = {"sm_90": GPUTarget("cuda", 90, 32), "gfx942": GPUTarget("hip", "gfx942", 64)}


def run_chain(*shape, dtype=torch.float32, a=torch.float32, **options):
    row_count = shape[-1 - options.get("grid_dims", 1)]
    a = None if a is None else torch.zeros(row_count, dtype=a)
    cmtp2_ext.chain_penalty(torch.zeros(shape, dtype=dtype), a, backend="triton", **options)


def run_lattice(row_count, *grid, dtype=torch.float32, pair_count=None):
    pairs = None if pair_count is None else torch.zeros(2, pair_count, dtype=torch.int64)
    log_cdf, meet = (
        torch.zeros(n, *grid, dtype=dtype)
        for n in (row_count, pair_count or math.comb(row_count, 2))
    )
    result = compute_lattice(log_cdf, meet, meet, pairs, "sum")
    compute_lattice_backward(*result, dtype)


def run_log_cdf(*shape, dtype=torch.float32):
    logits = torch.zeros(shape, dtype=dtype)
    compute_log_cdf_backward(logits, None, compute_log_cdf(logits)[0])


def draw_sweeps(*shape, dtype=torch.float32):
    x = torch.zeros(shape, dtype=dtype)
    extremes = extend_range(x, x.new_zeros(1, 2), torch.tensor([0]), "triton")
    SweepSampler(Directions({0: 1}), 8, 8)(x, "triton", extremes)


# A call named "same" has sizes within the powers of two of an earlier one.
CALLS = {
    "short chains": lambda: run_chain(4096, 8, 32),
    "short chains, most rows": lambda: run_chain(9, 16, 64, a=None),
    "compared pairs": lambda: run_chain(3, 40, 32),
    "one pair, one column": lambda: run_chain(2, 1, a=None, reduction="none"),
    "grid chain": lambda: run_chain(3, 9, 3, 4, 5, grid_dims=3, dtype=torch.float64, a=torch.int64),
    "long chain": lambda: run_chain(4096, 16),
    "wide chains, float64": lambda: run_chain(256, 8, 1024, dtype=torch.float64),
    "longer chain": lambda: run_chain(40_000, 2, a=None),
    "lattice": lambda: run_lattice(48, 64),
    "lattice in strips, explicit pairs": lambda: run_lattice(
        1, 400, pair_count=1, dtype=torch.float64
    ),
    "lattice in strips, two axes": lambda: run_lattice(3, 12, 300),
    "head": lambda: run_log_cdf(1024, 32, dtype=torch.bfloat16),
    "widest head": lambda: run_log_cdf(1, MAX_BINS, dtype=torch.float64),
    "sweeps": lambda: draw_sweeps(128, 3),
    "sweeps, largest block": lambda: draw_sweeps(2000, 3, dtype=torch.bfloat16),
    "sweeps, long pool": lambda: draw_sweeps(5000, 2, dtype=torch.float64),
    "roughness": lambda: compute_roughness(torch.zeros(256, 32)),
    "roughness, float64": lambda: compute_roughness(torch.zeros(9000, 3).double()),
    "same: roughness": lambda: compute_roughness(torch.zeros(5000, 7)),
    "same: sweeps": lambda: draw_sweeps(17, 1),
    "same: short chains": lambda: run_chain(1, 5, 17) or run_chain(77, 7, 30),
    "same: grid chain": lambda: run_chain(
        2, 16, 4, 3, 7, grid_dims=3, dtype=torch.float64, a=torch.int64
    ),
    "same: long chain": lambda: run_chain(2049, 9) or run_chain(3, 3000, 13),
    "same: lattice": lambda: run_lattice(33, 33) or run_lattice(40, 48),
    "same: head": lambda: run_log_cdf(999, 20, dtype=torch.bfloat16),
}


def read_resource_usage(cubin):
    """Return the registers per thread, and the stack size in bytes, which holds the spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return {"registers": int(registers), "spills": int(stack)}


def compile_kernels(target):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)
    seen_hashes, records = set(), []

    def compile_only(
        kernel, program_count, thread_count, first_argument, /, max_registers=255, **arguments
    ):
        options = launch.get_options(0, thread_count, max_registers)
        compiled = kernel.warmup(first_argument, grid=(program_count,), **arguments, **options)
        if compiled.hash in seen_hashes:
            return
        seen_hashes.add(compiled.hash)
        binary = compiled.asm["cubin" if target == "sm_90" else "hsaco"]
        record = {"call": name, "kernel": kernel.__name__, "threads": thread_count}
        record |= {"bytes": len(binary), "shared": compiled.metadata.shared}
        if target == "sm_90":
            record |= read_resource_usage(binary)
        else:
            record["spills"] = int(re.search(r"ScratchSize: (\d+)", compiled.asm["amdgcn"])[1])
        records.append(record)

    registry.load_backend("triton")
    for module in list(sys.modules.values()):
        if module is not launch and vars(module).get("launch") is launch.launch:
            module.launch = compile_only
    for name in CALLS:
        CALLS[name]()
    return records


if __name__ == "__main__":
    for record in compile_kernels(sys.argv[1]):
        print(json.dumps(record))
