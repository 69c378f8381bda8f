"""``integrate_log_concave(a, c, x, direction)``: the integral of exp(a v) / (1 + x expm1(v)) ** c.

It runs from v = 0 to infinity in the given direction, 1 or -1. The arguments broadcast.
"""

from cmtp2_ext.backends.interface import QUADRATURE
from cmtp2_ext.ops._autograd import define_pointwise

integrate_log_concave = define_pointwise(QUADRATURE)
