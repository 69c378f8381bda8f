"""From encoded rows and class indices to a trained network."""

import functools

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from cmtp2_ext._data.targets import Targets
from cmtp2_ext.estimator import _fitting, _residuals, _samples, _trainer
from cmtp2_ext.nn.classification import ClassNetwork, NominalNetwork, OrdinalNetwork

MAX_ROWS_PER_MINORITY_ROW = 20  # Further rows of the largest class add little information.
MAX_LOGIT_SHIFT = 3.0

# A label is noisier than a number. So against the regressor, the L1 penalty decays less, and a
# higher learning rate is averaged over more steps and more members.
_build_config = functools.partial(
    _trainer.TrainingConfig, linear_l1_fraction=0.35, averaging_intervals=3, complexity_penalty=4
)
CONFIGS = {  # by the effective number of rows
    5000: _build_config(16, 28, 20, 2400, 600, 160, 0.025, 0.1, 0.6, 0.12),
    25_000: _build_config(32, 44, 8, 8000, 2000, 256, 0.018, 0.07, 0.3, 0.06),
    200_000: _build_config(32, 60, 4, 12_000, 5000, 512, 0.015, 0.03, 0.1, 0.05),
}


@torch.inference_mode(False)
def fit_network(
    network_type: type[ClassNetwork],
    x: Tensor,
    classes: np.ndarray,
    targets: Targets,
    options: _fitting.FitOptions,
) -> tuple[ClassNetwork, list[int]]:
    """Return the network, on the CPU in float64, and the columns that the data contradict.

    ``classes`` holds the class index of each row, from 0 and with none unused.
    """
    groups = None if targets.groups is None else targets.groups.numpy()
    samples = _samples.build_samples(
        x.numpy(), classes, targets.weight.numpy(), None, groups, list(options.categories)
    )
    rows, weight = samples.row_indices, samples.weight / samples.weight.mean()
    frequencies = np.bincount(classes[rows], weight) / len(rows)
    counts = np.bincount(classes[rows], samples.observations)
    row_count = min(len(rows), round(MAX_ROWS_PER_MINORITY_ROW * (counts.sum() - counts.max())))
    config = _trainer.get_default_config(row_count, CONFIGS)._replace(**options.overrides)
    network = network_type(
        options.directions,
        len(frequencies),
        x=_fitting.select_scaling_rows(x, samples),
        categories=options.categories,
        ramps=config.ramps,
        width=config.width,
        members=config.members,
        generator=torch.Generator().manual_seed(options.seed),
    )
    network.float().initialize_prior(torch.from_numpy(frequencies))

    positions = network.compute_positions(torch.from_numpy(classes[rows]).double()).float()
    # Without it, most batches would hold no row of a rare class. The loss stays unbiased.
    oversampling = np.sqrt(frequencies.max() / frequencies)
    data = _fitting.build_training_data(
        x,
        positions,
        weight,
        samples,
        config.members,
        options,
        oversampling[classes[rows]],
        row_count,
    )
    with torch.enable_grad():
        _trainer.train_network(
            network.to(options.device), data, config, options.seed + 1, options.progress
        )
    network.requires_grad_(False).cpu().double()
    if isinstance(network, NominalNetwork):
        return network, []

    by_class = classes[rows].argsort(stable=True)  # so that a resample keeps the frequencies
    rows, weight = rows[by_class], weight[by_class]
    residual_rows = rows[_samples.resample_rows(weight, min(len(rows), _fitting.MAX_RESIDUAL_ROWS))]
    rows, weight = _fitting.select_calibration_rows(rows, weight)
    _match_mean_class(network, x[rows].double(), classes[rows], weight)
    return network, _find_contradicted_columns(
        network, x[residual_rows].double(), classes[residual_rows], data.effective_size
    )


def _match_mean_class(
    network: OrdinalNetwork, x: Tensor, classes: np.ndarray, weight: np.ndarray
) -> None:
    """Shift every logit so that the predicted mean class index equals that of ``classes``.

    The trainer's temperature moves probabilities to or from 1/2, which biases a rare class.
    """
    logits = network.compute_logits(_fitting.compute_output(network, x)).numpy()

    def compute_squared_error(shift: float) -> float:
        return float((special.expit(logits + shift).sum(1) - classes) @ weight) ** 2

    bounds = -MAX_LOGIT_SHIFT, MAX_LOGIT_SHIFT
    network.shift_logits(optimize.minimize_scalar(compute_squared_error, bounds=bounds).x)


def _find_contradicted_columns(
    network: OrdinalNetwork, x: Tensor, classes: np.ndarray, effective_size: float
) -> list[int]:
    def compute_residuals(x: Tensor) -> _residuals.Residuals:
        probabilities = network.compute_probabilities(_fitting.compute_output(network, x)).numpy()
        levels = (probabilities.cumsum(1) - probabilities / 2)[np.arange(len(x)), classes]
        means, is_exact = probabilities @ np.arange(probabilities.shape[1]), np.zeros(len(x), bool)
        return _residuals.Residuals(classes, means, levels, is_exact, min(effective_size, len(x)))

    return _residuals.find_contradicted_columns(
        network.directions, x, compute_residuals(x), compute_residuals
    )
