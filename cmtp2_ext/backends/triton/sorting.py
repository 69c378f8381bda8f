"""A stable sort of many lines of integers, which gives each key's rank.

A program sorts one tile, as ``tile_sort.py`` describes. A longer line is then merged. Each key
carries its index among all the lines, which is where its rank is stored. A rank is an index of the
same kind.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from cmtp2_ext.backends.triton.launch import ceil_div, launch, next_power_of_2

DEPTH = 16  # keys in one thread, unless a line is too short or too long for that
MIN_THREADS, MAX_THREADS = 128, 512  # in one program
MAX_TILE_BYTES = 2**16  # of keys. They pass through shared memory.
MERGED_TILE = 8192  # keys in a tile of a longer line
MIN_LANES = 8  # So many neighbouring threads share a line, so that they read whole sectors.
MERGE_BLOCK = 1024  # keys in one program


class Tile(NamedTuple):
    """A program's keys: part of a line, or several whole ones."""

    depth: int  # keys in one thread
    lane_count: int  # threads for one line
    thread_count: int

    @classmethod
    def from_length(cls, line_length: int, key_bytes: int) -> "Tile":
        width = next_power_of_2(line_length)
        if width * key_bytes > MAX_TILE_BYTES:
            width = MERGED_TILE
        depth = max(min(width // MIN_LANES, DEPTH), width // MAX_THREADS, 2)
        lane_count = max(width // depth, 1)
        return cls(depth, lane_count, max(lane_count, MIN_THREADS))


class Runs(NamedTuple):
    """Lines whose parts are each in order."""

    keys: Tensor
    indices: Tensor


def merge_runs(
    runs: Runs, ranks: Tensor, line_length: int, run_length: int, line_flags: Tensor | None
) -> None:
    """Fill ``ranks``, ``[line_count, padded_length]``, from sorted runs, which it overwrites.

    If ``line_flags`` is given, it skips the lines where that is 0.
    """
    line_count, padded_length = ranks.shape
    block = min(run_length, MERGE_BLOCK)
    other_runs = Runs(*map(torch.empty_like, runs)) if 2 * run_length < line_length else runs
    while run_length < line_length:
        is_last_pass = 2 * run_length >= line_length
        launch(
            _merge_runs_kernel,
            line_count * ceil_div(line_length, block),
            block // 8,
            runs.keys,
            indices=runs.indices,
            merged=None if is_last_pass else other_runs,
            ranks=ranks,
            line_flags=line_flags,
            line_length=line_length,
            padded_length=padded_length,
            run_length=run_length,
            BLOCK=block,
        )
        runs, other_runs, run_length = other_runs, runs, 2 * run_length


@triton.jit
def store_tile(
    keys: tensor, indices: tensor, ranks: tensor, runs: Runs | None, DEPTH: tl.constexpr
) -> None:
    """Store a sorted tile: as the ranks of whole lines, or else as runs to merge."""
    THREADS: tl.constexpr = keys.shape[0] // DEPTH
    index = tl.program_id(0) * keys.shape[0] + tl.arange(0, keys.shape[0])
    if runs is None:
        rank = tl.arange(0, THREADS)[None, :] * DEPTH + tl.arange(0, DEPTH)[:, None]
        tl.store(ranks + indices, tl.program_id(0) * keys.shape[0] + tl.ravel(rank))
        tl.debug_barrier()
    else:
        tl.store(runs.keys + index, tl.ravel(tl.trans(tl.reshape(keys, (DEPTH, THREADS)))))
        tl.store(runs.indices + index, tl.ravel(tl.trans(tl.reshape(indices, (DEPTH, THREADS)))))


@triton.jit(do_not_specialize=["line_length", "padded_length", "run_length"])
def _merge_runs_kernel(
    keys: tensor,
    indices: tensor,
    merged: Runs | None,  # None in the last pass, which gives the ranks
    ranks: tensor,
    line_flags: tensor | None,
    line_length: tl.int32,
    padded_length: tl.int32,
    run_length: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Each key finds by bisection how many keys of the neighbouring run go before it."""
    block_count = tl.cdiv(line_length, BLOCK)
    line, start = tl.program_id(0) // block_count, tl.program_id(0) % block_count * BLOCK
    if line_flags is None or tl.load(line_flags + line) != 0:
        index = line * padded_length + start + tl.arange(0, BLOCK)
        in_bounds = index < line * padded_length + line_length
        key, key_index = tl.load(keys + index, in_bounds, 0), tl.load(indices + index, in_bounds, 0)
        other_start, is_first = (
            tl.minimum((start & -run_length) ^ run_length, line_length),
            (start & run_length) == 0,
        )
        other_keys, count = (
            keys + line * padded_length + other_start,
            tl.minimum(line_length - other_start, run_length),
        )
        max_key = key - is_first.to(tl.int32)
        lower_count, step = tl.zeros_like(key_index), run_length
        while step > 0:
            probe = tl.minimum(lower_count + step, count)
            lower_count = tl.where(tl.load(other_keys + probe - 1) <= max_key, probe, lower_count)
            step //= 2
        index += lower_count - (start & run_length)
        if merged is None:
            tl.store(ranks + key_index, index, in_bounds)
        else:
            tl.store(merged.keys + index, key, in_bounds)
            tl.store(merged.indices + index, key_index, in_bounds)
