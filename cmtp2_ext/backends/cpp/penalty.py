"""The limits and the backward pass that the chain and lattice penalties share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmtp2_ext._validation import MASK_THRESHOLD, MAX_LOG_PROB
from cmtp2_ext.backends.cpp import extension


class Limits(NamedTuple):
    mask_threshold: float = float(MASK_THRESHOLD)
    max_log_prob: float = MAX_LOG_PROB


LIMITS = Limits()
OMITTED: Any = None  # for a field of a result that the kernel skips


def to_dense(log_cdf: Tensor) -> Tensor:
    """Return a contiguous tensor in the compute dtype, for rows that a kernel reads many times."""
    return (log_cdf.float() if log_cdf.itemsize == 2 else log_cdf).contiguous()


def scale_gradients(
    sources: Sequence[Tensor], grad_output: Tensor, count_scale: Tensor | None, dtype: torch.dtype
) -> list[Tensor]:
    """Multiply each source by ``grad_output``, and an integer source by ``count_scale`` too."""
    sources = [source.contiguous() for source in sources]
    results = [torch.empty_like(source, dtype=dtype) for source in sources]
    thread_count = torch.get_num_threads()
    extension.native.scale_gradient(
        sources, grad_output.contiguous(), count_scale, results, thread_count
    )
    return results
