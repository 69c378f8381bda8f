import importlib.util
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

import cmtp2_ext  # noqa: E402
from cmtp2_ext.backends.cpp import extension  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ALL_VARIANTS = ["baseline", "avx2", "avx512"]
VARIANTS = ALL_VARIANTS[: ALL_VARIANTS.index(extension.variant) + 1]


class Backend:
    """The ops on one backend. Each takes and returns CPU tensors."""

    def __init__(self, name):
        self.name = name
        self.device = "cuda" if HAS_GPU and name == "triton" else "cpu"
        self.supports_large_inputs = name == "cpp" or self.device == "cuda"

    def call(self, op, *args, **options):
        args = [x.to(self.device) if isinstance(x, torch.Tensor) else x for x in args]
        return op(*args, backend=self.name, **options).cpu()

    def chain(self, *args, **options):
        return self.call(cmtp2_ext.chain_penalty, *args, **options)

    def lattice(self, *args, **options):
        return self.call(cmtp2_ext.lattice_penalty, *args, **options)

    def log_cdf(self, logits):
        return self.call(cmtp2_ext.log_cumulative_softmax, logits)


def activate_backend(name, monkeypatch):
    """Return the named backend, with the package patched to select its kernels."""
    if name in ALL_VARIANTS:
        monkeypatch.setattr(
            extension, "native", importlib.import_module(f"cmtp2_ext.backends._{name}")
        )
        return Backend("cpp")
    if name.startswith("triton"):
        pytest.importorskip("triton")
        chain = importlib.import_module("cmtp2_ext.backends.triton.chain")
        if name == "triton-sort":  # Every chain is sorted, and a larger one in several chunks.
            monkeypatch.setattr(chain, "_rank_methods", lambda *sizes: ["sort"] * 3)
            monkeypatch.setattr(chain, "MAX_SORTED_KEYS", 64)
        return Backend("triton")
    return Backend(name)


@pytest.fixture(params=[*VARIANTS, "triton", "reference"])
def backend(request, monkeypatch):
    return activate_backend(request.param, monkeypatch)


@pytest.fixture(params=[*VARIANTS, "triton", "triton-sort", "reference"])
def chain_backend(request, monkeypatch):
    """Every backend, and Triton with its sort-based chain kernel forced."""
    return activate_backend(request.param, monkeypatch)


@pytest.fixture(params=[*VARIANTS, "triton"])
def kernel_backend(request, monkeypatch):
    """Every backend but the reference."""
    return activate_backend(request.param, monkeypatch)


@pytest.fixture(params=VARIANTS + ["triton"] * HAS_GPU)
def native_backend(request, monkeypatch):
    """The backends that run compiled code, and so support large inputs."""
    return activate_backend(request.param, monkeypatch)


@pytest.fixture(params=VARIANTS)
def variant(request, monkeypatch):
    """Run the C++ kernels in each instruction set that this CPU has."""
    activate_backend(request.param, monkeypatch)


@pytest.fixture(scope="session", autouse=True)
def patch_interpreter_once_per_launch():
    """Triton's interpreter patches its language again in every nested call: half of its time."""
    if HAS_GPU or not importlib.util.find_spec("triton"):
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, _patch_lang

    _patch_lang(tl.sum.fn)  # A launch patches triton.language, and this patches its core.
    InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)


@pytest.fixture(autouse=True)
def reset_torch_state():
    torch.distributions.Distribution.set_default_validate_args(True)  # torch.compile clears it
    torch.manual_seed(0)
    torch.set_num_threads(1)
