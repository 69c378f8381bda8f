"""From encoded rows to a trained and calibrated network."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._data.targets import Targets
from cmtp2_ext.distributions.grid import Grid
from cmtp2_ext.distributions.sorted_targets import SortedTargets
from cmtp2_ext.distributions.thresholds import UNBOUNDED, build_grid
from cmtp2_ext.estimator import _calibration, _residuals, _samples, _trainer
from cmtp2_ext.estimator._samples import Samples
from cmtp2_ext.nn.kernel_args import compute_member_outputs
from cmtp2_ext.nn.mixture import MixtureNetwork
from cmtp2_ext.nn.transformation import compute_intervals

MAX_BIN_COUNT = 32
BIN_PARTS = 32  # in training. Whole bins would hide errors that are smaller than one.
COMPONENT_COUNT = 3
MIN_NLL_GAIN = 0.02  # on held-out rows, for a mixture to replace one component
MIN_SIZE_FOR_POINT_MASS = 100  # independent observations, for it to get its own output
MIN_INTERIOR_MASS = 0.2  # Lighter values between others are taken for rounding, unless they are 0.
MAX_SCALING_ROWS = 2**15
MAX_CALIBRATION_ROWS = 2**17
MAX_RESIDUAL_ROWS = 2**13
BLOCK_SIZE = 2**15  # rows at a time


class FitOptions(NamedTuple):
    directions: tuple[int, ...]
    categories: Mapping[int, int]
    overrides: Mapping[str, int]  # fields of TrainingConfig
    seed: int
    device: torch.device
    progress: bool
    bounds: tuple[float, float] = UNBOUNDED


class FitResult(NamedTuple):
    network: MixtureNetwork  # on the CPU, in float64
    is_outlier: np.ndarray  # for each row
    contradicted_columns: list[int]


@torch.inference_mode(False)
def fit_network(x: Tensor, targets: Targets, options: FitOptions) -> FitResult:
    """Fit one logistic component, and then a mixture if the residuals suggest several modes."""
    y, weight = targets.y.numpy(), targets.weight.numpy()
    event, groups = (None if v is None else v.numpy() for v in (targets.event, targets.groups))
    samples = _samples.build_samples(x.numpy(), y, weight, event, groups, list(options.categories))
    is_outlier = _find_outliers(y, event, samples)

    problem = _Problem(x, targets, samples, is_outlier, options)
    best = problem.fit_candidate(component_count=1)
    if _residuals.suggests_several_modes(best.residuals):
        mixture = problem.fit_candidate(COMPONENT_COUNT)
        best = mixture if mixture.validation_nll < best.validation_nll - MIN_NLL_GAIN else best
    return FitResult(best.network, is_outlier, problem.find_contradicted_columns(best))


class _Candidate(NamedTuple):
    network: MixtureNetwork
    validation_nll: float
    residuals: _residuals.Residuals


class _Problem:
    """The grid, the folds and the training data, which all candidate models share."""

    def __init__(
        self,
        x: Tensor,
        targets: Targets,
        samples: Samples,
        is_outlier: np.ndarray,
        options: FitOptions,
    ) -> None:
        self.x, self.targets, self.options = x, targets, options
        self.effective_size = samples.compute_effective_size()
        rows, row_count = samples.row_indices, len(samples.row_indices)
        self.config = _trainer.get_default_config(row_count)._replace(**options.overrides)
        # An outlier stays with a weight of 0, so that it changes neither folds nor batches.
        weight = samples.weight * ~is_outlier[rows]
        self.weight = weight = weight / weight.mean()
        self.scaling_x = select_scaling_rows(x, samples)

        y, event = self._select_targets(rows)
        self.target_mean = float(y.numpy() @ weight) / row_count
        # With few rows for each bin, a value that repeats by chance would become a point mass.
        bin_count = min(max(int(samples.observations.sum()) // 6, 4), MAX_BIN_COUNT)
        self.grid = build_grid(y, bin_count, event, torch.from_numpy(weight), options.bounds)
        is_large = self.effective_size >= MIN_SIZE_FOR_POINT_MASS
        self.point_mass_bin = _choose_point_mass(self.grid, y, weight) if is_large else None
        self.positions = _compute_positions(self.grid, y, event)

        self.data = build_training_data(
            x, self.positions, weight, samples, self.config.members, options
        )

        rows, weight = select_calibration_rows(rows, weight)
        self.calibration_rows, self.calibration_weight = rows, weight
        self.residual_indices = _samples.resample_rows(weight, min(len(rows), MAX_RESIDUAL_ROWS))
        self.residual_rows = rows[self.residual_indices]

    def fit_candidate(self, component_count: int) -> _Candidate:
        options, config = self.options, self.config
        network = MixtureNetwork(
            options.directions,
            self.grid,
            component_count=component_count,
            point_mass_bin=self.point_mass_bin,
            x=self.scaling_x,
            categories=options.categories,
            ramps=config.ramps,
            width=config.width,
            members=config.members,
            generator=torch.Generator().manual_seed(options.seed),
        )
        _initialize_biases(network.float(), self.positions, self.weight)
        with torch.enable_grad():
            validation_nll = _trainer.train_network(
                network.to(options.device), self.data, config, options.seed + 1, options.progress
            )
        network.requires_grad_(False)
        output = compute_output(network, self.x[self.calibration_rows].to(options.device))
        output, head = output.cpu().double(), network.cpu().double().head
        head.load_state_dict(self.grid.state(), strict=False)  # MPS rounds a grid.

        _calibration.inflate_spread(head, self.effective_size)
        if not self.grid.horizon.isfinite():
            _calibration.match_mean(head, output, self.calibration_weight, self.target_mean)
        residuals = self._compute_residuals(network, output[self.residual_indices])
        return _Candidate(network, validation_nll, residuals)

    def find_contradicted_columns(self, candidate: _Candidate) -> list[int]:
        network = candidate.network
        return _residuals.find_contradicted_columns(
            network.directions,
            self.x[self.residual_rows].double(),
            candidate.residuals,
            lambda x: self._compute_residuals(network, compute_output(network, x)),
        )

    def _compute_residuals(self, network: MixtureNetwork, output: Tensor) -> _residuals.Residuals:
        distribution = network.head.distribution(output)
        y, event = self._select_targets(self.residual_rows)
        return _residuals.compute_residuals(distribution, y, event, self.effective_size)

    def _select_targets(self, rows: np.ndarray) -> tuple[Tensor, Tensor | None]:
        event = self.targets.event
        return self.targets.y[rows], None if event is None else event[rows]


def build_training_data(
    x: Tensor,
    positions: Tensor,
    weight: np.ndarray,
    samples: Samples,
    member_count: int,
    options: FitOptions,
    oversampling: np.ndarray | float = 1.0,
    effective_row_count: int | None = None,
) -> _trainer.TrainingData:
    """Assign folds to the samples, whose ``positions`` and ``weight`` (of mean 1) are given.

    Batches draw a sample ``oversampling`` times as often, with that much less weight.
    ``effective_row_count`` replaces the number of samples in the choice of the fold count.
    """
    rows, row_count = samples.row_indices, len(samples.row_indices)
    fold_count = _trainer.choose_fold_count(
        effective_row_count or row_count, int(samples.unit.max()) + 1, member_count
    )
    folds = _samples.assign_folds(samples, fold_count, np.random.default_rng(options.seed))
    # A heavy row becomes several light ones, so batches draw it as often as its weight says.
    copies = np.maximum((weight * oversampling).round(), 1).astype(np.int32)
    index = np.arange(row_count).repeat(copies) if copies.max() > 1 else slice(None)
    copy_weights = ((weight / copies)[index] * copies.mean()).astype(np.float32)
    effective_size = samples.compute_effective_size()
    to_device = functools.partial(torch.as_tensor, device=options.device)
    return _trainer.TrainingData(
        to_device(x.index_select(0, torch.from_numpy(rows[index]))),
        to_device(positions[:, index].contiguous()),
        to_device(copy_weights),
        to_device(folds[index]),
        effective_size,
    )


def compute_output(network: MixtureNetwork, x: Tensor) -> Tensor:
    """Return the network's output for rows ``[N, d]``, in blocks of bounded memory."""
    output = x.new_empty(len(x), network.head.in_features)
    for rows, block in zip(x.split(BLOCK_SIZE), output.split(BLOCK_SIZE), strict=True):
        # Unlike that of sum, the order of cumsum's additions does not depend on the row count.
        total = compute_member_outputs(network, rows[None]).cumsum(0)[-1]
        torch.div(total, network.members, out=block)
    return output


def _compute_positions(grid: Grid, y: Tensor, event: Tensor | None) -> Tensor:
    """Return the positions around each target in float32, computed in blocks of bounded memory."""
    positions = y.new_empty(2, len(y), dtype=torch.float32)
    for start in range(0, len(y), BLOCK_SIZE):
        rows = slice(start, start + BLOCK_SIZE)
        block_event = None if event is None else event[rows]
        positions[:, rows] = compute_intervals(grid, y[rows], block_event, BIN_PARTS)
    return positions


def _find_outliers(y: np.ndarray, event: np.ndarray | None, samples: Samples) -> np.ndarray:
    targets = SortedTargets.sort(y[samples.row_indices], samples.weight)
    low_count, high_count = targets.count_outliers()
    is_outlier = (y < targets.values[low_count]) | (y > targets.values[-1 - high_count])
    return is_outlier if event is None else is_outlier & event


def _choose_point_mass(grid: Grid, y: Tensor, weight: np.ndarray) -> int | None:
    """Return the bin of the single value that gets a probability of its own, if there is one.

    It is the heaviest value at an end of the grid, or else one that outweighs its neighbors.
    """
    bin_count = len(grid.thresholds)
    masses = np.bincount(grid.bins(y).numpy(), weight, bin_count)
    low, high = grid.bounds.numpy()
    is_candidate = (low == high) & np.isfinite(low)
    is_candidate[1:-1] &= (low[1:-1] == 0) | (masses[1:-1] >= MIN_INTERIOR_MASS * masses.sum())
    if grid.step > 0:  # Among whole numbers, every frequent value has a bin.
        with np.errstate(invalid="ignore"):  # The bin past the last event is [inf, inf].
            densities = masses / (high - low + 1)
        is_candidate[1:-1] &= densities[1:-1] > 4 * np.maximum(densities[:-2], densities[2:])
    if bin_count < 3 or not is_candidate.any():
        return None
    return int(np.argmax(masses * is_candidate))


def select_calibration_rows(rows: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and their weights, or a resample of equal weights if there are too many."""
    if len(rows) <= MAX_CALIBRATION_ROWS:
        return rows, weight
    return rows[_samples.resample_rows(weight, MAX_CALIBRATION_ROWS)], np.ones(MAX_CALIBRATION_ROWS)


def select_scaling_rows(x: Tensor, samples: Samples) -> Tensor:
    """Return rows in proportion to their weights, and those that hold each column's extremes."""
    count = len(samples.weight)
    if count <= MAX_SCALING_ROWS and not np.ptp(samples.weight):
        return x[samples.row_indices]
    index = _samples.resample_rows(samples.weight, min(4 * count, MAX_SCALING_ROWS))
    values = x.numpy()
    extremes = np.stack([np.fmin.reduce(values), np.fmax.reduce(values)])
    return torch.cat([x[samples.row_indices[index]], torch.from_numpy(extremes)])


@torch.no_grad()
def _initialize_biases(network: MixtureNetwork, positions: Tensor, weight: np.ndarray) -> None:
    """Start every member at the median target, and p at half of the point mass."""
    head = network.head
    middles = positions.clamp(0, len(head.thresholds) - 1).mean(0).numpy()
    if head.point_mass_bin is not None:
        has_mass = head.contains_point_mass(positions).numpy()
        probability = np.average(has_mass, weights=weight) / 2
        network.last.bias[..., 2] = np.log(probability / (1 - probability))
        weight = np.where(has_mass, weight / 2, weight)
    ascending = SortedTargets.sort(middles, weight)
    median = ascending.values[ascending.find_indices(ascending.total_weight / 2)]
    network.last.bias[..., 0] = head.transformation().at(torch.tensor(median, device="cpu"))
