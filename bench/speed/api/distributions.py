"""Grids, heads, distributions and metrics."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch import distributions as td

import cmtp2_ext
from bench.speed.api import Group, build_forward_backward
from bench.speed.baselines import OURS, binned
from cmtp2_ext import metrics

THRESHOLDS = torch.linspace(-3, 3, 31)


def _make_log_cdf(row_count: int) -> Tensor:
    """Return log-CDFs as a trained model gives them, with a location and some noise in each bin."""
    logits = -(torch.linspace(-3, 3, 32) - torch.randn(row_count, 1) / 2).square()
    return cmtp2_ext.log_cumulative_softmax(logits + torch.randn(row_count, 32) / 2)


def _iter_numpy_groups(row_count: int) -> Iterator[Group]:
    """Ours includes making the distribution, which checks the table."""
    log_cdf, y, grid = _make_log_cdf(row_count), torch.randn(row_count), cmtp2_ext.Grid(THRESHOLDS)
    arrays = log_cdf.numpy(), THRESHOLDS.numpy()
    yield (
        f"metrics.quantiles, {row_count} x 32, 19 levels",
        {
            OURS: lambda: metrics.quantiles(cmtp2_ext.Binned(log_cdf, grid)),
            "NumPy": lambda: binned.compute_quantiles(*arrays, np.array(metrics.LEVELS)),
        },
    )
    yield (
        f"metrics.crps, {row_count} x 32",
        {
            OURS: lambda: metrics.crps(cmtp2_ext.Binned(log_cdf, grid), y),
            "NumPy": lambda: binned.compute_crps(*arrays, y.numpy()),
        },
    )


def _iter_score_groups(row_count: int) -> Iterator[Group]:
    log_cdf = _make_log_cdf(row_count)
    d, y, x = (
        cmtp2_ext.Binned(log_cdf, THRESHOLDS),
        torch.randn(row_count),
        torch.randn(row_count, 4),
    )
    for name, step in {
        "Binned.mean": lambda: d.mean,
        "Binned.sample": d.sample,
        "Binned.cdf": lambda: d.cdf(y),
        "metrics.nll": lambda: metrics.nll(d, y),
        "metrics.brier, 5 times": lambda: metrics.brier(d, y, THRESHOLDS[13:18], event=x[:, 1] < 1),
        "metrics.calibration_error": lambda: metrics.calibration_error(d, y),
        "metrics.tail_coverage": lambda: metrics.tail_coverage(d, y, x[:, 0]),
        "metrics.crossing_within_rows": lambda: metrics.crossing_within_rows(log_cdf),
        "metrics.crossing_between_rows": lambda: metrics.crossing_between_rows(d, y),
    }.items():
        yield f"{name}, {row_count} x 32", {OURS: step}


def _build_grid_group(row_count: int) -> Group:
    y = torch.randn(row_count).exp()
    return f"tail_dense_thresholds, {row_count} targets", {
        OURS: lambda: cmtp2_ext.tail_dense_thresholds(y),
        "np.sort": lambda: np.sort(y.numpy()),
    }


def _iter_head_groups(row_count: int, column_count: int) -> Iterator[Group]:
    grid, output, y = (
        torch.linspace(-3, 3, column_count - 1),
        torch.randn(row_count, 2),
        torch.randn(row_count),
    )
    for head in (cmtp2_ext.NormalHead, cmtp2_ext.LogisticHead, cmtp2_ext.TransformationHead):
        yield (
            f"{head.__name__}, {row_count} x {column_count}",
            {OURS: build_forward_backward(head(grid), output)},
        )

    def compute_reference_nll(logits: Tensor) -> Tensor:
        log_mass = logits.log_softmax(-1).gather(-1, torch.bucketize(y, grid)[:, None])[:, 0]
        return -torch.where(y.isnan(), torch.nan, log_mass).mean()

    softmax, logits = cmtp2_ext.CumulativeSoftmaxHead(grid), torch.randn(row_count, column_count)
    yield (
        f"CumulativeSoftmaxHead.nll, {row_count} x {column_count}",
        {
            OURS: build_forward_backward(lambda logits: softmax.nll(logits, y), logits),
            "log_softmax and gather, with no checks": build_forward_backward(
                compute_reference_nll, logits
            ),
        },
    )


def _iter_family_groups(row_count: int) -> Iterator[Group]:
    grid = cmtp2_ext.Grid(torch.arange(1.0, 32))
    for family in (td.Normal, td.StudentT, td.Gamma, td.NegativeBinomial):

        def compute_log_cdf(parameters: Tensor, family: type = family) -> Tensor:
            return cmtp2_ext.log_cdf_of(family(10 * parameters[0], parameters[1]), grid)

        step = build_forward_backward(compute_log_cdf, 0.1 + 0.8 * torch.rand(2, row_count))
        yield f"log_cdf_of, {family.__name__}, {row_count} x 32", {OURS: step}


def iter_groups() -> Iterator[Group]:
    for shape in ((256, 32), (4096, 64), (40960, 64)):
        yield from _iter_head_groups(*shape)
    for row_count in (256, 2560):
        yield from _iter_family_groups(row_count)
    for row_count in (10_000, 100_000):
        yield from _iter_score_groups(row_count)
    for row_count in (10**4, 10**6):
        yield from _iter_numpy_groups(row_count)
        yield _build_grid_group(10 * row_count)
