"""Training an ensemble in which each member holds out its own fold.

An L1 penalty starts strong and decays, so training passes from a nearly linear model to a flexible
one. The held-out rows choose a point on that path, and a factor for the spread. If their loss was
still decreasing at the end, a second cycle of the learning rate continues from there.
"""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from cmtp2_ext.estimator._samples import FOLD_COUNT
from cmtp2_ext.estimator.cuda_graph import capture_step
from cmtp2_ext.nn import kernel_args
from cmtp2_ext.nn.classification import NominalNetwork
from cmtp2_ext.nn.mixture import MixtureNetwork
from cmtp2_ext.ops import network as network_ops

WARMUP_STEPS = 20
SECOND_L1_FRACTION = 0.1  # of the penalty, at the start of the second cycle
VALIDATION_COUNT = 25
EARLY_STOPPING_ROUNDS = 8
MIN_LATE_NLL_GAIN = 0.03  # over the second half of the first cycle, for another to follow
MAX_VALIDATION_ROWS = 2**13
PROGRESS_DELAY_SECONDS = 5
LOG_SPREADS = (-0.4, -0.2, 0.0, 0.2, 0.4, 0.7, 1.0, 1.5, 2.0, 3.0)
LOG_SPREAD_OFFSETS = (-0.12, -0.06, 0.0, 0.06, 0.12)

Network = MixtureNetwork | NominalNetwork  # Their heads have interval_nll and log_spread.


class TrainingData(NamedTuple):
    x: Tensor  # [N, d]
    positions: Tensor  # [2, N], around each target
    weight: Tensor  # [N], with a mean of 1
    folds: Tensor  # [N]
    effective_size: float  # the number of independent observations


class TrainingConfig(NamedTuple):
    ramps: int
    width: int
    members: int
    steps: int  # in both cycles together
    first_cycle_steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    l1_penalty: float  # at first, as a fraction of the largest step that Adam takes
    final_l1_fraction: float = 0.01
    linear_l1_fraction: float = 0.1  # of the penalty, on the weights of the linear model
    averaging_intervals: float = 0.5  # the time constant of the weights' average, in validations
    complexity_penalty: float = 10.0  # on the last step, in total NLL


# Few rows call for an ensemble and regularization, and many for a larger network.
SMALL = TrainingConfig(16, 60, FOLD_COUNT, 1200, 1200, 128, 0.01, 0.1, 0.6)
MEDIUM = TrainingConfig(32, 60, 4, 8000, 2000, 256, 0.007, 0.1, 0.2)
LARGE = TrainingConfig(32, 124, 2, 12_000, 5000, 512, 0.005, 0.03, 0.05)
FEW_ROWS, MANY_ROWS = 2000, 200_000
CONFIGS = {FEW_ROWS: SMALL, 20_000: MEDIUM, MANY_ROWS: LARGE}


def get_default_config(
    row_count: int, configs: Mapping[int, TrainingConfig] = CONFIGS
) -> TrainingConfig:
    """Interpolate between the configurations on a log scale. Beyond, only the batch grows."""
    fields = (
        math.exp(np.interp(math.log(row_count), np.log(list(configs)), np.log(values)))
        for values in zip(*configs.values(), strict=True)
    )
    ramps, width, members, steps, first_steps, batch_size, rate, decay, l1_penalty, *rest = fields
    return TrainingConfig(
        round(ramps),
        16 * round((width + 4) / 16) - 4,  # With the outputs, the first layer fills whole vectors.
        round(members),
        round(steps),
        round(first_steps),
        round(batch_size * max(row_count / MANY_ROWS, 1) ** 0.5),
        rate,
        decay,
        l1_penalty * max(FEW_ROWS / max(row_count, batch_size), 1) ** 0.25,
        *rest,
    )


def choose_fold_count(row_count: int, unit_count: int, members: int) -> int:
    """Hold out no more rows than validation reads, but at least 256 units for each member."""
    sufficient = min(row_count * members // MAX_VALIDATION_ROWS, unit_count // 256)
    return min(max(sufficient, FOLD_COUNT), unit_count)


def train_network(
    network: Network,
    data: TrainingData,
    config: TrainingConfig,
    seed: int,
    progress: bool,
) -> float:
    """Train ``network`` in place, and return its least validation NLL, whose weights it keeps."""
    device, rng = data.x.device, np.random.default_rng(seed)
    member_folds = torch.arange(network.members, device=device) % (data.folds.max() + 1)
    validation = _Validation(data, member_folds, rng)
    state = _TrainingState(network, data, member_folds, config)
    run_step = capture_step(state.run_step, device)
    batches = _iterate_batches(len(data.x), config.batch_size, rng, device)
    best = _Checkpoint(math.inf, 0.0, state.optimizer.parameters.clone())

    def run_cycle(steps: int, l1_penalty: float, bar: tqdm) -> float:
        """Train, update ``best``, and return the gain in its loss over the second half."""
        nonlocal best
        interval, best_step, midway_loss = max(steps // VALIDATION_COUNT, 1), 0, best.loss
        schedule = _build_schedule(config, steps, l1_penalty, interval).to(device)
        # Very few rows are overfitted within the first interval.
        eighths = (1, 2, 3, 4, 6) if len(data.x) < FEW_ROWS / 4 else ()
        stops = {0, *(interval * n // 8 for n in eighths), *range(interval, steps, interval), steps}
        for start, step in itertools.pairwise(sorted(stops)):
            for scalars in schedule[start:step]:
                run_step(next(batches), scalars)
            bar.update(step - start)
            loss, log_spread = validation.compute_loss(state.averaged_network)
            # Few rows may favor a late, flexible model by chance, so it must win by a margin.
            loss += config.complexity_penalty * step / steps / data.effective_size
            if loss < best.loss:
                best_step = step
                best = _Checkpoint(loss, log_spread, state.optimizer.averaged_parameters.clone())
            elif step - best_step >= EARLY_STOPPING_ROUNDS * interval and step > 0.4 * steps:
                return 0.0  # Any earlier, the penalty may still hide an interaction.
            midway_loss = best.loss if 2 * step <= steps else midway_loss
        return midway_loss - best.loss

    steps = min(config.steps, config.first_cycle_steps)
    options = {"leave": False, "disable": not progress, "delay": PROGRESS_DELAY_SECONDS}
    with tqdm(desc="Fitting", total=steps, **options) as bar:
        if run_cycle(steps, config.l1_penalty, bar) > MIN_LATE_NLL_GAIN and config.steps > steps:
            bar.total = config.steps
            run_cycle(config.steps - steps, config.l1_penalty * SECOND_L1_FRACTION, bar)
    state.optimizer.parameters.copy_(best.parameters)
    network.head.log_spread.fill_(best.log_spread)
    return best.loss


class _Checkpoint(NamedTuple):
    loss: float
    log_spread: float
    parameters: Tensor


def _build_schedule(config: TrainingConfig, steps: int, l1_penalty: float, interval: int) -> Tensor:
    """Return each step's learning rate, decay factor, L1 threshold and averaging weight."""
    step = np.arange(1, steps + 1)
    elapsed = (step - 1) / steps
    rate = np.minimum(step / WARMUP_STEPS, 1) * np.minimum((1 - elapsed) / 0.6, 1)
    rate *= config.learning_rate
    l1_threshold = rate * l1_penalty * config.final_l1_fraction ** np.minimum(elapsed / 0.6, 1)
    averaging = np.maximum(1 / (config.averaging_intervals * interval), 4 / (step + 3)).clip(max=1)
    columns = rate, 1 - rate * config.weight_decay, l1_threshold, averaging
    return torch.from_numpy(np.stack(columns, 1).astype(np.float32))


def _iterate_batches(
    row_count: int, batch_size: int, rng: np.random.Generator, device: torch.device
) -> Iterator[Tensor]:
    batch_size = min(batch_size, row_count)
    while True:
        order = torch.from_numpy(rng.permutation(row_count)).to(device)
        for start in range(0, row_count - batch_size + 1, batch_size):
            yield order[start : start + batch_size]


class _TrainingState:
    """Everything that a step updates. Parameters are views of one vector, to save torch calls."""

    def __init__(
        self,
        network: Network,
        data: TrainingData,
        member_folds: Tensor,
        config: TrainingConfig,
    ) -> None:
        self.averaged_network = copy.deepcopy(network)
        views = kernel_args.list_parameters(network)
        parameters = _flatten_parameters(views)
        averaged = _flatten_parameters(kernel_args.list_parameters(self.averaged_network))
        self.averaged_network.requires_grad_(False)
        self.gradient = torch.zeros_like(parameters)
        weights = data.weight / (network.members * min(config.batch_size, len(data.x)))
        self.gradient_args = network_ops.GradientArgs(
            network,
            parameters,
            views,
            network_ops.TrainingRows(data.x, data.positions, weights, data.folds, member_folds),
            kernel_args.build_backbone_args(network),
            kernel_args.build_head_args(network.head),
        )

        # A signed weight acts by its size. Past 0 it would bounce back, and never rest there.
        layers = network.first, network.second, network.last
        is_free = [(layer.signed == 0).expand_as(layer.weight).flatten() for layer in layers]
        l1_fractions = torch.ones_like(network.first.weight)
        is_linear = network.basis.is_linear_term
        l1_fractions[:, is_linear, network.width :: 2] = config.linear_l1_fraction
        self.optimizer = network_ops.AdamState(
            parameters,
            averaged,
            first_moments=torch.zeros_like(parameters),
            second_moments=torch.zeros_like(parameters),
            step=parameters.new_zeros(()),
            floors=torch.where(torch.cat(is_free), -math.inf, 1e-9).to(parameters),
            l1_fractions=l1_fractions.flatten(),
            beta1=0.9,
            beta2=0.99,
            epsilon=1e-8,
        )

    def run_step(self, row_indices: Tensor, scalars: Tensor) -> None:
        """Update the parameters on one batch. It reads nothing back, so a CUDA graph holds it."""
        network_ops.compute_gradient(row_indices, self.gradient, self.gradient_args)
        network_ops.run_adam_step(self.gradient, scalars, self.optimizer)


def _flatten_parameters(parameters: list[nn.Parameter]) -> Tensor:
    """Return one vector of all the parameters, which become views of it."""
    vector = torch.cat([parameter.detach().flatten() for parameter in parameters])
    nn.utils.vector_to_parameters(vector, parameters)
    return vector


class _Validation:
    """The rows that each member holds out, padded with weights of 0 to ``[M, n]``."""

    def __init__(self, data: TrainingData, member_folds: Tensor, rng: np.random.Generator) -> None:
        folds, limit = data.folds.cpu().numpy(), MAX_VALIDATION_ROWS // len(member_folds)
        held_out = [
            rng.permutation(np.flatnonzero(folds == f))[:limit] for f in member_folds.tolist()
        ]
        padded = np.full((len(held_out), max(map(len, held_out))), -1)
        for row, indices in zip(padded, held_out, strict=True):
            row[: len(indices)] = indices
        index = torch.from_numpy(padded).to(data.x.device)
        weight = data.weight[index] * (index >= 0)
        self.x, self.positions = data.x[index], data.positions[:, index]
        self.weight = weight / weight.sum()
        self.log_spread = 0.0  # from the last call

    def compute_loss(self, network: Network) -> tuple[float, float]:
        """Return the NLL at the best factor for the spread, and the log of that factor."""
        output = kernel_args.compute_member_outputs(network, self.x)

        def search(log_spreads: Sequence[float]) -> tuple[float, float]:
            candidates = output.new_tensor(log_spreads)[:, None, None]
            losses = network.head.interval_nll(output, self.positions, candidates)
            loss, index = (losses * self.weight).sum((1, 2)).min(0)
            return float(loss), log_spreads[int(index)]

        def refine(centre: float) -> tuple[float, float]:
            return search([centre + offset for offset in LOG_SPREAD_OFFSETS])

        loss, log_spread = refine(self.log_spread)
        # The loss is unimodal, so only a minimum at an end of that range needs a wider search.
        if abs(log_spread - self.log_spread) > LOG_SPREAD_OFFSETS[-2] + 1e-9:
            loss, log_spread = refine(search(LOG_SPREADS)[1])
        self.log_spread = log_spread
        return loss, log_spread
