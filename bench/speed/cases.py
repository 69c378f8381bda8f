"""The inputs that are timed, and fresh random draws of them."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cmtp2_ext import log_cumulative_softmax

MAX_ENTRIES = 2**24


@dataclass(frozen=True)
class Case:
    op: str  # chain or lattice
    row_count: int
    grid: tuple[int, ...]
    chain_count: int = 1
    pairs: int | None = None  # a lattice's given pairs; None is all of them
    log_cdf: str = "random"  # or satisfied, nearly (satisfied), reversed, constant, two-valued
    a: str = "absent"  # or shuffled, tied (five values), or rarely tied
    dtype: str = "float32"
    strided: bool = False
    compute_grad: bool = True
    thread_count: int = 1
    variant: str | None = None  # of the C++ kernel; None is the widest

    def __str__(self) -> str:
        text = f"{self.row_count} x {' x '.join(map(str, self.grid))}"
        words = [
            ("lattice " if self.op == "lattice" else "")
            + (f"{self.chain_count} chains of {text}" if self.chain_count > 1 else text),
            self.pairs and f"{self.pairs} pairs",
            self.log_cdf != "random" and self.log_cdf,
            self.a != "absent" and f"{self.a} a",
            self.dtype != "float32" and self.dtype,
            self.strided and "strided",
            not self.compute_grad and "no gradient",
            self.thread_count > 1 and f"{self.thread_count} threads",
            self.variant,
        ]
        return ", ".join(word for word in words if word)

    @property
    def pair_count(self) -> int:
        return self.pairs or self.chain_count * math.comb(self.row_count, 2)

    @property
    def quadruples(self) -> int:
        return self.pair_count * math.prod(self.grid) ** 2

    def inputs(self, device: str) -> tuple[list[Tensor], Tensor | None]:
        """Return the log-CDFs, and then a chain's ``a`` or a lattice's pairs."""
        torch.manual_seed(0)
        a_or_pairs: Tensor | None
        if self.op == "chain":
            shape = (
                (self.chain_count, self.row_count) if self.chain_count > 1 else (self.row_count,)
            )
            a = torch.randint(5, shape) / 2 - 1 if self.a == "tied" else torch.rand(shape) * 4 - 2
            if self.a == "rarely tied":
                a[..., 1::20] = a[..., :-1:20]
            a_or_pairs, locations = (None, [a.sort().values]) if self.a == "absent" else (a, [a])
        else:
            a_or_pairs = (
                None if self.pairs is None else torch.randint(self.row_count, (2, self.pairs))
            )
            a = torch.rand(self.row_count) * 4 - 2
            pair_values = a[
                torch.triu_indices(len(a), len(a), 1) if a_or_pairs is None else a_or_pairs
            ]
            locations = [a, pair_values.amin(0), pair_values.amax(0)]
        log_cdfs = [self._make_log_cdf(x).to(device, getattr(torch, self.dtype)) for x in locations]
        if self.strided:
            log_cdfs = [log_cdf.mT.contiguous().mT for log_cdf in log_cdfs]
        a_or_pairs = None if a_or_pairs is None else a_or_pairs.to(device)
        return [x.requires_grad_(self.compute_grad) for x in log_cdfs], a_or_pairs

    def _make_log_cdf(self, location: Tensor) -> Tensor:
        logits = torch.randn(*location.shape, *self.grid)
        if self.log_cdf == "random":
            return log_cumulative_softmax(logits)
        if self.log_cdf in ("constant", "two-valued"):
            return -(logits > 0).float() * (self.log_cdf == "two-valued")
        location = -location if self.log_cdf == "reversed" else location
        log_cdf = location.double()[(..., *[None] * len(self.grid))]
        axes = torch.meshgrid([torch.linspace(-3, 3, k) for k in self.grid], indexing="ij")
        if (
            self.log_cdf == "nearly"
        ):  # a normal location model whose mean wiggles, as late in training
            log_cdf = log_cdf + 0.05 * (25 * log_cdf).sin() * axes[-1].cos()
        return torch.stack([torch.special.log_ndtr(b - log_cdf) for b in axes]).sum(0)


def draw_cases(seed: int, count: int, variants: list[str | None]) -> Iterator[Case]:
    """Yield random cases with log-uniform sizes. Two cases in three are chains."""
    rng = random.Random(seed)

    def draw_size(minimum: int, maximum: int) -> int:
        return round(math.exp(rng.uniform(math.log(minimum), math.log(maximum))))

    def draw(op: str) -> Case:
        row_count, chain = draw_size(2, 20_000), op == "chain"
        return Case(
            op,
            row_count,
            (draw_size(2, 512),)
            if chain or rng.random() < 0.75
            else (draw_size(2, 22), draw_size(2, 22)),
            chain_count=draw_size(1, 4096) if chain and rng.random() < 0.6 else 1,
            pairs=None if chain or row_count < 600 else draw_size(row_count // 4, 8 * row_count),
            log_cdf=rng.choice(["random", "nearly", "satisfied"]),
            a=rng.choice(["absent", "shuffled", "tied"]) if chain else "absent",
            dtype=rng.choice(["float32", "float32", "float64", "bfloat16"]),
            strided=rng.random() < 0.25,
            compute_grad=rng.random() < 0.8,
            thread_count=rng.choice([1, 2]),
            variant=rng.choice(variants),
        )

    for index in range(count):
        while True:
            case = draw("lattice" if index % 3 == 2 else "chain")
            row_count = case.chain_count * case.row_count + 2 * case.pair_count * (
                case.op == "lattice"
            )
            if row_count * math.prod(case.grid) <= MAX_ENTRIES:
                yield case
                break
