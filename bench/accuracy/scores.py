"""Held-out scores of one fitted model."""

import torch
from torch import Tensor, nn

from bench.accuracy.data import Split
from cmtp2_ext import Binned, Grid, diagnose_model, metrics
from cmtp2_ext._data.directions import Directions
from cmtp2_ext.losses.sampling import SweepSampler

TAILS = torch.tensor([0.05, 0.95])


def _largest_rise(lines: Tensor) -> float:
    return float((lines - lines.cummin(-2).values).max())


def _bins_nll(table: Tensor, thresholds: Tensor, y: Tensor) -> float:
    """Without the shape inside each bin, which is the same for every arm."""
    grid = Grid(thresholds)
    return float((grid.log_share(y) - Binned(table, grid).log_prob(y)).mean())


@torch.no_grad()
def score(model: nn.Module, split: Split, part: str) -> dict[str, float]:
    x, y, grid = split.x[part], split.y[part], split.grid
    predicted = Binned(model(x), grid)
    report = diagnose_model(model, x, split.directions, anchors=128, pairs=2048)
    coverage = metrics.tail_coverage(predicted, y, x[:, 0])
    low, high = metrics.tail_coverage(predicted, y, x[:, 0], groups=1)[0].tolist()

    torch.manual_seed(0)  # Every arm gets the same sweeps.
    points, a, *_ = SweepSampler(Directions(split.directions), 64, 16)(x)
    sweeps = model(points).unflatten(0, a.shape)
    cdf = sweeps.take_along_dim(a.argsort()[..., None], -2).double().exp()
    # A sweep is a stratified sample of its feature, so its running mean is P(Y <= b | A <= a).
    lower_tail = cdf.cumsum(-2) / torch.arange(1, a.shape[-1] + 1)[:, None]

    scores = {
        "nll": _bins_nll(predicted.log_cdf, grid.thresholds, y),
        "crps": float(metrics.crps(predicted, y)),
        "calibration_error": float(metrics.calibration_error(predicted, y)),
        "crossing_rate": float(metrics.crossing_between_rows(Binned(sweeps, grid), a)),
        "violation_rate": report.violation_rate,
        "mean_violation": report.mean_violation,
        "lattice_violation_rate": report.lattice_violation_rate,
        "coverage_05": low,
        "coverage_95": high,
        "tail_error": float((coverage - TAILS).abs().nanmean()),
        "cdf_rise": _largest_rise(cdf),
        "lower_tail_rise": _largest_rise(lower_tail),
    }
    return scores | (
        {} if split.true_nll is None else {"excess_nll": scores["nll"] - split.true_nll}
    )
