"""The sweeps of ``AxisTP2Loss``, from given random draws."""

from torch import Tensor

from cmtp2_ext.backends.interface import EXTEND_RANGE, SWEEPS, SweepArgs, Sweeps
from cmtp2_ext.ops._dispatch import dispatch

__all__ = ["SweepArgs", "Sweeps", "compute_sweeps", "extend_range"]


def compute_sweeps(x: Tensor, span_values: Tensor | None, args: SweepArgs, backend: str) -> Sweeps:
    """Return the sweeps through the batch ``x``. Every backend gives the same ones."""
    return dispatch(SWEEPS, backend, (x, span_values, args))


def extend_range(x: Tensor, bounds: Tensor, column_indices: Tensor, backend: str) -> Tensor:
    """Return ``bounds``, ``[F, 2]``, extended to the finite values in those columns of ``x``."""
    return dispatch(EXTEND_RANGE, backend, (x, bounds, column_indices))
