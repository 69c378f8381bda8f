"""The penalties as losses on a model and a batch of features."""

from cmtp2_ext.losses.axis import AxisTP2Loss
from cmtp2_ext.losses.balancing import balance_losses
from cmtp2_ext.losses.distributed import gather_rows
from cmtp2_ext.losses.lattice import CMTP2Loss

__all__ = ["AxisTP2Loss", "CMTP2Loss", "balance_losses", "gather_rows"]
