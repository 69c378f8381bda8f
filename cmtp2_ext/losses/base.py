"""The arguments and the size check that both losses have."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor, nn

from cmtp2_ext._data.directions import Directions, DirectionsLike
from cmtp2_ext._validation import BACKENDS, check_choice, check_min_integer
from cmtp2_ext.losses.eval_mode import EvalModeModel
from cmtp2_ext.losses.inputs import ExtraModelInputs
from cmtp2_ext.losses.output_validation import probe_output_shape

MAX_UNCHECKED_POINTS = 512


class PenaltyLoss(nn.Module):
    def __init__(
        self,
        directions: DirectionsLike,
        names: Iterable[Hashable] | None,
        grid_dims: int | None,
        backend: str,
    ) -> None:
        super().__init__()
        if grid_dims is not None:
            check_min_integer("grid_dims", grid_dims, 1)
        check_choice("backend", backend, BACKENDS)
        self.directions = Directions(directions, names)
        self.grid_dims, self.backend = grid_dims, backend
        self._checked_model_id = self._checked_point_count = 0

    def _check_size_limits(
        self,
        model: nn.Module,
        x: Tensor,
        extra_inputs: ExtraModelInputs,
        point_count: int,
        chain_length: int,
    ) -> None:
        """Before a model first gets many points, check the size of its grid on two rows."""
        # A trace allocates no memory.
        if torch.compiler.is_compiling() or point_count <= MAX_UNCHECKED_POINTS:
            return
        if self._checked_model_id != id(model) or self._checked_point_count < point_count:
            probe_output_shape(EvalModeModel(model), extra_inputs, x, self.grid_dims, chain_length)
            self._checked_model_id, self._checked_point_count = id(model), point_count
