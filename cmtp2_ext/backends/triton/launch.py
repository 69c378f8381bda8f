"""How every kernel is launched.

No kernel is specialised on a size beyond its power of two and its alignment. None is autotuned,
since a trial run would add its counts a second time.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

MAX_PROGRAMS = 2**23  # in one launch: CUDA takes 2³¹ - 1 programs, and HIP 2³² - 1 threads


# Triton has both of these, but wrapped for use in kernels, which makes a call ten times as slow.
def next_power_of_2(n: int) -> int:
    """Return the smallest power of two that is at least ``n``, and 1 for 0."""
    return 1 << max(n - 1, 0).bit_length()


def ceil_div(n: int, size: int) -> int:
    return (n + size - 1) // size


def get_a_stride(a: Tensor | None) -> int:
    """Return the distance between two chains in a contiguous ``a``, or 0 if they share it."""
    return 0 if a is None or a.dim() == 1 else a.shape[-1]


@functools.cache
def get_options(device_index: int | None, thread_count: int, max_registers: int) -> dict[str, Any]:
    """Return the compiler's options for the current device, which ``device_index`` identifies."""
    if not isinstance(triton.language.sum, triton.JITFunction):  # The interpreter takes none.
        return {}
    target = triton.runtime.driver.active.get_current_target()
    warp_count = max(thread_count // target.warp_size, 1)
    options = {"num_warps": warp_count, "enable_fp_fusion": False}
    if target.backend == "cuda":  # Without a limit, ptxas spills to reach a rounder number.
        options["maxnreg"] = min(2**16 // (32 * warp_count), max_registers)
    return options


def launch(
    kernel: Any,
    program_count: int,
    thread_count: int,
    first: Tensor,
    /,
    max_registers: int = 255,
    **arguments: Any,
) -> None:
    """Run the kernel on the device of its first argument."""
    if not first.is_cuda and not (first.is_cpu and triton.knobs.runtime.interpret):
        raise ValueError(
            f'backend="triton" needs tensors on a GPU, got {first.device}; use backend="auto", '
            "or set TRITON_INTERPRET=1 to run CPU tensors in Triton's interpreter"
        )
    with torch.cuda.device_of(first):
        options = get_options(first.get_device(), thread_count, max_registers)
        kernel.run(first, grid=(program_count,), warmup=False, **arguments, **options)
