"""The table of kernels, keyed by backend and op, and the choice of one for a device."""

import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cmtp2_ext._compat import map_tree_instances
from cmtp2_ext.backends.interface import Op


class Kernel(NamedTuple):
    function: Callable[..., Any]
    supports: Callable[..., bool] | None  # of the op's arguments; None accepts all


KERNELS: dict[str, dict[str, Kernel]] = {"reference": {}, "cpp": {}, "triton": {}}


def register_kernel[Function: Callable[..., Any]](
    op: Op[Function], backend: str, supports: Callable[..., bool] | None = None
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the kernel of ``op`` in ``backend``.

    Calls for which ``supports(*args)`` is False run the reference instead.
    """

    def register(function: Function) -> Function:
        KERNELS[backend][op.name] = Kernel(function, supports)
        return function

    return register


def load_backend(backend: str) -> dict[str, Kernel]:
    """Import every module of a backend, and return its kernels. Triton is optional and slow."""
    package = importlib.import_module(f"{__package__}.{backend}")
    for module in pkgutil.iter_modules(package.__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{package.__name__}.{module.name}")
    return KERNELS[backend]


@functools.cache
def find_kernel(op: Op[Any], backend: str, device: torch.device) -> Kernel | None:
    """Return the C++ or Triton kernel for ``op`` on ``device``, or None if there is none."""
    if backend == "triton" or (backend == "auto" and _supports_triton(device)):
        return load_backend("triton").get(op.name)
    kernel = load_backend("cpp").get(op.name)
    if kernel is None or device.type == "cpu":
        return kernel
    if not op.requires_kernel:
        return None
    return kernel._replace(function=functools.partial(_call_on_cpu, kernel.function, device))


def _supports_triton(device: torch.device) -> bool:
    """Triton supports NVIDIA cards from compute capability 8.0 on. ROCm reports 9 or more."""
    if device.type != "cuda" or importlib.util.find_spec("triton") is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _call_on_cpu(function: Callable[..., Any], device: torch.device, *args: Any) -> Any:
    result = function(*map_tree_instances(Tensor, Tensor.cpu, args))
    return map_tree_instances(Tensor, lambda tensor: tensor.to(device), result)
