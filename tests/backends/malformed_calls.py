"""Calls every C++ binding with malformed arguments. test_bindings.py runs it in a subprocess.

Valid calls are recorded from the public API and then mutated. Each call is logged before it is
made, so the log's last line names the cause of a crash.
"""

import importlib
import math
import random
import warnings

import torch
from helpers.kernel_calls import spy_on_bindings
from torch import distributions as td
from torch import nn
from torch.utils import _pytree as pytree

import cmtp2_ext
from cmtp2_ext import metrics
from cmtp2_ext.backends.cpp import extension
from cmtp2_ext.estimator import MonotoneRegressor

ARGUMENT_ERRORS = TypeError, ValueError, IndexError
RANDOM_CALL_COUNT = 150  # for each valid call


def record_valid_calls():
    """Return (binding name, arguments) for calls that reach every binding."""

    def create_log_cdf(*shape):
        return (-torch.rand(shape)).requires_grad_()

    with spy_on_bindings() as spy:
        penalties = cmtp2_ext.chain_penalty(
            create_log_cdf(3, 37, 5), torch.rand(3, 37), reduction="none"
        )
        penalties.sum().backward()
        cmtp2_ext.chain_penalty(create_log_cdf(300, 4).double(), torch.randint(9, (300,)))
        cmtp2_ext.chain_penalty(create_log_cdf(3, 7, 2, 4), None, grid_dims=2)
        pairs = torch.randint(6, (2, 19))
        cmtp2_ext.lattice_penalty(*(create_log_cdf(n, 5) for n in (6, 19, 19)), pairs).backward()
        cmtp2_ext.lattice_penalty(*(create_log_cdf(n, 3, 4) for n in (5, 10, 10)))
        cmtp2_ext.log_cumulative_softmax(create_log_cdf(35, 6)).sum().backward()
        head = cmtp2_ext.CumulativeSoftmaxHead([0.0, 1, 2, 3])
        distribution = head.distribution(torch.randn(35, 5))
        metrics.quantiles(distribution, [0.1, 0.5, 0.9])
        metrics.crps(distribution, torch.randn(35))
        loss = cmtp2_ext.AxisTP2Loss([1, -1, 0], anchors=4, values=6, span={0: (-9, 9)})
        loss(nn.Sequential(nn.Linear(3, 5), head), torch.randn(21, 3).round())
        cmtp2_ext.NormalHead([0.0, 1, 2])(create_log_cdf(7, 2))
        cmtp2_ext.log_cdf_of(td.Gamma(1 - create_log_cdf(7), 1.0), [0.5, 1.0, 2.0])
        cmtp2_ext.diagnose(create_log_cdf(3, 9, 5).detach(), torch.rand(3, 9))
        MonotoneRegressor([1, 0], steps=1, width=5).fit(torch.randn(9, 2), torch.randn(9))
        spy.order_and_count_deltas_float32([3.0, 1.0, 2.0], [0.0, 0.0, 1.0])
        spy.order_and_count_deltas_float64([3.0, 1.0, 2.0], [0.0, 0.0, 1.0])
    return [(name, args) for name, args, _ in spy.method_calls]


def free_storage(tensor):
    view = tensor.new_empty(tensor.numel() + 16)[16:].view(tensor.shape)
    view.untyped_storage().resize_(0)  # as FSDP does
    return view


def misalign_tensor(tensor):
    memory = bytearray(tensor.numel() * tensor.itemsize + 1)
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


# No binding may accept any of these in place of any tensor.
INVALID_TENSORS = {
    "list": lambda x: x.tolist(),
    "NumPy array": lambda x: x.numpy(),
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "nested": lambda x: torch.nested.nested_tensor([x.flatten()]),
    "bool": lambda x: x.bool(),
    "uint8": lambda x: x.to(torch.uint8),
    "complex": lambda x: x.to(torch.complex64),
    "freed storage": free_storage,
    "2**62 entries": lambda x: x.new_zeros(()).expand(2**31, 2**31),
    "2**61 empty rows": lambda x: x.new_empty(2**61, 0),
}

# Whether one of these is valid depends on the argument.
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.int8, torch.int16, torch.int32, torch.int64]
POSSIBLY_VALID_TENSORS = {
    **{str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in DTYPES},
    "None": lambda x: None,
    "scalar": lambda x: x.new_zeros(()),
    "flattened": lambda x: x.flatten(),
    "extra axis": lambda x: x[None],
    "no rows": lambda x: torch.atleast_1d(x)[:0].clone(),
    "one row fewer": lambda x: torch.atleast_1d(x)[1:].clone(),
    "one column fewer": lambda x: torch.atleast_1d(x)[..., 1:].clone(),
    "transposed": lambda x: x.transpose(0, -1).contiguous(),
    "column-major": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "expanded": lambda x: x.new_zeros(()).expand(x.shape),
    "misaligned": misalign_tensor,
}
INTEGERS = [-(2**63), -1, 0, 1, 2, 64, 2**31, 2**63 - 1]
FLOATS = [math.nan, math.inf, -math.inf, 3e38, -3e38, 0.0, -1.0]


def mutate_argument(leaves, generator):
    """Replace one leaf, and return a description of the change."""
    index = generator.randrange(len(leaves))
    leaf, action = leaves[index], generator.random()
    if isinstance(leaf, bool):
        leaves[index] = not leaf
    elif isinstance(leaf, int | float):
        leaves[index] = generator.choice(INTEGERS if isinstance(leaf, int) else FLOATS)
    elif not isinstance(leaf, torch.Tensor) or action < 0.15:  # an alias of another argument
        leaves[index] = generator.choice(leaves)
    elif action < 0.6:
        value = generator.choice(FLOATS if leaf.is_floating_point() else INTEGERS)
        values = torch.tensor(value).to(leaf.dtype)
        leaves[index] = leaf.where(torch.rand(leaf.shape) < generator.random(), values)
        return f"entries of leaf {index} = {value}"
    elif leaf.numel():
        name = generator.choice(list(POSSIBLY_VALID_TENSORS))
        leaves[index] = POSSIBLY_VALID_TENSORS[name](leaf)
        return f"leaf {index} {name}"
    return f"leaf {index} = {getattr(leaves[index], 'shape', leaves[index])}"


def resize_axes(leaves, old_size, new_size):
    """Change one size everywhere, which often gives a consistent but degenerate call."""
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            slices = tuple(slice(new_size if size == old_size else None) for size in leaf.shape)
            leaves[index] = leaf[slices].clone()
        elif type(leaf) is int and leaf == old_size:
            leaves[index] = new_size


def generate_mutations(valid_leaves, generator):
    """Yield (description, leaves, whether the call must raise)."""

    def copy_leaves():
        return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in valid_leaves]

    tensors = {i: x for i, x in enumerate(valid_leaves) if isinstance(x, torch.Tensor)}
    for index in tensors:
        for name, mutate in (INVALID_TENSORS | POSSIBLY_VALID_TENSORS).items():
            leaves = copy_leaves()
            leaves[index] = mutate(leaves[index])
            yield f"leaf {index} {name}", leaves, name in INVALID_TENSORS
    for old_size in sorted({size for x in tensors.values() for size in x.shape}):
        for new_size in (0, 1):
            resize_axes(leaves := copy_leaves(), old_size, new_size)
            yield f"size {old_size} = {new_size}", leaves, False
    for _ in range(RANDOM_CALL_COUNT):
        leaves = copy_leaves()
        changes = [mutate_argument(leaves, generator) for _ in range(generator.randint(1, 3))]
        yield ", ".join(changes), leaves, False


def call_every_binding(variants):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    generator = random.Random(0)
    modules = [importlib.import_module(f"cmtp2_ext.backends._{name}") for name in variants]
    calls = record_valid_calls()
    binding_names = {name for name in dir(extension.native) if not name.startswith("_")}
    assert {name for name, _ in calls} == binding_names
    for name, args in calls:
        valid_leaves, structure = pytree.tree_flatten(args)
        for description, leaves, must_raise in generate_mutations(valid_leaves, generator):
            print(name, description, flush=True)
            for module in modules:
                try:
                    getattr(module, name)(*pytree.tree_unflatten(leaves, structure))
                except ARGUMENT_ERRORS:
                    continue
                except (RuntimeError, AttributeError):  # pybind11 cannot read a scalar field
                    assert not must_raise
                    continue
                assert not must_raise, "the binding accepted it"
