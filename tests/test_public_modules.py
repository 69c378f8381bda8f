"""Every public nn.Module survives casts, meta initialisation, copying and serialisation.

The modules are found in the package, and their arguments are supplied by parameter name.
"""

import copy
import inspect
import io
import pickle

import pytest
import torch
from helpers.models import build_mlp
from helpers.targets import get_grid
from torch import nn
from torch.testing import assert_close

import cmtp2_ext

MODULE_CLASSES = [
    value
    for value in (getattr(cmtp2_ext, name) for name in cmtp2_ext.__all__)
    if isinstance(value, type) and issubclass(value, nn.Module)
]
CONSTRUCTOR_ARGUMENTS = {
    "directions": [1, -1, 0],
    "grid": get_grid("zeros"),
    "thresholds": get_grid("zeros"),
}


def build_module(module_class):
    names = inspect.signature(module_class).parameters.keys() & CONSTRUCTOR_ARGUMENTS.keys()
    return module_class(**{name: CONSTRUCTOR_ARGUMENTS[name] for name in names})


def call_module(module, dtype):
    torch.manual_seed(1)
    x = torch.randn(12, getattr(module, "in_features", 3)).bfloat16()  # exact in every dtype
    if "model" in inspect.signature(module.forward).parameters:
        return module(build_mlp(), x.double())
    return module(x.to(dtype))


def serialize_state(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def load_into_new_module(module):
    new_module = build_module(type(module))
    new_module.load_state_dict(serialize_state(module))
    return new_module


def build_on_meta(module):
    with torch.device("meta"):
        return build_module(type(module))


def load_after_to_empty(module, meta_module):
    torch.use_deterministic_algorithms(True)  # fills empty tensors with NaN or the largest integer
    try:
        meta_module.to_empty(device="cpu")
    finally:
        torch.use_deterministic_algorithms(False)
    meta_module.load_state_dict(serialize_state(module))
    return meta_module


def assign_to_meta_module(module):
    meta_module = build_on_meta(module)
    meta_module.load_state_dict(serialize_state(module), assign=True)
    return meta_module


# Each gives a module, and the dtype of its input.
TRANSFORMS = {
    "type(float32)": (lambda module: module.type(torch.float32), torch.float32),
    "type(float64)": (lambda module: module.type(torch.float64), torch.float64),
    "type(float16)": (lambda module: module.type(torch.float16), torch.float16),
    "type(FloatTensor)": (lambda module: module.type(torch.FloatTensor), torch.float32),
    "half": (nn.Module.half, torch.float16),
    "bfloat16": (nn.Module.bfloat16, torch.bfloat16),
    "double": (nn.Module.double, torch.float64),
    "deepcopy": (copy.deepcopy, torch.float32),
    "pickle": (lambda module: pickle.loads(pickle.dumps(module)), torch.float32),
    "state_dict": (load_into_new_module, torch.float32),
    "built on meta": (lambda m: load_after_to_empty(m, build_on_meta(m)), torch.float32),
    "moved to meta": (lambda m: load_after_to_empty(m, copy.deepcopy(m).to("meta")), torch.float32),
    "copied on meta": (
        lambda m: load_after_to_empty(m, copy.deepcopy(build_on_meta(m))),
        torch.float32,
    ),
    "assigned on meta": (assign_to_meta_module, torch.float32),
}


@pytest.mark.parametrize("transform_name", TRANSFORMS)
@pytest.mark.parametrize("module_class", MODULE_CLASSES)
def test_transformed_module_gives_the_same_result(module_class, transform_name):
    module, (transform, dtype) = build_module(module_class), TRANSFORMS[transform_name]
    with torch.no_grad():  # so that a load with no effect fails the test
        for parameter in module.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    expected = call_module(module, torch.float32)
    assert expected.isfinite().all() and expected.any()

    actual = call_module(transform(module), dtype)
    is_rounded = dtype != torch.float32 and any(True for _ in module.parameters())
    tolerance = 16 * max(torch.finfo(dtype).eps, 1e-6) if is_rounded else 1e-6
    assert_close(actual, expected, rtol=tolerance, atol=tolerance / 100, check_dtype=False)
