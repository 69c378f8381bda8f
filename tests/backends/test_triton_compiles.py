"""The interpreter accepts code that the compiler rejects, so the kernels are also compiled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = {
    *("_count_pairs_kernel", "_reduce_counts_kernel", "_scale_counts_kernel"),
    *("_count_lines_kernel", "_merge_runs_kernel", "_short_chains_kernel"),
    *("_log_cdf_kernel", "_log_cdf_backward_kernel", "_sweeps_kernel"),
    *("_extend_range_kernel", "_roughness_kernel"),
}


@pytest.mark.parametrize("target", ["sm_90", pytest.param("gfx942", marks=pytest.mark.large)])
def test_every_kernel_compiles(target):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), target]
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    variants = [json.loads(line) for line in output.splitlines()]

    assert {variant["kernel"] for variant in variants} == KERNELS
    for variant in variants:
        assert not variant["call"].startswith("same"), f"compiled again: {variant}"
        assert variant["bytes"] > 0 and variant["shared"] <= 64 * 1024, variant
        assert variant["spills"] <= 128, variant  # bytes in a thread
