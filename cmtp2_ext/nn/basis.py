"""The inputs of a monotone network: functions of one feature each, in a common scale."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cmtp2_ext._compat import get_buffer_dict
from cmtp2_ext.nn.constants import ModuleWithConstants

RAMP_HEIGHT = 1.5
MAX_SCORE = 1e18  # Its square is finite in float32.
MAX_INPUTS = 2**16
BLOCK_SIZE = 2**23  # entries at a time


class Basis(ModuleWithConstants):
    """Maps rows ``[..., d]`` to ``[..., D]``, with each entry centred on its mean in ``x``.

    A number gives the ``asinh`` of its standard score, ramps between its quantiles, and a flag for
    missing. The first two kinds rise with it. A category's code gives one flag for each level.
    Beyond the range of ``x`` all the ramps extrapolate together, and so continue the trend over it.

    Attributes:
        sources: ``[D]``, the feature that each entry depends on.
        is_increasing: ``[D]``, whether the entry rises with that feature.
        is_linear_term: ``[D]``, whether the entry is an ``asinh`` or a level.
    """

    numbers: Tensor
    coded: Tensor
    codes: Tensor
    sources: Tensor
    is_increasing: Tensor
    is_linear_term: Tensor
    centres: Tensor
    gains: Tensor
    knots: Tensor
    ramp_gains: Tensor
    means: Tensor

    def __init__(
        self, feature_count: int, categories: Mapping[int, int], ramps: int, x: Tensor | None
    ) -> None:
        super().__init__()
        numbers = [j for j in range(feature_count) if j not in categories]
        coded = [j for j, levels in categories.items() for _ in range(levels)]
        sources = [*numbers, *np.repeat(numbers, ramps).tolist(), *numbers, *coded]
        codes = [code for levels in categories.values() for code in range(levels)]
        if len(sources) > MAX_INPUTS:
            raise ValueError(
                f"{len(numbers)} numbers and {len(coded)} levels of categories make {len(sources)} "
                f"inputs, past the limit of {MAX_INPUTS}; keep fewer features"
            )
        entries, n = np.arange(len(sources)), len(numbers)
        layout = {"numbers": numbers, "coded": coded, "codes": codes, "sources": sources}
        constants: dict[str, np.ndarray] = {
            name: np.array(indices, np.int64) for name, indices in layout.items()
        }
        constants["is_increasing"] = entries < n * (1 + ramps)
        constants["is_linear_term"] = (entries < n) | (entries >= n * (2 + ramps))
        for name, values in constants.items():
            self.register_constant(name, torch.from_numpy(values))

        if x is None or x.is_meta:  # Features are taken to be standard normal.
            levels = torch.linspace(0.01, 0.99, 99, device="cpu")
            x = torch.special.ndtri(levels)[:, None].expand(-1, feature_count)
        x, dtype = x.detach().cpu(), torch.get_default_dtype()
        scaling = np.array([_fit_scaling(x[:, j].double().numpy(), ramps) for j in numbers])
        centres, gains, knots = torch.from_numpy(scaling.reshape(n, 3 + ramps)).split(
            [1, 1, 1 + ramps], 1
        )
        dtype = torch.promote_types(x.dtype, dtype) if x.is_floating_point() else dtype
        self.register_buffer("centres", centres[:, 0].to(dtype, copy=True))
        self.register_buffer("gains", gains[:, 0].to(dtype, copy=True))
        dtype, widths = torch.get_default_dtype(), knots.diff()
        self.register_buffer("knots", knots.to(dtype, copy=True).contiguous())
        ramp_gains = torch.where(widths > 1e-12, RAMP_HEIGHT / widths, 0)
        self.register_buffer("ramp_gains", ramp_gains.to(dtype))
        self.register_buffer("means", torch.zeros(len(sources), device="cpu"))
        total = torch.zeros_like(self.means)
        for rows in x.split(self.get_chunk_size(2**9)):
            total += self(rows).sum(0)
        self.means = total / len(x)

    def _get_reference_tensor(self) -> Tensor:
        return self.means

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep the feature scaling in at least float32, since it overflows in half precision."""
        names = "centres", "gains", "knots", "ramp_gains"
        scaling = {name: getattr(self, name) for name in names}
        super()._apply(fn, recurse)
        if self.means.dtype.itemsize < 4:
            for name, value in scaling.items():
                source = getattr(self, name).to(value.dtype) if value.is_meta else value
                get_buffer_dict(self)[name] = source.to(self.means.device)
        return self

    def get_chunk_size(self, maximum: int, member_count: int = 1) -> int:
        """Return a number of rows, up to ``maximum``, whose inputs take bounded memory."""
        return min(maximum, BLOCK_SIZE // (len(self.sources) * member_count or 1))

    def forward(self, x: Tensor) -> Tensor:
        numbers, dtype = x.index_select(-1, self.numbers), self.knots.dtype
        # A missing number is imputed as the centre, and its flag tells the two apart.
        scores = ((numbers - self.centres).nan_to_num() * self.gains).clamp(-MAX_SCORE, MAX_SCORE)
        scores = scores.to(dtype)
        along, low, high = scores[..., None], self.knots[:, :1], self.knots[:, -1:]
        ramps = ((along - self.knots[:, :-1]) * self.ramp_gains).clamp(0.0, RAMP_HEIGHT)
        beyond = (along - along.maximum(low).minimum(high)) / (high - low).clamp_min(1.0)
        ramps = torch.addcmul(ramps, beyond.asinh(), self.ramp_gains.sign(), value=RAMP_HEIGHT)
        flags = numbers.isnan(), x.index_select(-1, self.coded) == self.codes
        parts = scores.asinh(), ramps.flatten(-2), *(flag.to(dtype) for flag in flags)
        return (torch.cat(parts, -1) - self.means).to(self.means.dtype)


def _fit_scaling(values: np.ndarray, ramps: int) -> list[float]:
    """Return a feature's median, its inverse spread, and its quantiles as standard scores."""
    values = np.sort(values[np.isfinite(values)])  # faster than a partition at every level
    if not len(values) or values.min() == values.max():
        return [0.0] * (3 + ramps)
    levels = [0.1, 0.5, 0.9, *np.linspace(0, 1, 1 + ramps)]
    low, centre, high, *knots = np.quantile(values, levels, method="nearest")
    spread = (high - low) / 2.56 or values.std()  # A normal's deciles span 2.56 deviations.
    scores = (np.array(knots) - centre) / spread
    return [centre, 1 / spread, *scores.clip(-MAX_SCORE, MAX_SCORE)]
