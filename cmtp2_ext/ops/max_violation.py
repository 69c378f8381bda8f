"""The largest violation of a chain, for a diagnosis."""

from torch import Tensor

from cmtp2_ext.backends.interface import MAX_VIOLATION
from cmtp2_ext.ops._dispatch import dispatch


def compute_max_violations(log_cdf: Tensor, group_starts: Tensor) -> Tensor:
    """Return ``[chain_count, K]``, as ``backends.interface.MaxViolationKernel`` specifies."""
    return dispatch(MAX_VIOLATION, "auto", (log_cdf, group_starts))
