"""Other ways to compute the penalty. Each takes the op's log-CDFs, and then its a or pairs."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bench.speed.baselines import formula, loops, sorting
from bench.speed.baselines.wrapper import wrap_in_autograd
from bench.speed.cases import Case
from cmtp2_ext import chain_penalty, lattice_penalty, reference

Method = Callable[..., Tensor]
OURS = "cmtp2_ext"


def get_op(case: Case) -> Method:
    return chain_penalty if case.op == "chain" else lattice_penalty


def _compile(function: Callable) -> Callable:
    return torch.compile(function, fullgraph=True, dynamic=False)


def get_baselines(case: Case, device: str, include_slow: bool) -> dict[str, Method]:
    """Return the baselines that fit in memory and time.

    Without ``include_slow``, it leaves out those whose operation count puts them far behind
    another, and on a CPU those that compile for each shape.
    """
    gpu, chain = device == "cuda", case.op == "chain"
    baselines: dict[str, Method] = {}
    rewritten = formula.compute_chain if chain else formula.compute_lattice
    if case.quadruples <= (2**31 if gpu else 2**28 if include_slow else 2**22):
        baselines["eager PyTorch"] = rewritten
    if include_slow and case.quadruples <= (2**31 if gpu else 2**28):
        baselines["torch.compile, as written"] = _compile(getattr(reference, f"{case.op}_penalty"))
    if case.quadruples <= (2**33 if gpu else 2**28 if include_slow else 0):
        baselines["torch.compile, rewritten"] = _compile(rewritten)

    short_size, long_size = sorted((case.row_count, case.grid[0]))
    if chain and case.chain_count * math.comb(short_size, 2) * long_size <= (
        2**29 if gpu else 2**27 if include_slow else 2**22
    ):
        baselines["torch.sort"] = wrap_in_autograd(sorting.compute_with_torch)
        if gpu:  # It branches on ties in a, so it cannot be one graph.
            baselines["torch.sort, compiled"] = wrap_in_autograd(
                torch.compile(sorting.compute_with_torch, dynamic=False)
            )
    if gpu:
        return baselines

    if include_slow and chain and case.quadruples <= 2**31:
        baselines["KeOps"] = formula.compute_chain_in_keops
    if not chain or long_size <= (4096 if include_slow else 1500):
        baselines["Numba loops"] = wrap_in_autograd(
            partial(
                loops.compute_chain if chain else loops.compute_lattice,
                compute_grad=case.compute_grad,
            )
        )
    if chain and (include_slow or long_size >= 24):
        baselines["np.argsort"] = wrap_in_autograd(
            partial(sorting.compute_with_numpy, argsort=sorting.argsort_unstable)
        )
        if case.dtype != "float64":
            baselines["np.sort, packed"] = wrap_in_autograd(
                partial(sorting.compute_with_numpy, argsort=sorting.argsort_packed)
            )
        if case.log_cdf != "random":
            baselines["np.argsort, stable"] = wrap_in_autograd(
                partial(sorting.compute_with_numpy, argsort=sorting.argsort_stable)
            )
        if not case.compute_grad and case.a != "tied":
            baselines["np.sort, value only"] = sorting.compute_value_only
    return baselines
