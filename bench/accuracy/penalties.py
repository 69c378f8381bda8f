"""The penalties that the arms add to one baseline. Each maps (model, x) to a scalar."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.accuracy.data import Split
from cmtp2_ext import AxisTP2Loss, CMTP2Loss, floored_log
from cmtp2_ext._data.directions import Directions
from cmtp2_ext.losses.eval_mode import wrap_in_eval_mode
from cmtp2_ext.losses.pairs import LatticeCorners, sample_pairs
from cmtp2_ext.reference import violation

Penalty = Callable[[nn.Module, Tensor], Tensor]
PAIRS = 256


def sampled(split: Split) -> Penalty:
    """The original recipe: one random quadruple a pair, on log(H + 1e-6)."""
    corners = LatticeCorners(Directions(split.directions))

    def penalty(model: nn.Module, x: Tensor) -> Tensor:
        pairs = sample_pairs(x, PAIRS)
        cdf = model(torch.cat([x[pairs[0]], *corners(x, pairs)])).exp()
        b, c = torch.randint(cdf.shape[1], (2, PAIRS, 1))
        at = torch.cat([b, c, b.minimum(c), b.maximum(c)])
        return violation(*floored_log(cdf.gather(1, at)).chunk(4)).mean()

    return penalty


def _on_sweeps(change: Callable[[Tensor], Tensor]) -> Callable[[Split], Penalty]:
    """Penalises rises of change(log_cdf) between neighbours, on the sweeps of AxisTP2Loss."""

    def make(split: Split) -> Penalty:
        axis = AxisTP2Loss(split.directions)

        def penalty(model: nn.Module, x: Tensor) -> Tensor:
            points, a, *_ = axis._sample_sweeps(x)
            sweeps = wrap_in_eval_mode(model)(points).unflatten(0, a.shape)
            return (change(sweeps).diff(dim=-2) * a.diff().sign()[..., None]).relu().mean()

        return penalty

    return make


PENALTIES: dict[str, Callable[[Split], Penalty]] = {
    "axis": lambda split: AxisTP2Loss(split.directions),
    "axis with span": lambda split: AxisTP2Loss(split.directions, span=split.span),
    "lattice": lambda split: CMTP2Loss(split.directions, pairs=PAIRS),
    "sampled": sampled,
    "minors": _on_sweeps(lambda log_cdf: -log_cdf.diff()),
    "hinge": _on_sweeps(torch.exp),
}
