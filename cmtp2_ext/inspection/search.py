"""The search for monotonicity violations along one feature, within a budget of predictions."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from cmtp2_ext._data.sweeps import FeatureSweeps
from cmtp2_ext.inspection.feature_audit import FeatureAudit, MoveArrays, SweepCurve
from cmtp2_ext.inspection.outputs import Outputs
from cmtp2_ext.inspection.predictions import Predictor

FULL_SWEEP_BUDGET = 2**20  # predictions for one feature
MIN_FULL_SWEEP_SIZE = 64  # So few distinct values are all swept, however many rows there are.
MIN_SAMPLE_BUDGET, SAMPLE_BUDGET_PER_ROW = 2**19, 8
MIN_DENSE_SIZE = 1024  # four points for each of a boosted model's 255 bins
MIN_STEP_COUNT = 32


def audit_feature(
    sweeps: FeatureSweeps, predictor: Predictor, batch_size: int, is_adaptive: bool
) -> FeatureAudit:
    """Sweep every row, at every distinct value if ``is_adaptive`` and the budget allows.

    Past the budget, a dense sweep of a sample finds the steps at which the model violates the
    direction. Rows share those, like a tree's splits, so the other rows are checked there.
    """
    search = _Search(sweeps, predictor, batch_size)
    row_indices, value_count = np.arange(len(sweeps.adapter)), len(sweeps.distinct)
    if sweeps.size < 2:
        search.is_unchecked[:] = True
        return search.summarize(sweeps.size)
    if is_adaptive and value_count <= max(
        FULL_SWEEP_BUDGET // len(row_indices), MIN_FULL_SWEEP_SIZE
    ):
        for _ in search.sweep_at_ranks(row_indices, np.arange(value_count)):
            pass
        return search.summarize(value_count)

    # Every sweep has the extremes, so these keys do not depend on the order of the rows.
    curves = search.sweep(row_indices, sweeps.size, sweeps.get_ranks)
    keys = np.concatenate(
        [np.nan_to_num(part[:, [0, -1], 0] / 4, posinf=0, neginf=0).sum(1) for part in curves]
    )
    if not is_adaptive:
        return search.summarize(sweeps.size)

    budget = max(MIN_SAMPLE_BUDGET, SAMPLE_BUDGET_PER_ROW * len(row_indices))
    ranks = sweeps.get_dense_ranks(max(MIN_DENSE_SIZE, math.isqrt(budget)))
    order = np.lexsort((sweeps.row_ranks, keys))
    sample = _select_sample(order, search.is_affected[order], max(budget // len(ranks), 1))
    was_unaffected = ~search.is_affected[sample]
    is_decrease = np.concatenate(
        [
            _find_decreasing_steps(part, predictor.outputs)
            for part in search.sweep_at_ranks(sample, ranks)
        ]
    )
    step_count = max(MIN_STEP_COUNT, budget // (2 * len(row_indices)))
    steps = _select_covering_steps(
        is_decrease, np.where(was_unaffected, len(sample), 1), step_count
    )
    if len(steps):
        remaining = np.setdiff1d(row_indices[~search.is_affected], sample, assume_unique=True)
        for _ in search.sweep_at_ranks(remaining, np.unique(ranks[np.r_[0, steps, steps + 1, -1]])):
            pass
    return search.summarize(sweeps.size, (len(sample), len(ranks)))


class _Search:
    """Runs sweeps, and keeps their moves and the curve with the worst one."""

    def __init__(self, sweeps: FeatureSweeps, predictor: Predictor, batch_size: int) -> None:
        self.sweeps, self.predictor, self.batch_size = sweeps, predictor, batch_size
        self.is_affected, self.is_unchecked = np.zeros((2, len(sweeps.adapter)), bool)
        self._moves: list[MoveArrays] = []
        self._curve: SweepCurve | None = None
        self._severity = -1.0

    def sweep_at_ranks(self, row_indices: np.ndarray, ranks: np.ndarray) -> Iterator[np.ndarray]:
        """Run :meth:`sweep` with the same ranks in every row."""
        return self.sweep(row_indices, len(ranks), lambda batch: np.tile(ranks, (len(batch), 1)))

    def sweep(
        self, row_indices: np.ndarray, size: int, get_ranks: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Record each batch's moves, and yield its curves ``[n, size, Q]``, times the direction."""
        for batch in self.sweeps.iter_batches(row_indices, self.batch_size // size):
            ranks = get_ranks(batch)
            curves = self.sweeps.predict(self.predictor, batch, ranks, self.batch_size)
            yield self._record_moves(batch, ranks, curves)

    def summarize(self, size: int, sample_shape: tuple[int, int] | None = None) -> FeatureAudit:
        sweeps = self.sweeps
        return FeatureAudit(
            sweeps.name,
            sweeps.direction,
            size,
            sample_shape,
            sweeps.adapter.get_row_labels(),
            sweeps.adapter.to_display_array(sweeps.distinct),
            sweeps.column,
            self.predictor.outputs,
            MoveArrays.merge(self._moves),
            np.flatnonzero(self.is_unchecked),
            self._curve,
        )

    def _record_moves(self, batch: np.ndarray, ranks: np.ndarray, curves: np.ndarray) -> np.ndarray:
        outputs, signed = self.predictor.outputs, curves * self.sweeps.direction
        if (is_nan := np.isnan(curves)).any():  # A distribution need not have a mean.
            self.is_unchecked[batch[is_nan[..., outputs.kinds != "mean"].any((1, 2))]] = True
        indices, bounds, output, severities = _find_max_decreases(signed, outputs)
        predictions = curves[indices[:, None], bounds, output[:, None]]
        self._moves.append(
            MoveArrays(
                batch[indices], ranks[indices[:, None], bounds], predictions, output, severities
            )
        )
        self.is_affected[batch[indices]] = True
        if (severity := severities.max(initial=0)) > self._severity:
            argmax = indices[severities.argmax()] if len(indices) else 0
            self._curve = SweepCurve(
                int(batch[argmax]), ranks[argmax].copy(), curves[argmax].copy()
            )
            self._severity = severity
        return signed


@np.errstate(invalid="ignore")  # from one infinite prediction to another
def _find_max_decreases(curves: np.ndarray, outputs: Outputs) -> tuple[np.ndarray, ...]:
    """Find the largest decrease beyond rounding in each of the curves ``[n, V, Q]``.

    Returns:
        The curves that have one, the points ``[m, 2]`` where it starts and ends, its output, and
        its severity.
    """
    candidates = np.flatnonzero(~(curves[:, 1:] >= curves[:, :-1]).all((1, 2)))
    curves = curves[candidates]
    atol = outputs.compute_tolerance(curves)
    # A decrease starts at the running maximum. fmax skips NaN, so a NaN hides no decrease.
    is_decrease = np.fmax.accumulate(curves - atol, 1) > curves + atol
    decreases = np.where(
        is_decrease, (np.fmax.accumulate(curves, 1) - curves) * outputs.priorities, 0
    )
    decreases = decreases.reshape(len(curves), curves.shape[1] * curves.shape[2])
    argmax, severities = decreases.argmax(1), decreases.max(1)
    indices = np.flatnonzero(severities)
    end, output = np.divmod(argmax[indices], curves.shape[2])
    curve = curves[indices, :, output]
    earlier = np.where(np.arange(curve.shape[1]) < end[:, None], np.fmax(curve, -np.inf), -np.inf)
    start = curve.shape[1] - 1 - earlier[:, ::-1].argmax(1)  # the last, for the shortest interval
    return candidates[indices], np.stack([start, end], 1), output, severities[indices]


def _find_decreasing_steps(curves: np.ndarray, outputs: Outputs) -> np.ndarray:
    """Return where any output decreases from one point to the next, ``[n, V - 1]``."""
    is_decrease = curves[:, :-1] > curves[:, 1:]
    if is_decrease.any():
        atol = outputs.compute_tolerance(curves)
        is_decrease = (curves - atol)[:, :-1] > (curves + atol)[:, 1:]
    return is_decrease.any(2)


def _select_sample(row_indices: np.ndarray, is_affected: np.ndarray, size: int) -> np.ndarray:
    """Return evenly spaced rows, up to a quarter of them affected if enough others exist."""
    affected, unaffected = row_indices[is_affected], row_indices[~is_affected]
    affected_count = min(len(affected), max(size // 4, size - len(unaffected)))
    parts = (affected, affected_count), (unaffected, min(len(unaffected), size - affected_count))
    return np.concatenate([rows[np.linspace(0, len(rows) - 1, n).astype(int)] for rows, n in parts])


def _select_covering_steps(
    is_decrease: np.ndarray, weights: np.ndarray, max_step_count: int
) -> np.ndarray:
    """Return steps at which the most rows decrease, by a greedy weighted set cover.

    Once every row is covered, a new cover starts among the remaining steps.
    """
    candidates, has_decrease = np.flatnonzero(is_decrease.any(0)), is_decrease.any(1)
    if len(candidates) <= max_step_count:
        return candidates
    matrix = is_decrease[has_decrease][:, candidates].astype(np.float32)
    weights = weights[has_decrease].astype(np.float32)
    uncovered, steps = weights.copy(), []
    for _ in range(max_step_count):
        if not (gains := uncovered @ matrix).any():
            uncovered = weights.copy()
            gains = uncovered @ matrix
        steps.append(best := gains.argmax())
        uncovered[matrix[:, best] > 0] = 0
        matrix[:, best] = 0
    return candidates[steps]
