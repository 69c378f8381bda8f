"""Last layers that turn a network's output into an exact log-CDF, whose last column is 0."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Distribution

from cmtp2_ext._compat import get_buffer_dict
from cmtp2_ext._dtypes import to_compute_dtype
from cmtp2_ext.distributions.binned import Binned
from cmtp2_ext.distributions.grid import Grid, GridLike, as_grid
from cmtp2_ext.distributions.likelihoods import (
    Reduction,
    compute_bin_nll,
    reduce_losses,
    zero_unweighted_rows,
)
from cmtp2_ext.distributions.location_scale import LocationScale, Logistic, Normal
from cmtp2_ext.distributions.validation import validate_event, validate_per_row
from cmtp2_ext.ops.log_cdf import log_cumulative_softmax
from cmtp2_ext.ops.roughness import compute_roughness


class Head(nn.Module):
    """Stores a grid in buffers, which follow the model's device but are never rounded."""

    GRID_BUFFERS = ("thresholds", "bounds", "tail_scales", "step")
    thresholds: Tensor
    bounds: Tensor
    tail_scales: Tensor
    step: Tensor

    def __init__(self, thresholds: GridLike) -> None:
        super().__init__()
        grid = Grid(
            **{name: tensor.clone() for name, tensor in as_grid(thresholds).state().items()}
        )
        on_cpu = grid.thresholds.device.type == "cpu"
        self._register_grid(grid, torch.empty(0).device if on_cpu else grid.thresholds.device)

    @property
    def grid(self) -> Grid:
        """The :class:`Grid` of the log-CDF."""
        return Grid(self.thresholds, self.bounds, self.tail_scales, self.step)

    @property
    def in_features(self) -> int:
        """The number of outputs that the network before this head must have."""
        raise NotImplementedError

    def distribution(self, output: Tensor) -> Distribution:
        """Return one distribution for each row of the network's output."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"{len(self.thresholds)} thresholds"

    def _register_grid(self, grid: Grid, device: torch.device) -> None:
        # The meta device holds no values, and to_empty() would not restore them.
        self._off_meta = grid if device.type == "meta" and not grid.thresholds.is_meta else None
        for name, tensor in grid.to(device).state().items():
            self.register_buffer(name, tensor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        grid = self._off_meta if self.thresholds.is_meta and self._off_meta else self.grid
        target = fn(self.thresholds.new_empty(0, dtype=torch.float32))
        if grid.thresholds.is_meta and not target.is_meta:  # to_empty(), before a state is loaded
            grid = Grid(**{name: fn(tensor) for name, tensor in grid.state().items()})
        if target.dtype == torch.float64:
            grid = Grid(**{name: tensor.double() for name, tensor in grid.state().items()})
        get_buffer_dict(self).update(dict.fromkeys(self.GRID_BUFFERS))
        try:
            return super()._apply(fn, recurse)
        finally:
            self._register_grid(grid, target.device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = {
            name: state[prefix + name] for name in self.GRID_BUFFERS if prefix + name in state
        }
        if list(stored) == ["thresholds"]:  # format 1
            stored = Grid(stored["thresholds"]).state()
        if len(stored) == len(self.GRID_BUFFERS):
            grid = Grid(**stored)
            if not self.thresholds.is_meta:
                grid = grid.to(self.thresholds.device)
            for name, tensor in grid.state().items():
                state[prefix + name] = tensor
                buffer = getattr(self, name)
                if buffer.dtype != tensor.dtype and buffer.shape == tensor.shape:
                    self.register_buffer(name, buffer.to(tensor.dtype))
        super()._load_from_state_dict(state, prefix, *args)

    def _validate_input(self, name: str, output: Tensor) -> Tensor:
        output = to_compute_dtype(name, output)
        if output.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"{name} must have shape [..., {self.in_features}], got {list(output.shape)}; "
                "give the network's last layer head.in_features outputs"
            )
        return output


class CumulativeSoftmaxHead(Head):
    """Maps one logit for each bin, ``[..., K]``, to the log-CDF, ``[..., K]``.

    Args:
        thresholds: A :class:`Grid`, or K - 1 ascending values. Bin k is (b[k-1], b[k]].

    Raises:
        ValueError: If ``thresholds`` does not ascend, or an input's width is not ``in_features``.

    Example:
        >>> head = CumulativeSoftmaxHead([0.0, 1.0, 2.0])
        >>> head(torch.zeros(head.in_features)).exp()
        tensor([0.2500, 0.5000, 0.7500, 1.0000])
    """

    @property
    def in_features(self) -> int:
        """The number of outputs that the network must have, one for each bin."""
        return self.thresholds.shape[0]

    def forward(self, logits: Tensor) -> Tensor:
        """Return the log-CDF, ``[..., K]``, whose last column is 0."""
        return log_cumulative_softmax(self._validate_input("logits", logits))

    def distribution(self, logits: Tensor) -> Binned:
        """Build each row's distribution, with the softmax of the logits as the bins' masses.

        Args:
            logits: ``[..., K]``.

        Returns:
            A :class:`Binned` with the batch shape ``[...]``.

        Raises:
            ValueError: If the last axis is not ``in_features``.

        Example:
            >>> CumulativeSoftmaxHead([0.0, 1.0]).distribution(torch.zeros(3)).cdf(0.5)
            tensor(0.5000)
        """
        return Binned(self.forward(logits), self.grid)

    def nll(
        self,
        logits: Tensor,
        y: Tensor,
        *,
        event: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Compute the negative log-probability of the targets' bins.

        Args:
            logits: ``[..., K]``.
            y: The target of each row. NaN gives NaN.
            event: False where ``y`` is a censoring time. Such a row contributes P(Y > y).
            weight: The non-negative weight of each row.
            reduction: ``"mean"``, which divides by the sum of the weights, ``"sum"`` or ``"none"``.

        Returns:
            A scalar, or ``[...]`` for ``reduction="none"``.

        Raises:
            ValueError: If a shape or device does not match, or a weight or event is invalid.

        Example:
            >>> CumulativeSoftmaxHead([0.0]).nll(torch.zeros(1, 2), torch.ones(1))
            tensor(0.6931)
        """
        log_mass = self._validate_input("logits", logits).log_softmax(-1)
        return compute_bin_nll(
            log_mass, self.grid, y, event=event, weight=weight, reduction=reduction
        )

    def roughness(self, logits: Tensor) -> Tensor:
        """Compute the mean squared second difference of the logits across bins.

        Args:
            logits: ``[..., K]``.

        Returns:
            A scalar. Add it to the loss to smooth the distribution.

        Raises:
            ValueError: If the last axis is not ``in_features``.

        Example:
            >>> CumulativeSoftmaxHead([0.0, 1.0]).roughness(torch.tensor([0.0, 1.0, 0.0]))
            tensor(4.)
        """
        return compute_roughness(self._validate_input("logits", logits))


class _LocationScaleHead(Head):
    distribution_class: type[LocationScale]

    @property
    def in_features(self) -> int:
        """The number of outputs that the network must have, which is 2."""
        return 2

    def forward(self, output: Tensor) -> Tensor:
        """Return the log-CDF, ``[..., K]``, whose last column is 0."""
        location, log_scale = self._validate_input("output", output).split(1, -1)
        z = (self.thresholds[:-1].to(location.dtype) - location) * (-log_scale).exp()
        # Computing the last column would give inf * 0 in backward.
        return F.pad(self.distribution_class.standard_log_cdf(z), (0, 1))

    def distribution(self, output: Tensor) -> LocationScale:
        """Build each row's exact distribution, which does not depend on the grid.

        Args:
            output: The location and the log scale, ``[..., 2]``.

        Returns:
            A distribution with the batch shape ``[...]``.

        Raises:
            ValueError: If the last axis is not ``in_features``.

        Example:
            >>> NormalHead([0.0]).distribution(torch.tensor([3.0, 0.0])).mean
            tensor(3.)
        """
        location, log_scale = self._validate_input("output", output).unbind(-1)
        return self.distribution_class(location, log_scale.exp())

    def nll(
        self,
        output: Tensor,
        y: Tensor,
        *,
        event: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Compute the negative log-density of the targets.

        Args:
            output: The location and the log scale, ``[..., 2]``.
            y: The target of each row. NaN gives NaN.
            event: False where ``y`` is a censoring time. Such a row contributes P(Y > y).
            weight: The non-negative weight of each row.
            reduction: ``"mean"``, which divides by the sum of the weights, ``"sum"`` or ``"none"``.

        Returns:
            A scalar, or ``[...]`` for ``reduction="none"``.

        Raises:
            ValueError: If a shape or device does not match, or a weight or event is invalid.

        Example:
            >>> NormalHead([0.0]).nll(torch.zeros(1, 2), torch.zeros(1))
            tensor(0.9189)
        """
        location, log_scale = self._validate_input("output", output).unbind(-1)
        error = validate_per_row("y", y, location.shape, location.device) - location
        z = zero_unweighted_rows(error, weight, error.shape) * (-log_scale).exp()
        losses = log_scale - self.distribution_class.standard_log_density(z)
        if event is not None:
            is_event = validate_event(event, z.shape, z.device)
            losses = torch.where(is_event, losses, -self.distribution_class.standard_log_cdf(-z))
        return reduce_losses(losses, weight, reduction)


class NormalHead(_LocationScaleHead):
    """Maps (mean, log standard deviation), ``[..., 2]``, to the normal log-CDF, ``[..., K]``.

    Args:
        thresholds: A :class:`Grid`, or K - 1 ascending values.

    Raises:
        ValueError: If ``thresholds`` does not ascend, or an input's width is not ``in_features``.

    Example:
        >>> NormalHead([0.0, 1.0])(torch.zeros(2)).exp()
        tensor([0.5000, 0.8413, 1.0000])
    """

    distribution_class = Normal


class LogisticHead(_LocationScaleHead):
    """Maps (location, log scale), ``[..., 2]``, to the logistic log-CDF, ``[..., K]``.

    Args:
        thresholds: A :class:`Grid`, or K - 1 ascending values.

    Raises:
        ValueError: If ``thresholds`` does not ascend, or an input's width is not ``in_features``.

    Example:
        >>> LogisticHead([0.0, 1.0])(torch.zeros(2)).exp()
        tensor([0.5000, 0.7311, 1.0000])
    """

    distribution_class = Logistic
