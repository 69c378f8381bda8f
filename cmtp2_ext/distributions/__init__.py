"""Threshold grids, and the distributions on them."""

from cmtp2_ext.distributions.binned import Binned
from cmtp2_ext.distributions.families import log_cdf_of
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.thresholds import tail_dense_thresholds

__all__ = ["Binned", "Grid", "log_cdf_of", "tail_dense_thresholds"]
