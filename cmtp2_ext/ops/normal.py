"""``compute_normal_log_cdf(z)``: log Φ(z), with accurate derivatives far into both tails."""

from cmtp2_ext.backends.interface import NORMAL_LOG_CDF
from cmtp2_ext.ops._autograd import define_pointwise

compute_normal_log_cdf = define_pointwise(NORMAL_LOG_CDF)
