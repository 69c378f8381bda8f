"""The limits on the ops' arguments, and the checks that raise for invalid ones."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MAX_ROWS = 2**20
MAX_GRID_POINTS = 4096
MAX_PAIRS = 2**26
MAX_COUNT = 2**31 - 1
BACKENDS = ("auto", "cpp", "triton", "reference")
MASK_THRESHOLD = -8192  # An entry at or below this represents log 0.
MAX_LOG_PROB = 0.05  # log H is at most 0; the margin allows for a floor and for rounding.

_FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


def check_choice(name: str, value: object, options: tuple[object, ...]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def check_min_integer(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def check_real_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.is_complex() or value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense, real tensor, got {value.dtype}, {value.layout}")


def check_float_tensor(name: str, value: Tensor) -> None:
    is_float = isinstance(value, Tensor) and value.dtype in _FLOAT_DTYPES
    if not is_float or value.is_nested or value.layout is not torch.strided:
        check_real_tensor(name, value)
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {value.dtype}")


def check_same_device(name: str, value: Tensor, other: Tensor) -> None:
    if value.device != other.device:
        raise ValueError(f"{name} is on {value.device}, but must be on {other.device}")


def check_grid_size(grid_shape: Sequence[int]) -> None:
    if math.prod(grid_shape) > MAX_GRID_POINTS:
        raise ValueError(
            f"log_cdf has a grid of {list(grid_shape)} thresholds, past the limit of "
            f"{MAX_GRID_POINTS} grid points; use a coarser grid, or a random subset of the "
            "thresholds in each step"
        )


def check_pair_count(pair_count: int, advice: str) -> None:
    if pair_count > MAX_PAIRS:
        raise ValueError(f"{pair_count} pairs of rows are past the limit of {MAX_PAIRS}; {advice}")


def validate_chain_axes(log_cdf: Tensor, grid_dims: int) -> tuple[int, tuple[int, ...]]:
    """Return the row count and the grid's shape."""
    check_min_integer("grid_dims", grid_dims, 1)
    shape = tuple(log_cdf.shape)
    if len(shape) <= grid_dims:
        raise ValueError(
            f"log_cdf must have an axis of rows and then grid_dims={grid_dims} of thresholds, "
            f"[..., B, K1..Km], got shape {list(shape)}"
        )
    check_grid_size(shape[-grid_dims:])
    return shape[-grid_dims - 1], shape[-grid_dims:]


def check_chain_shape(log_cdf: Tensor, grid_dims: int) -> None:
    row_count, grid_shape = validate_chain_axes(log_cdf, grid_dims)
    advice = "split the rows into several chains, along a leading axis"
    if row_count > MAX_ROWS:
        raise ValueError(
            f"log_cdf has {row_count} rows a chain, past the limit of {MAX_ROWS}; {advice}"
        )
    # The most quadruples that one entry can be in, for each other row.
    max_count_per_row = grid_shape[0] - 1
    if grid_dims > 1:
        check_pair_count(row_count * (row_count - 1) // 2, advice)
        max_count_per_row = math.prod([2 * size - 1 for size in grid_shape])
    if (row_count - 1) * max_count_per_row > MAX_COUNT:
        raise ValueError(
            f"log_cdf has {row_count} rows on a grid of {list(grid_shape)}, past the limit of "
            f"{MAX_COUNT // max_count_per_row + 1} rows a chain for that grid; {advice}"
        )


def validate_chain_feature(a: Tensor, log_cdf: Tensor, grid_dims: int) -> Tensor:
    """Return ``a`` as [B] or [..., B], in float32, float64 or int64, with its order preserved."""
    check_real_tensor("a", a)
    check_same_device("a", a, log_cdf)
    batch_shape = tuple(log_cdf.shape)[:-grid_dims]
    row_count, shape = batch_shape[-1], tuple(a.shape)
    if shape != batch_shape and shape != (row_count,):
        if shape == (row_count, 1) and math.prod(batch_shape[:-1]) == 1:
            a = a[:, 0]
        elif shape and (shape[:-1] == batch_shape or shape[:-1] == (row_count,)) and shape[-1] > 1:
            raise ValueError(
                f"a has {shape[-1]} features a row (shape {list(shape)}), but a chain is ordered "
                "by one scalar; for several features use AxisTP2Loss or CMTP2Loss"
            )
        else:
            other_shape = list(batch_shape) if len(batch_shape) > 1 else [row_count, 1]
            raise ValueError(
                f"a must have one value a row, shape [{row_count}] or {other_shape}, "
                f"got {list(shape)}"
            )
    if a.is_floating_point():
        return a if a.dtype.itemsize > 2 else a.float()
    if a.dtype == torch.uint64:
        return a.long() ^ -(2**63)
    return a.long()


def validate_pairs(pairs: Tensor | None, rows: Tensor) -> tuple[Tensor | None, int]:
    """Return the pairs of indices into ``rows`` as int64, and their count."""
    if pairs is None:
        pair_count = (row_count := rows.shape[0]) * (row_count - 1) // 2
    else:
        check_real_tensor("pairs", pairs)
        if pairs.is_floating_point() or pairs.dtype == torch.bool:
            raise TypeError(f"pairs must hold integer row indices, got {pairs.dtype}")
        if pairs.dim() != 2 or pairs.shape[0] != 2:
            raise ValueError(f"pairs must have shape [2, P], got {list(pairs.shape)}")
        check_same_device("pairs", pairs, rows)
        pairs, pair_count = pairs.long(), pairs.shape[1]
    check_pair_count(pair_count, "pass the pairs in chunks, or a random subset of them")
    return pairs, pair_count


def check_meet_and_join(log_cdf: Tensor, meet: Tensor, join: Tensor, pair_count: int) -> None:
    dtype, shape = log_cdf.dtype, (pair_count, *tuple(log_cdf.shape)[1:])
    for name, value in (("log_cdf_meet", meet), ("log_cdf_join", join)):
        check_float_tensor(name, value)
        if value.dtype != dtype:
            raise TypeError(f"{name} is {value.dtype}, but log_cdf is {dtype}")
        check_same_device(name, value, log_cdf)
        if value.shape != shape:
            raise ValueError(
                f"{name} must have one row a pair on log_cdf's grid, shape {list(shape)}, got "
                f"{list(value.shape)}; evaluate the model at lattice_points(a, pairs)"
            )


def find_out_of_range_pairs(pairs: Tensor, row_count: int) -> Tensor:
    """Return a mask ``[P]`` of the pairs that have an index outside the rows."""
    return ((pairs < 0) | (pairs >= row_count)).any(0)


def check_pair_range(pairs: Tensor | None, row_count: int) -> None:
    """Raise for an index outside the rows. This reads the data, so it synchronizes a GPU."""
    if pairs is not None and (is_invalid := find_out_of_range_pairs(pairs, row_count)).any():
        raise IndexError(
            f"pairs must hold row indices from 0 to {row_count - 1}, "
            f"got {pairs[:, is_invalid][:, 0].tolist()}"
        )


def check_log_probabilities(*log_cdfs: Tensor) -> None:
    """Raise for a finite entry above ``MAX_LOG_PROB``, in the rows and then the meets and joins.

    This reads the data, so it synchronizes a GPU.
    """
    for name, log_cdf in zip(("log_cdf", "log_cdf_meet", "log_cdf_join"), log_cdfs, strict=False):
        if not log_cdf.numel() or log_cdf.amax() <= MAX_LOG_PROB:
            continue
        if (is_invalid := (log_cdf > MAX_LOG_PROB) & log_cdf.isfinite()).any():
            raise ValueError(
                f"{name} must hold log-probabilities, at most {MAX_LOG_PROB}, but has an entry of "
                f"{log_cdf[is_invalid].max().item():.4g}; if these are probabilities, pass "
                "floored_log(cdf), and if they are logits, log_cumulative_softmax(logits)"
            )
