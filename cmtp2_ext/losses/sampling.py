"""Random sweeps through a batch, with no branch on its data, so that a GPU never synchronizes."""

import math

import torch
from torch import Tensor

from cmtp2_ext._compat import is_concrete_tensor
from cmtp2_ext._data.directions import Directions, Span
from cmtp2_ext._data.sweeps import get_point_mass_row_count
from cmtp2_ext._validation import MAX_ROWS, check_min_integer
from cmtp2_ext.nn.constants import ModuleWithConstants
from cmtp2_ext.ops.sweeps import SweepArgs, Sweeps, compute_sweeps

DRAW_BITS = 24  # Random fractions are integers, which no cast of the module can round.
_DRAW_RANGE = 2**DRAW_BITS


class SweepSampler(ModuleWithConstants):
    """Makes chains from a batch ``[B, d]``: random rows, with one feature set to other values.

    A sweep takes one value from each of ``values`` equal strata of the feature's distinct values,
    so they repeat only if there are too few. Every second sweep reaches both extremes. Three
    sweeps in four cross one step onto or off a point mass, if the feature has any.
    """

    def __init__(
        self, directions: Directions, anchors: int, values: int, span: Span | None = None
    ) -> None:
        super().__init__()
        check_min_integer("anchors", anchors, 1)
        check_min_integer("values", values, 2)
        if values > MAX_ROWS:
            raise ValueError(f"values is {values}, past the limit of {MAX_ROWS}; use more anchors")
        self.anchor_count, self.value_count = anchors, values
        self.point_count = len(directions.constrained) * anchors * values
        self.directions, self.spans = directions, directions.validate_spans(span)
        self._span_tensor: Tensor | None = None
        with torch.device("cpu"):
            min_draws = torch.zeros(anchors, values + 1, dtype=torch.int64)
            max_draws = torch.full_like(min_draws, _DRAW_RANGE)
            if anchors * values > 2:  # Otherwise nothing but the extremes would ever be swept.
                max_draws[::2, 0], min_draws[::2, values - 1] = 0, _DRAW_RANGE - 1
            constants = {
                "column_indices": torch.tensor(list(directions.constrained)),
                "signs": torch.tensor(list(directions.constrained.values())).view(-1, 1, 1),
                "min_draws": min_draws,
                "max_draws": max_draws,
                "pair_counts": torch.tensor(_count_distinct_pairs(values)).clamp_min(1),
            }
        for name, constant in constants.items():
            self.register_constant(name, constant)

    def forward(self, x: Tensor, backend: str = "auto", extremes: Tensor | None = None) -> Sweeps:
        """Sweep the values of ``x``, those of the spans, and ``extremes``, ``[F, 2]``."""
        constants, extra_values = self.get_constants(x), extremes
        if self.spans:
            parts = self._sample_spans(x, constants["column_indices"])
            extra_values = torch.cat(parts if extremes is None else [*parts, extremes], 1)
        shape = len(self.directions.constrained), self.anchor_count, self.value_count + 1
        draws = torch.randint(_DRAW_RANGE, shape, device=x.device)
        row_indices = torch.randint(x.shape[0], (shape[0] * shape[1],), device=x.device)
        point_mass_row_count = get_point_mass_row_count(x.shape[0])
        args = SweepArgs(draws, row_indices, DRAW_BITS, point_mass_row_count, **constants)
        return compute_sweeps(x, extra_values, args, backend)

    def _sample_spans(self, x: Tensor, column_indices: Tensor) -> list[Tensor]:
        """Return as many values again for each feature: its span's bounds, and draws between them.

        A feature with no span gets missing values, or else its maximum again.
        """
        bounds, draw_count = self._get_span_tensor(x), max(x.shape[0], self.value_count) - 2
        low, high = bounds.split(1, 1)
        if x.is_floating_point():
            return [bounds, low.lerp(high, torch.rand(draw_count, dtype=x.dtype, device=x.device))]
        offsets = torch.rand(draw_count, device=x.device) * (high.float() - low.float())
        values = torch.cat([bounds, (low + offsets.long()).clamp(low, high).to(x.dtype)], 1)
        return [values.where(low <= high, x.amax(0).index_select(0, column_indices)[:, None])]

    def _get_span_tensor(self, x: Tensor) -> Tensor:
        """Return the spans, ``[F, 2]``. They are cached, since each copy would stall a GPU."""
        cached = self._span_tensor
        if cached is not None and cached.dtype == x.dtype and cached.device == x.device:
            return cached
        no_span = (math.nan, math.nan) if x.is_floating_point() else (1, 0)
        rows = [
            self._get_span_bounds(index, x.dtype) if index in self.spans else no_span
            for index in self.directions.constrained
        ]
        bounds = torch.tensor(rows, dtype=x.dtype, device=x.device)
        if type(bounds) is Tensor and is_concrete_tensor(bounds):
            self._span_tensor = bounds
        return bounds

    def _get_span_bounds(self, column_index: int, dtype: torch.dtype) -> tuple[float, float]:
        if dtype == torch.bool:
            raise TypeError("span needs an x of numbers, got torch.bool; pass x.float()")
        is_integer = not dtype.is_floating_point
        limits = torch.iinfo(dtype) if is_integer else torch.finfo(dtype)
        return self.directions.get_span_bounds(
            column_index, self.spans[column_index], is_integer, limits
        )


def _count_distinct_pairs(value_count: int) -> list[int]:
    """Return, for 1 to ``value_count`` distinct values, how many pairs of a sweep differ."""
    pair_counts = []
    for distinct_count in range(1, value_count + 1):
        # The strata repeat the values as evenly as possible.
        copy_count, remainder = divmod(value_count, distinct_count)
        tied_count = distinct_count * math.comb(copy_count, 2) + remainder * copy_count
        pair_counts.append(math.comb(value_count, 2) - tied_count)
    return pair_counts
