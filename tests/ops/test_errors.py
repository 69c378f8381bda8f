"""Invalid input raises an error that names its cause."""

import pytest
import torch
from helpers.tensors import make_lattice_inputs, make_random_log_cdf

from cmtp2_ext import chain_penalty, floored_log, lattice_penalty, lattice_points

ROWS = torch.zeros(4, 3)  # a log-CDF at four rows
CORNERS = torch.zeros(6, 3)  # at the meets or the joins of their six pairs


def expand_zeros(*shape):
    return torch.zeros(()).expand(shape)


def assert_rejected(backend, call, error, match):
    if backend.device == "cuda":  # To raise, the op would have to synchronize with the GPU.
        assert call().isnan()
    else:
        with pytest.raises(error, match=match):
            call()


def test_chain_rejects_probabilities(chain_backend):
    for shape in ((4, 3), (1, 3), (40, 4, 3)):
        log_cdf = torch.zeros(shape)
        log_cdf.view(-1)[-1] = 0.06
        assert_rejected(
            chain_backend, lambda t=log_cdf: chain_backend.chain(t, None), ValueError, "floored_log"
        )
    assert chain_backend.chain(ROWS + 0.05, None) == 0


@pytest.mark.parametrize(("input_index", "name"), [(0, "log_cdf "), (1, "_meet"), (2, "_join")])
def test_lattice_rejects_probabilities(backend, input_index, name):
    log_cdfs = make_lattice_inputs(make_random_log_cdf, 4, 3)
    log_cdfs[input_index] = log_cdfs[input_index].exp()
    assert_rejected(backend, lambda: backend.lattice(*log_cdfs), ValueError, f"{name}.*floored_log")


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_out_of_range_pair_index_is_rejected(backend, index):
    pairs = torch.tensor([[0, 1], [2, index]])
    assert_rejected(
        backend, lambda: backend.lattice(ROWS, ROWS[:2], ROWS[:2], pairs), IndexError, "pairs"
    )
    device_inputs = ROWS.to(backend.device), pairs.to(backend.device)
    assert_rejected(backend, lambda: lattice_points(*device_inputs)[0].sum(), IndexError, "pairs")


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda: chain_penalty(ROWS), TypeError, "'a'"),
        (lambda: chain_penalty(ROWS.numpy(), None), TypeError, "log_cdf must be a torch.Tensor"),
        (lambda: chain_penalty(ROWS.long(), None), TypeError, "log_cdf must be float"),
        (lambda: chain_penalty(ROWS.to_sparse(), None), TypeError, "log_cdf must be a dense"),
        (lambda: chain_penalty(ROWS[0], None), ValueError, "log_cdf must have an axis of rows"),
        (lambda: chain_penalty(ROWS, None, grid_dims=0), ValueError, "grid_dims"),
        (lambda: chain_penalty(ROWS, None, grid_dims=1.0), TypeError, "grid_dims"),
        (lambda: chain_penalty(ROWS, None, reduction="max"), ValueError, "reduction"),
        (lambda: chain_penalty(ROWS, None, backend="cuda"), ValueError, "backend"),
        (lambda: chain_penalty(ROWS, [0, 1, 2, 3]), TypeError, "a must be"),
        (lambda: chain_penalty(ROWS, ROWS[:, 0].cfloat()), TypeError, "a must be"),
        (lambda: chain_penalty(ROWS, ROWS[0]), ValueError, "a must have one value a row"),
        (lambda: chain_penalty(ROWS, ROWS), ValueError, "AxisTP2Loss or CMTP2Loss"),
        (lambda: chain_penalty(ROWS, ROWS[:, 0].to("meta")), ValueError, "a is on meta"),
        (
            lambda: chain_penalty(expand_zeros(2**20 + 1, 2), None),
            ValueError,
            "limit of 1048576; split",
        ),
        (lambda: chain_penalty(expand_zeros(2, 4097), None), ValueError, "limit of 4096"),
        (
            lambda: chain_penalty(expand_zeros(2**20, 4096), None),
            ValueError,
            "limit of 524417 rows",
        ),
        (
            lambda: chain_penalty(expand_zeros(12000, 2, 2), None, grid_dims=2),
            ValueError,
            "67108864",
        ),
        (
            lambda: chain_penalty(expand_zeros(4096, 64), None, backend="reference"),
            ValueError,
            "limit",
        ),
        (lambda: lattice_penalty(ROWS[0], ROWS[0], ROWS[0]), ValueError, "log_cdf must have shape"),
        (
            lambda: lattice_penalty(ROWS, ROWS, CORNERS),
            ValueError,
            "log_cdf_meet must have one row a pair",
        ),
        (lambda: lattice_penalty(ROWS, CORNERS, CORNERS.double()), TypeError, "log_cdf_join is"),
        (
            lambda: lattice_penalty(ROWS, CORNERS.to("meta"), CORNERS),
            ValueError,
            "log_cdf_meet is on",
        ),
        (
            lambda: lattice_penalty(ROWS, CORNERS, CORNERS, reduction="none"),
            ValueError,
            "reduction",
        ),
        (lambda: lattice_penalty(ROWS, ROWS, ROWS, ROWS[:2]), TypeError, "pairs must hold integer"),
        (
            lambda: lattice_penalty(ROWS, ROWS, ROWS, ROWS.long()),
            ValueError,
            "pairs must have shape",
        ),
        (lambda: lattice_penalty(expand_zeros(12000, 2), ROWS, ROWS), ValueError, "limit.*chunks"),
        (lambda: lattice_points(expand_zeros(12000, 2)), ValueError, "limit.*chunks"),
        (lambda: lattice_points(ROWS[0]), ValueError, "a must have shape"),
        (lambda: floored_log(ROWS, eps=-1), ValueError, "eps"),
    ],
)
def test_invalid_argument_raises(call, error, match):
    with pytest.raises(error, match=match):
        call()


def test_hook_that_changes_saved_gradient_dtype_raises(variant):
    log_cdf = (-torch.rand(3, 50, 8)).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda x: x):
        values = (
            chain_penalty(log_cdf, None),
            lattice_penalty(*log_cdf, torch.randint(50, (2, 50))),
        )
    for value in values:
        with pytest.raises(TypeError, match=r"saved_tensors_hooks.*float32.*got torch.bfloat16"):
            value.backward()
