"""The conversion of a float64 torch module to an ONNX graph that onnxruntime can run."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

OPSET_VERSION = 20  # the first with RegexFullMatch
ROW_AXIS = "rows"


def convert_module(module: nn.Module, x: Tensor, output_names: Sequence[str]) -> onnx.ModelProto:
    """Return ``module`` as an ONNX model with one input, ``x``, of any number of rows."""
    dynamic_shapes = ({0: torch.export.Dim(ROW_AXIS)},)
    traced = torch.export.export(module, (x,), dynamic_shapes=dynamic_shapes, strict=False).module()
    _fold_constants(traced, x)
    for node in traced.graph.nodes:
        node.target = _DECOMPOSITIONS.get(node.target, node.target)
    with _suppress_exporter_warnings():
        program = torch.onnx.export(
            fx.GraphModule(traced, traced.graph).eval(),
            (x,),
            input_names=["x"],
            output_names=output_names,
            opset_version=OPSET_VERSION,
            dynamic_shapes=dynamic_shapes,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


@contextlib.contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """They concern torch's own code, such as the absence of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _fold_constants(module: fx.GraphModule, x: Tensor) -> None:
    """Replace each tensor that does not depend on ``x`` with its value.

    Half of the graph derives constants from the weights, with operators that ONNX lacks.
    """
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    interpreter.run(x)
    graph = module.graph
    variable_nodes: set[fx.Node] = set()
    for node in list(graph.nodes):
        if node.op == "placeholder" or not variable_nodes.isdisjoint(node.all_input_nodes):
            variable_nodes.add(node)
        elif isinstance(value := interpreter.env[node], Tensor):
            name = f"constant_{node.name}"
            module.register_buffer(name, value.detach().clone())
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name))
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def _compute_asinh(x: Tensor) -> Tensor:
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


def _compute_sigmoid(x: Tensor) -> Tensor:
    return 1 / (1 + (-x).exp())


def _bucketize(values: Tensor, boundaries: Tensor, *, right: bool = False) -> Tensor:
    """Return ``torch.bucketize`` by an unrolled binary search."""
    count = boundaries.shape[0]
    depth = count.bit_length()
    padded = F.pad(boundaries, (1, 2**depth - count), value=torch.inf)
    flat = values.flatten()
    indices = torch.zeros_like(flat, dtype=torch.int64)
    for bit in reversed(range(depth)):
        candidates = indices + 2**bit
        boundary = padded.index_select(0, candidates)
        indices = torch.where(boundary <= flat if right else boundary < flat, candidates, indices)
    return indices.clamp_max(count).view(values.shape)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    return values.flatten().index_select(0, indices.flatten()).view(indices.shape)


_aten = torch.ops.aten
_DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    _aten.asinh.default: _compute_asinh,  # onnxruntime has it only in float32.
    _aten.sigmoid.default: _compute_sigmoid,  # onnxruntime's is 0 below -37.
    _aten.isinf.default: lambda x: x.abs() == torch.inf,  # The exporter's casts to float32.
    _aten.take.default: _take,  # torch 2.11 cannot export it.
    # ONNX has none of these.
    _aten.bucketize.Tensor: _bucketize,
    _aten.fmax.default: lambda a, b: a.where((a > b) | b.isnan(), b),
    _aten.fmin.default: lambda a, b: a.where((a < b) | b.isnan(), b),
}
