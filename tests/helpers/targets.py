"""Training targets of each kind that a grid distinguishes."""

import functools

import numpy as np
import torch

from cmtp2_ext import Binned, Grid, log_cumulative_softmax, tail_dense_thresholds

KINDS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "positive": lambda rng, n: rng.exponential(size=n),
    "long tail": lambda rng, n: rng.lognormal(3, 1.5, n).astype(np.float32),
    "zeros": lambda rng, n: rng.lognormal(size=n) * (rng.random(n) < 0.3),
    "cap": lambda rng, n: rng.normal(size=n).clip(max=0.7).astype(np.float32),
    "inner point mass": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 0.7),
    "counts": lambda rng, n: rng.negative_binomial(1, 0.1, n),
    "large counts": lambda rng, n: rng.poisson(15, n).astype(np.float32),
    "signed integers": lambda rng, n: rng.normal(0, 40, n).round(),
    "ratings": lambda rng, n: rng.choice([0.5, 1.0, 2.5, 4.0], n),
    "two values": lambda rng, n: rng.random(n) < 0.3,
    "censored": lambda rng, n: rng.exponential(size=n),
    "censored days": lambda rng, n: rng.geometric(0.01, n),
}


def draw_targets(kind, row_count=3000, seed=0):
    return torch.from_numpy(KINDS[kind](np.random.default_rng(seed), row_count))


@functools.cache
def get_grid(kind, size=8):
    if kind == "plain":
        return Grid([-1.0, 0.5, 0.75, 3.0])
    y = draw_targets(kind)
    if not kind.startswith("censored"):
        return tail_dense_thresholds(y, size)
    end = draw_targets(kind, seed=1).minimum(y.median())
    return tail_dense_thresholds(y.minimum(end), size, event=y <= end)


GRIDS = ["plain", *KINDS]


def make_random_binned(kind, *batch, dtype=torch.float64):
    grid = get_grid(kind)
    return Binned(log_cumulative_softmax(torch.randn(*batch, len(grid.thresholds)).to(dtype)), grid)


def fit_marginal(y, size=32, **options):
    """Return the maximum-likelihood binned distribution of the targets."""
    grid = tail_dense_thresholds(y, size, **options)
    counts = grid.bins(y).bincount(minlength=len(grid.thresholds))
    return Binned(log_cumulative_softmax(counts.double().log()), grid)


def make_midpoints(count):
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count
