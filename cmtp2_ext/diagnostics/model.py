"""The diagnosis of a model, along each feature and on the whole lattice."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from cmtp2_ext._data.adapters import TensorAdapter
from cmtp2_ext._data.directions import Directions, DirectionsLike, Span
from cmtp2_ext._data.sweeps import FeatureSweeps
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext._validation import check_min_integer, check_pair_count
from cmtp2_ext.diagnostics.diagnose import diagnose_chains
from cmtp2_ext.diagnostics.quadruples import compute_grid_meet_and_join
from cmtp2_ext.diagnostics.report import ModelReport, Report
from cmtp2_ext.losses.eval_mode import EvalModeModel
from cmtp2_ext.losses.inputs import ExtraModelInputs, validate_inputs
from cmtp2_ext.losses.output_validation import (
    check_log_cdf_values,
    probe_output_shape,
    validate_output_shape,
)
from cmtp2_ext.losses.pairs import LatticeCorners, sample_pairs
from cmtp2_ext.reference import violation

MAX_POINTS_PER_CALL = 4096
MAX_ENTRIES_PER_CHUNK = 2**20
QUADRUPLES_PER_PAIR = 64


@torch.no_grad()
def diagnose_model(
    model: nn.Module,
    x: Tensor,
    directions: DirectionsLike = None,
    *,
    names: Iterable[Hashable] | None = None,
    span: Span | None = None,
    grid_dims: int | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    anchors: int | None = None,
    values: int = 16,
    pairs: int = 4096,
    tolerance: float = 1e-4,
    seed: int = 0,
) -> ModelReport:
    """Diagnose a model along each constrained feature, and sample the lattice's violation rate.

    Features are swept as in :func:`audit` with ``values``, and the lattice is sampled as in
    :class:`CMTP2Loss`. Neither the model nor torch's random state changes.

    Args:
        model, x: As in :meth:`AxisTP2Loss.forward`. Prefer held-out rows for ``x``.
        directions, names, span, grid_dims: As in :class:`AxisTP2Loss`.
        args, kwargs: The model's extra inputs, as a loss takes them after ``x``.
        anchors: The number of random rows to sweep. ``None`` sweeps them all.
        values: The number of points in a sweep. Point masses of the feature can add more.
        pairs: The number of random pairs of rows for the lattice's rate.
        tolerance: Violations up to this size do not count toward a rate.
        seed: The seed of all random draws.

    Returns:
        A :class:`ModelReport`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If ``directions`` or ``span`` does not match ``x``, ``x`` has fewer than two
            rows, or the model's output is not a log-CDF.

    Example:
        >>> from cmtp2_ext import NormalHead
        >>> linear = nn.Linear(1, 2)
        >>> linear.weight.data = torch.tensor([[1.0], [0.0]])  # increasing mean, constant scale
        >>> model = nn.Sequential(linear, NormalHead([-1.0, 0.0, 1.0]))
        >>> diagnose_model(model, torch.randn(100, 1), names=["area"]).violation_rate
        0.0
    """
    parsed_directions = Directions(directions, names)
    spans = parsed_directions.validate_spans(span)
    check_min_integer("values", values, 2)
    check_min_integer("pairs", pairs, 2)
    check_pair_count(pairs, "lower pairs")
    for name, value in (("anchors", anchors), ("grid_dims", grid_dims)):
        check_min_integer(name, 1 if value is None else value, 1)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, such as (history,), got {type(args).__name__}")
    extra_inputs = validate_inputs(x, parsed_directions, tuple(args), dict(kwargs or {}))
    if len(x) < 2:
        raise ValueError(f"x must have at least two rows, got shape {list(x.shape)}")

    is_one_chain = x.shape[1] == 1 and not extra_inputs.has_tensors and not spans
    chain_length = len(x) if is_one_chain else min(values, len(x))
    evaluator = _Evaluator(EvalModeModel(model), extra_inputs, x, grid_dims, chain_length)
    generator = Generator().manual_seed(seed)
    row_indices = torch.randperm(len(x), generator=generator)[:anchors].sort().values.numpy()
    reports = {}
    for index, direction in parsed_directions.constrained.items():
        name = parsed_directions.get_label(index)
        if is_one_chain:
            report = _diagnose_one_chain(evaluator, x, direction, name, tolerance, generator)
        else:
            sweeps = FeatureSweeps(
                TensorAdapter(x), parsed_directions, index, values, spans.get(index)
            )
            report = _diagnose_sweeps(evaluator, sweeps, row_indices, tolerance, generator)
        reports[name] = report if direction > 0 else _negate_feature(report)
    lattice = _estimate_lattice_rate(
        evaluator, LatticeCorners(parsed_directions), x, pairs, tolerance, generator
    )
    return ModelReport(reports, *lattice)


class _Evaluator:
    """Calls the model on batches of bounded size, and returns validated log-CDFs on the CPU."""

    def __init__(
        self,
        model: EvalModeModel,
        extra_inputs: ExtraModelInputs,
        x: Tensor,
        grid_dims: int | None,
        chain_length: int,
    ) -> None:
        self.model, self.extra_inputs, self.grid_dims = model, extra_inputs, grid_dims
        self.shape, self.axis_count = probe_output_shape(
            model, extra_inputs, x, grid_dims, chain_length
        )
        self.chunk_size = max(MAX_ENTRIES_PER_CHUNK // self.shape.numel(), 1)

    def __call__(self, points: Tensor, row_indices: Tensor) -> Tensor:
        chunks = zip(
            points.split(MAX_POINTS_PER_CALL), row_indices.split(MAX_POINTS_PER_CALL), strict=True
        )
        log_cdf = torch.cat([self._call_model(*chunk) for chunk in chunks])
        if not (log_cdf < math.inf).all():
            point = points[(log_cdf < math.inf).flatten(1).all(1).byte().argmin()]
            raise ValueError(
                f"model must give no NaN or +inf, got one at x = {point.tolist()}; "
                "impute missing values, or check the weights"
            )
        check_log_cdf_values(log_cdf, self.grid_dims)
        return log_cdf

    def _call_model(self, points: Tensor, row_indices: Tensor) -> Tensor:
        log_cdf = self.extra_inputs.call_model(self.model.call_local, points, row_indices)
        validate_output_shape(log_cdf, points, self.grid_dims)
        return to_compute_dtype("log_cdf", log_cdf).cpu()


def _diagnose_one_chain(
    evaluator: _Evaluator,
    x: Tensor,
    direction: int,
    name: str,
    tolerance: float,
    generator: Generator,
) -> Report:
    """Diagnose rows of one feature as a single chain, without the missing values."""
    row_indices = x[:, 0].isnan().logical_not().nonzero()[:, 0]
    log_cdf = (
        evaluator(x[row_indices], row_indices)
        if len(row_indices)
        else torch.zeros(0, *evaluator.shape)
    )
    a = x[row_indices, 0].cpu().double() * direction
    log_cdf = log_cdf.movedim(0, -evaluator.axis_count - 1)[None]
    report = diagnose_chains(log_cdf, a, evaluator.axis_count, name, tolerance, generator)
    if report.worst is None:
        return report
    worst = dataclasses.replace(
        report.worst, rows=tuple(row_indices[list(report.worst.rows)].tolist())
    )
    return dataclasses.replace(report, worst=worst)


def _diagnose_sweeps(
    evaluator: _Evaluator,
    sweeps: FeatureSweeps,
    row_indices: np.ndarray,
    tolerance: float,
    generator: Generator,
) -> Report:
    """Diagnose the sweeps through ``row_indices``, one chunk at a time."""
    if sweeps.size < 2:
        return diagnose_chains(torch.zeros(0, 2), None, 1, sweeps.name, tolerance, generator)
    merged = None
    for batch in sweeps.iter_batches(row_indices, evaluator.chunk_size // sweeps.size):
        ranks, fraction = sweeps.get_ranks(batch), len(batch) / len(row_indices)
        points = sweeps.build_points(batch, ranks)
        log_cdf = evaluator(points, torch.from_numpy(batch).repeat_interleave(sweeps.size))
        log_cdf = log_cdf.unflatten(0, ranks.shape).movedim(1, -evaluator.axis_count - 1)
        a = points[:, sweeps.index].cpu().double() * sweeps.direction
        batch_shape = log_cdf.shape[: -evaluator.axis_count]
        a = a.view(len(batch), *[1] * (len(batch_shape) - 2), -1).expand(batch_shape)
        report = diagnose_chains(
            log_cdf, a, evaluator.axis_count, sweeps.name, tolerance, generator, fraction=fraction
        )
        merged = _merge_reports(merged, report, fraction, batch)
    assert merged is not None
    return merged


def _merge_reports(
    merged: Report | None, report: Report, fraction: float, row_indices: np.ndarray
) -> Report:
    """Add ``report``, on the ``fraction`` of all sweeps at ``row_indices``, to ``merged``."""
    worst = report.worst
    if worst is not None:
        worst = dataclasses.replace(
            worst, chain=(int(row_indices[worst.chain[0]]), *worst.chain[1:])
        )
    mean_fields = "mean_violation", "violation_rate", "positions", "local_violations"
    fields = {
        name: getattr(report, name) * fraction + getattr(merged, name, 0) for name in mean_fields
    }
    merged = merged or dataclasses.replace(report, standard_error=0.0, worst=None)
    return dataclasses.replace(
        report,
        **fields,
        standard_error=math.hypot(merged.standard_error, report.standard_error * fraction),
        exact=merged.exact and report.exact,
        worst=max(merged.worst, worst, key=lambda q: q.violation if q else 0),
        largest_cdf_rise=max(merged.largest_cdf_rise, report.largest_cdf_rise),
        is_cdf=merged.is_cdf or report.is_cdf,
    )


def _negate_feature(report: Report) -> Report:
    """Convert a report on the negated feature to one on the feature itself."""
    worst = report.worst
    if worst:
        worst = dataclasses.replace(worst, a=(-worst.a[0], -worst.a[1]))
    return dataclasses.replace(report, direction=-1, worst=worst, positions=-report.positions)


def _estimate_lattice_rate(
    evaluator: _Evaluator,
    corners: LatticeCorners,
    x: Tensor,
    pair_count: int,
    tolerance: float,
    generator: Generator,
) -> tuple[float, float]:
    """Return the violation rate and its standard error, with pairs as the independent draws."""
    rates_by_chunk, grid_shape = [], evaluator.shape[-evaluator.axis_count :]
    for pairs in sample_pairs(x[:, :0].cpu(), pair_count, generator).split(evaluator.chunk_size, 1):
        shape = pairs.shape[1], QUADRUPLES_PER_PAIR
        cdf_indices = torch.randint(
            evaluator.shape[: -evaluator.axis_count].numel(), shape, generator=generator
        )
        b, b_prime = torch.randint(grid_shape.numel(), (2, *shape), generator=generator)
        pairs = pairs.to(x.device)
        inputs = zip(
            (x[pairs[0]], *corners(x, pairs)),
            (b, b_prime, *compute_grid_meet_and_join(b, b_prime, grid_shape)),
            strict=True,
        )
        entries = (
            evaluator(points, pairs[0])
            .flatten(1)
            .gather(1, cdf_indices * grid_shape.numel() + grid_indices)
            for points, grid_indices in inputs
        )
        rates_by_chunk.append((violation(*entries) > tolerance).float().mean(1))
    rates = torch.cat(rates_by_chunk)
    return float(rates.mean()), float(rates.std()) / math.sqrt(pair_count)
