"""The ops, one to a file. Nothing above this package knows which backends exist."""

from cmtp2_ext.ops.chain import chain_penalty
from cmtp2_ext.ops.lattice import lattice_penalty, lattice_points
from cmtp2_ext.ops.log_cdf import floored_log, log_cumulative_softmax

__all__ = [
    "chain_penalty",
    "floored_log",
    "lattice_penalty",
    "lattice_points",
    "log_cumulative_softmax",
]
