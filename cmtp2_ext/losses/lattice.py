"""``CMTP2Loss``: the lattice penalty over pairs of rows of a batch."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from cmtp2_ext._data.directions import DirectionsLike
from cmtp2_ext._validation import check_min_integer, check_pair_count
from cmtp2_ext.losses.base import PenaltyLoss
from cmtp2_ext.losses.eval_mode import EvalModeModel
from cmtp2_ext.losses.inputs import may_contain_nan, validate_inputs
from cmtp2_ext.losses.output_validation import validate_log_cdf_output, validate_output_shape
from cmtp2_ext.losses.pairs import LatticeCorners, sample_pairs
from cmtp2_ext.ops import lattice_penalty


class CMTP2Loss(PenaltyLoss):
    """The whole cMTP2 inequality, over pairs of rows of the batch.

    This is the wrong choice when features act additively: the inequality also constrains how
    features interact, and Φ(b - a₁ - a₂) violates it. Use :class:`AxisTP2Loss` to say only that
    the outcome rises or falls with each feature.

    All four points of a pair (i, j), i < j, take row i's free features and further inputs. A
    feature that is missing in either row is free for that pair.

    Args:
        directions: As in :class:`AxisTP2Loss`.
        names: Likewise.
        grid_dims: Likewise.
        pairs: How many random pairs to draw in each call. ``None`` takes all of them.
        chunk_size: Pairs evaluated at once. Backward recomputes every chunk after the first.
        backend: As in :func:`lattice_penalty`.

    Raises:
        ValueError: If ``directions`` constrains nothing, or an argument is out of range.
        TypeError: If an argument has another type.

    Example:
        >>> from cmtp2_ext import CumulativeSoftmaxHead
        >>> model = nn.Sequential(nn.Linear(3, 4), CumulativeSoftmaxHead([0.0, 1.0, 2.0]))
        >>> CMTP2Loss([1, -1, 0], pairs=256)(model, torch.randn(32, 3)).backward()
    """

    def __init__(
        self,
        directions: DirectionsLike = None,
        *,
        names: Iterable[Hashable] | None = None,
        grid_dims: int | None = None,
        pairs: int | None = None,
        chunk_size: int = 4096,
        backend: str = "auto",
    ) -> None:
        super().__init__(directions, names, grid_dims, backend)
        if pairs is not None:
            check_min_integer("pairs", pairs, 1)
            check_pair_count(pairs, "draw fewer")
        check_min_integer("chunk_size", chunk_size, 1)
        self.corners = LatticeCorners(self.directions)
        self.pairs, self.chunk_size = pairs, chunk_size

    def extra_repr(self) -> str:
        return f"{self.directions}, pairs={self.pairs}, chunk_size={self.chunk_size}"

    def forward(self, model: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Compute the model's penalty on a batch, with the arguments of ``AxisTP2Loss.forward``."""
        eval_model, chunk_size = EvalModeModel(model), self.chunk_size
        extra_inputs = validate_inputs(x, self.directions, args, kwargs)
        row_count = x.shape[0]
        pair_count = row_count * (row_count - 1) // 2
        if self.pairs is not None and row_count >= 2:
            pair_count = self.pairs
        check_pair_count(pair_count, "use CMTP2Loss(pairs=...) or a smaller batch")
        point_count = row_count + 3 * min(pair_count, chunk_size)
        self._check_size_limits(model, x, extra_inputs, point_count, 2)
        if self.pairs is None:
            pairs = torch.triu_indices(row_count, row_count, 1, device=x.device)
        else:
            pairs = sample_pairs(x, pair_count)
        # If no feature is free, each pair's second point is a row of the batch already.
        has_free_inputs = len(self.directions.constrained) < x.shape[1] or extra_inputs.has_tensors
        needs_second = has_free_inputs or may_contain_nan(x)

        def build_points(pairs: Tensor) -> tuple[Tensor, Tensor]:
            second, meet, join = self.corners(x, pairs)
            corners = [meet, join, second] if needs_second else [meet, join]
            return torch.cat(corners), pairs[0].repeat(len(corners))

        def compute_chunk(model: Callable[..., Any], at_rows: Tensor, pairs: Tensor) -> Tensor:
            at_corners = extra_inputs.call_model(model, *build_points(pairs))
            return self._sum_penalties(at_rows, at_corners, pairs, grid_dims, needs_second)

        first_pairs = pairs[:, :chunk_size]
        points, row_indices = build_points(first_pairs)
        points = torch.cat([x, points])
        row_indices = torch.cat([torch.arange(row_count, device=x.device), row_indices])
        log_cdf = extra_inputs.call_model(eval_model, points, row_indices)
        grid_dims = validate_output_shape(log_cdf, points, self.grid_dims)
        validity_factor = validate_log_cdf_output(log_cdf, self.grid_dims)
        at_rows, at_corners = log_cdf.split([row_count, log_cdf.shape[0] - row_count])
        total = self._sum_penalties(at_rows, at_corners, first_pairs, grid_dims, needs_second)
        if pair_count > chunk_size:
            for chunk in pairs[:, chunk_size:].split(chunk_size, 1):
                total = total + eval_model.call_checkpointed(compute_chunk, at_rows, chunk)
        return (total if validity_factor is None else total * validity_factor) / max(pair_count, 1)

    def _sum_penalties(
        self, at_rows: Tensor, at_corners: Tensor, pairs: Tensor, grid_dims: int, has_second: bool
    ) -> Tensor:
        """Return the sum over ``pairs``, from the log-CDFs at the rows and at their corners."""
        pair_count = pairs.shape[1]
        sizes = [pair_count, pair_count, at_corners.shape[0] - 2 * pair_count]
        meet, join, second = at_corners.split(sizes)
        if has_second:
            second_indices = at_rows.shape[0] + torch.arange(pair_count, device=pairs.device)
            at_rows, pairs = torch.cat([at_rows, second]), torch.stack([pairs[0], second_indices])
        cdf_count = math.prod(at_rows.shape[1:-grid_dims])
        if at_rows.dim() > 1 + grid_dims:  # Each of a row's CDFs becomes a separate row.
            at_rows, meet, join = (x.flatten(0, -grid_dims - 1) for x in (at_rows, meet, join))
            cdf_indices = torch.arange(cdf_count, device=pairs.device)
            pairs = (pairs[..., None] * cdf_count + cdf_indices).flatten(1)
        total = lattice_penalty(at_rows, meet, join, pairs, reduction="sum", backend=self.backend)
        return total if cdf_count == 1 else total / cdf_count
