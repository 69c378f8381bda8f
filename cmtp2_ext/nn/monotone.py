"""A constrained monotone network (Runje and Shankaranarayana 2023) under a transformation head."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cmtp2_ext._data.directions import Directions, DirectionsLike
from cmtp2_ext._validation import check_min_integer, check_real_tensor
from cmtp2_ext.distributions.grid import GridLike
from cmtp2_ext.distributions.likelihoods import Reduction
from cmtp2_ext.distributions.transformed import Transformed
from cmtp2_ext.nn.basis import Basis
from cmtp2_ext.nn.constants import ModuleWithConstants
from cmtp2_ext.nn.heads import Head
from cmtp2_ext.nn.layers import SignedLinear
from cmtp2_ext.nn.transformation import TransformationHead

SPREAD_LR_MULTIPLIER = 0.04  # A spread that depends on the features overfits early.
SHARPNESS_LR_MULTIPLIER = 5.0  # The spread common to all rows may change by orders of magnitude.


class MonotoneBackbone(ModuleWithConstants):
    """An ensemble of networks whose outputs keep ``directions``, and the head that they feed.

    The outputs are f, which rises along the directions, and -log s, which ignores them. Each of
    ``extra_signs`` adds one that rises (1), falls (-1) or ignores them (0). The other arguments
    are those of :class:`MonotoneNetwork`.
    """

    _version = 2  # of the state_dict; format 1 has no _extra_state
    signs: Tensor  # of the inputs, the hidden units and the outputs
    output_scales: Tensor

    def __init__(
        self,
        directions: DirectionsLike,
        head: Head,
        extra_signs: Sequence[int],
        *,
        x: Tensor | None = None,
        names: Iterable[Hashable] | None = None,
        categories: Mapping[Any, int] | None = None,
        ramps: int = 16,
        width: int = 64,
        members: int = 1,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_min_integer("ramps", ramps, 1)
        check_min_integer("width", width, 4)
        check_min_integer("members", members, 1)
        if x is not None:
            check_real_tensor("x", x)
        parsed_directions = Directions(directions, names, data=x, all_free=True)
        if not parsed_directions.column_count or (x is not None and not len(x)):
            raise ValueError(
                "the features must be known, but their number is not: give x with at least one "
                "row and one column, or names, or directions as a list with one entry a feature"
            )
        self.directions = parsed_directions.get_signs(parsed_directions.column_count)
        self.ramps, self.width, self.members = ramps, width, members
        self.categories = parsed_directions.resolve_keys("categories", categories or {})
        for column, levels in self.categories.items():
            check_min_integer(f"categories for {parsed_directions.get_label(column)}", levels, 0)
            if self.directions[column]:
                raise ValueError(
                    f"{parsed_directions.get_label(column)} has a direction, but is in categories, "
                    "which have no order; leave it out of categories, to take its codes as numbers"
                )
        self.basis = Basis(parsed_directions.column_count, self.categories, ramps, x)
        self.head = head

        # After a relu, a unit of sign 1 is convex, and one of sign -1 gives a concave term.
        with torch.device("cpu"):
            inputs = torch.tensor(self.directions)[self.basis.sources] * self.basis.is_increasing
            inputs, dtype = inputs.to(torch.get_default_dtype()), torch.get_default_dtype()
            hidden = torch.tensor([1, -1, 1, 0, -1, 1, -1, 0] * width, dtype=dtype)[:width]
            outputs = torch.tensor([1, 0, *extra_signs], dtype=dtype)
            self.register_constant("signs", torch.cat([inputs, hidden, outputs]))
            self.first = SignedLinear(members, inputs, torch.cat([hidden, outputs]), generator)
            self.second = SignedLinear(members, hidden, hidden, generator)
            self.last = SignedLinear(members, hidden, outputs, generator)
            self.emphasis = nn.Parameter(torch.zeros(members, parsed_directions.column_count, 1))
            self.log_sharpness = nn.Parameter(torch.full((1,), 0.1))
            output_scales = torch.tensor([[1, SPREAD_LR_MULTIPLIER], [0, -SHARPNESS_LR_MULTIPLIER]])
            output_scales = torch.cat(
                [output_scales, torch.tensor([[1], [0]]).expand(2, len(extra_signs))], 1
            )
            self.register_constant("output_scales", output_scales)
        with torch.no_grad():  # Every member starts near one constant, and missing near the centre.
            self.first.weight[..., width:] *= 0.05
            self.first.weight[:, ~(self.basis.is_increasing | self.basis.is_linear_term)] = 0
            self.last.weight.mul_(0.1)
            self.first.bias[..., width:], self.last.bias[:] = 0, 0
        self.to(self.head.thresholds.device)

    def extra_repr(self) -> str:
        return f"directions={list(self.directions)}, width={self.width}, members={self.members}"

    def get_extra_state(self) -> Tensor:
        """Return each feature's direction and its level count (-1 for a number), ``[2, d]``."""
        level_counts = [self.categories.get(j, -1) for j in range(len(self.directions))]
        return torch.tensor([self.directions, level_counts], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing: the configuration is only compared, before any weight is loaded."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = state.setdefault(prefix + "_extra_state", self.get_extra_state())
        directions, level_counts = stored.long().tolist()
        categories = {j: count for j, count in enumerate(level_counts) if count >= 0}
        for name, actual, expected in (
            ("directions", directions, list(self.directions)),
            ("categories", categories, self.categories),
        ):
            if actual != expected:
                raise RuntimeError(
                    f"state_dict is of a MonotoneNetwork with {name}={actual}, but this one has "
                    f"{name}={expected}; build the network with the stored {name}"
                )
        super()._load_from_state_dict(state, prefix, *args)

    def output(self, x: Tensor) -> Tensor:
        """Return the head's input, ``[..., head.in_features]``: the mean over the members."""
        check_real_tensor("x", x)
        if x.shape[-1:] != (len(self.directions),):
            raise ValueError(
                f"x must have shape [..., {len(self.directions)}], with a column for each "
                f"feature, got {list(x.shape)}"
            )
        # Reshaping a strided x would put its strides into the graph, and ONNX has no strides.
        outputs = self.forward_members(self.basis(x).unsqueeze(0).flatten(0, -2))
        return outputs.mean(0).reshape(*x.shape[:-1], outputs.shape[-1])

    def forward_members(self, inputs: Tensor) -> Tensor:
        """Return each member's output, ``[M, N, O]``, for inputs ``[N, D]`` or ``[M, N, D]``."""
        inputs = inputs.expand(self.members, -1, -1)
        emphasis = (self.emphasis / 2 + 1).square().index_select(1, self.basis.sources)
        hidden, direct = self.first(inputs, emphasis).split(
            [self.width, self.output_scales.shape[1]], -1
        )
        output = self.last(self.second(hidden.relu()).relu_()) + direct
        return torch.addcmul(
            self.log_sharpness * self.output_scales[1], output, self.output_scales[0]
        )


class MonotoneNetwork(MonotoneBackbone):
    """Maps rows ``[..., d]`` to a log-CDF ``[..., K]`` that cannot move against ``directions``.

    Along each constrained feature, the distributions have the likelihood ratio order, for any
    weights and any finite input. NaN means missing, and is a state of its own.

    Args:
        directions: 1 (increasing), -1 (decreasing) or 0 (free) for each feature, or a mapping
            from index or name, which leaves the others free. All may be free.
        grid: A :class:`Grid`, or plain thresholds.
        x: Training rows ``[N, d]``, which set each feature's scaling. Without them, features
            should be about standard normal.
        names: One for each feature.
        categories: The number of levels of each free feature that holds codes 0, 1, 2, ...
        ramps: The number of linear segments, between its quantiles, in a numeric feature's
            encoding. Such a feature takes ``ramps + 2`` inputs, and a category one for each level.
        width: The units in each of the two hidden layers. A quarter see only the free features.
        members: The number of such networks that are averaged.
        generator: For the initial weights, on the CPU.

    Raises:
        ValueError: If the number of features is unknown, a category has a direction, or the
            features need more than 65,536 inputs.

    Example:
        >>> net = MonotoneNetwork([1, 0], [-1.0, 0.0, 1.0])
        >>> cdf = net(torch.tensor([[-5.0, 0.3], [0.0, 0.3], [1e30, 0.3]])).exp()
        >>> bool((cdf.diff(dim=0) <= 0).all())
        True
    """

    head: TransformationHead

    def __init__(
        self,
        directions: DirectionsLike,
        grid: GridLike,
        *,
        x: Tensor | None = None,
        names: Iterable[Hashable] | None = None,
        categories: Mapping[Any, int] | None = None,
        ramps: int = 16,
        width: int = 64,
        members: int = 1,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(
            directions,
            TransformationHead(grid),
            (),
            x=x,
            names=names,
            categories=categories,
            ramps=ramps,
            width=width,
            members=members,
            generator=generator,
        )

    def forward(self, x: Tensor) -> Tensor:
        """Return the log-CDF of each row of ``x``, ``[..., K]``, whose last column is 0."""
        return self.head(self.output(x))

    def distribution(self, x: Tensor) -> Transformed:
        """Return one distribution for each row of ``x``, ``[..., d]``."""
        return self.head.distribution(self.output(x))

    def nll(
        self,
        x: Tensor,
        y: Tensor,
        *,
        event: Tensor | None = None,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
    ) -> Tensor:
        """Return the negative log-likelihood of ``y``, as :meth:`TransformationHead.nll` does."""
        return self.head.nll(self.output(x), y, event=event, weight=weight, reduction=reduction)
