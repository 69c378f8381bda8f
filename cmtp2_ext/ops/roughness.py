"""``compute_roughness(logits)``: the mean squared second difference along the last axis."""

from cmtp2_ext.backends.interface import ROUGHNESS
from cmtp2_ext.ops._autograd import define_pointwise

compute_roughness = define_pointwise(ROUGHNESS)
