"""The cost of the dispatch, and each kernel and Python shortcut beside the same call without it."""

from collections.abc import Iterator
from typing import Any

import torch
from sklearn.base import clone
from torch import distributions as td

import cmtp2_ext
from bench.speed import timing
from bench.speed.api import DIRECTIONS, Group, build_forward_backward, build_mlp
from bench.speed.baselines import OURS
from cmtp2_ext import metrics
from cmtp2_ext.backends.interface import LOG_CDF
from cmtp2_ext.estimator import MonotoneRegressor
from cmtp2_ext.losses import eval_mode
from cmtp2_ext.ops import _dispatch
from cmtp2_ext.ops.sweeps import extend_range


def _build_group(case: str, step: timing.Step, module: Any, name: str, replacement: Any) -> Group:
    """Time ``step`` as it is, and with one attribute of a module replaced."""
    original = getattr(module, name)

    def run_without() -> None:  # mock.patch would cost as much as the smallest steps.
        setattr(module, name, replacement)
        try:
            step()
        finally:
            setattr(module, name, original)

    return case, {OURS: step, "the same without it": run_without}


def _iter_kernel_groups() -> Iterator[Group]:
    thresholds, x, y = torch.arange(1.0, 32), torch.randn(256, 4), 31 * torch.rand(10_000)
    log_cdf = cmtp2_ext.log_cumulative_softmax(torch.randn(10_000, 32))
    distribution, sampler = (
        cmtp2_ext.Binned(log_cdf, thresholds),
        cmtp2_ext.AxisTP2Loss(DIRECTIONS).sampler,
    )
    regressor = MonotoneRegressor(DIRECTIONS, steps=200, random_state=0)
    fitted = clone(regressor).fit(x, y[:256])
    features, bounds = torch.randn(10_000, 4), torch.zeros(4, 2)
    steps: dict[str, timing.Step] = {
        "sweeps, 256 x 4": lambda: sampler(x),
        "extend_range, 256 x 4": lambda: extend_range(x, bounds, torch.arange(4), "auto"),
        "is_log_cdf, 10000 x 32": lambda: cmtp2_ext.Binned(log_cdf, thresholds, True),
        "quantiles, 10000 x 32": lambda: metrics.quantiles(distribution),
        "crps, 10000 x 32": lambda: metrics.crps(distribution, y),
        "normal_log_cdf, 4096 x 32": build_forward_backward(
            cmtp2_ext.NormalHead(thresholds), torch.randn(4096, 2)
        ),
        "quadrature, 256 x 32": build_forward_backward(
            lambda shape: cmtp2_ext.log_cdf_of(td.Gamma(shape, 0.5), thresholds), 1 + x[:, 0].abs()
        ),
        "max_violation, 10000 x 32": lambda: cmtp2_ext.diagnose(log_cdf, y),
        "network_outputs, predict_quantiles of 10000 x 4": lambda: fitted.predict_quantiles(
            features
        ),
        "network_gradient, a fit of 200 steps": lambda: regressor.fit(x, y[:256]),
        "adam_step, a fit of 200 steps": lambda: regressor.fit(x, y[:256]),
    }
    find_kernel = _dispatch.find_kernel
    for case, step in steps.items():

        def skip_kernel(op: Any, *args: Any, name: str = case.partition(",")[0]) -> Any:
            return None if op.name == name else find_kernel(op, *args)

        yield _build_group(f"The kernel {case}", step, _dispatch, "find_kernel", skip_kernel)


def iter_groups() -> Iterator[Group]:
    logits = torch.randn(4, 4)
    kernel = _dispatch.select_kernel(LOG_CDF, "auto", (logits,))
    yield (
        "dispatch, log_cdf of 4 x 4",
        {
            OURS: lambda: _dispatch.dispatch(LOG_CDF, "auto", (logits,)),
            "the kernel alone": lambda: kernel(logits),
        },
    )
    step = build_forward_backward(lambda x: cmtp2_ext.chain_penalty(x, None), -logits.abs())
    case = "The direct call, chain_penalty of 4 x 4"
    yield _build_group(case, step, _dispatch, "is_plain_eager_mode", lambda: False)

    model, loss, x = build_mlp(64), cmtp2_ext.AxisTP2Loss(DIRECTIONS), torch.randn(256, 4)
    yield _build_group(
        "The unwrapped call of a stateless model, AxisTP2Loss",
        lambda: loss(model, x).backward(),
        eval_mode,
        "_may_have_state",
        lambda _: True,
    )
    yield from _iter_kernel_groups()
