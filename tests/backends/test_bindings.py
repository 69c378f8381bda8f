"""No argument makes a C++ binding crash the process, and a malformed one raises a clear error."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from conftest import VARIANTS
from helpers.subprocesses import run_python
from malformed_calls import record_valid_calls

import cmtp2_ext
from cmtp2_ext.backends.cpp import extension

PACKAGE_PARENT = Path(cmtp2_ext.__file__).parents[1]  # `make sanitize` tests another build


def test_malformed_arguments_never_crash():
    code = f"import malformed_calls; malformed_calls.call_every_binding({VARIANTS})"
    python_path = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    try:
        log = run_python(code, cwd=PACKAGE_PARENT, PYTHONPATH=python_path)
    except subprocess.CalledProcessError as error:
        pytest.fail(f"exit status {error.returncode} after: {error.stdout.splitlines()[-1:]}")
    assert len(log.splitlines()) > 5000


@pytest.mark.parametrize(
    ("position", "field", "mutate", "error", "match"),
    [
        (
            2,
            "column_indices",
            torch.Tensor.float,
            TypeError,
            "column_indices must have dtype int64, got .*float32",
        ),
        (
            2,
            "column_indices",
            lambda x: x + 2,
            IndexError,
            "column_indices must hold integers from 0 to 2, got 3",
        ),
        (
            2,
            "row_indices",
            lambda x: -1 - x,
            IndexError,
            "row_indices must hold integers from 0 to 20, got -",
        ),
        (2, "draws", lambda x: x + 2**24, IndexError, "draws must hold integers from 0 to"),
        (
            5,
            None,
            lambda x: x[1:],
            ValueError,
            r"weights must have 8 entries, got shape \[7\]",
        ),
        (4, None, lambda x: x.T, ValueError, "a must be contiguous"),
        (0, None, lambda x: x.numpy(), TypeError, "x must be a torch.Tensor, got numpy.ndarray"),
    ],
)
def test_error_names_the_argument(position, field, mutate, error, match):
    args = list(dict(record_valid_calls())["sweeps"])
    value = args[position]
    args[position] = (
        value._replace(**{field: mutate(getattr(value, field))}) if field else mutate(value)
    )
    with pytest.raises(error, match=match):
        extension.native.sweeps(*args)


def test_output_that_overlaps_an_index_raises():
    x, span_values, args, points, a, weights = dict(record_valid_calls())["sweeps"]
    args = args._replace(row_indices=a.zero_().flatten()[: len(args.row_indices)])
    with pytest.raises(ValueError, match="a must not share memory with row_indices"):
        extension.native.sweeps(x, span_values, args, points, a, weights)


def test_zero_chains_with_batched_a_return_zero(variant):
    assert cmtp2_ext.chain_penalty(torch.empty(0, 5000, 4), torch.empty(0, 5000)) == 0


def test_empty_log_cdf_whose_sizes_would_overflow_raises():
    with pytest.raises(ValueError, match="past the limit"):
        cmtp2_ext.chain_penalty(torch.empty(2**61, 0, 1), None)


def test_first_calls_from_two_threads_return():
    code = """
        import builtins, faulthandler, threading, time, torch
        from cmtp2_ext.backends.cpp import extension
        faulthandler.dump_traceback_later(60, exit=True)
        original_import, results = builtins.__import__, []
        def import_without_gil(*args, **kwargs):
            time.sleep(0.05)
            return original_import(*args, **kwargs)
        builtins.__import__ = import_without_gil
        def call_kernel():
            results.append(extension.native.is_log_cdf(torch.zeros(1, 2), 1))
        threads = [threading.Thread(target=call_kernel) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        print(results)
    """
    assert run_python(code, cwd=PACKAGE_PARENT) == "[True, True]"


def test_exchange_api_without_describe_raises_on_import():
    code = """
        import ctypes, torch
        api = (ctypes.c_uint32 * 16)(1)  # major version 1, and null functions
        create_capsule = ctypes.pythonapi.PyCapsule_New
        create_capsule.restype = ctypes.py_object
        torch.Tensor.__dlpack_c_exchange_api__ = create_capsule(api, None, None)
        try:
            import cmtp2_ext.backends.cpp.extension
        except ImportError as error:
            print(error)
    """
    assert "dltensor_from_py_object_no_sync" in run_python(code, cwd=PACKAGE_PARENT)
