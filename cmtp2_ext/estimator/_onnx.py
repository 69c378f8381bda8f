"""The export of a fitted estimator, with its column encoding, to one ONNX file."""

import copy
import json
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from cmtp2_ext._data.encoding import MAX_NUMBER
from cmtp2_ext._data.features import FeatureEncoder
from cmtp2_ext.estimator._onnx_graph import ROW_AXIS, convert_module
from cmtp2_ext.estimator._onnx_inputs import InputGraph

ML_OPSET_VERSION = 4  # the first whose LabelEncoder takes float64
EXAMPLE_ROW_COUNT = 7  # torch.export would specialize a size of 0 or 1.

# From the network and its output, ``[N, O]``, to named outputs, ``[N]`` or ``[N, K]``.
ComputeOutputs = Callable[[Any, Tensor], dict[str, Tensor]]


class _Predictor(nn.Module):
    """From unscaled numbers and codes, ``[N, d]``, to the outputs, which are NaN for an inf."""

    def __init__(self, encoder: FeatureEncoder, network: Any, compute: ComputeOutputs) -> None:
        super().__init__()
        self.network, self.compute = copy.deepcopy(network), compute
        fields = [(c.centre, c.unit, c.tolerance, c.kinds == []) for c in encoder.columns]
        self.fields = torch.tensor(fields, dtype=torch.float64).T

    def forward(self, values: Tensor) -> dict[str, Tensor]:
        # This is ColumnEncoder.encode. A code has centre 0 and unit 1, so it is unchanged.
        centres, units, tolerances, is_ignored = self.fields.unbind()
        values = values.masked_fill(is_ignored > 0, math.nan)
        is_infinite, offsets = values.isinf(), values - centres
        offsets = offsets.masked_fill((offsets.abs() <= tolerances) | is_infinite, 0.0)
        x = (offsets / units).clamp(-MAX_NUMBER, MAX_NUMBER).where(~values.isnan(), values)
        is_invalid = is_infinite.any(1)
        outputs = self.compute(self.network, self.network.output(x))
        return {
            name: output.masked_fill(is_invalid.view(-1, *[1] * (output.dim() - 1)), math.nan)
            for name, output in outputs.items()
        }


def export_estimator(
    path: str | os.PathLike[str],
    encoder: FeatureEncoder,
    network: Any,
    compute_outputs: ComputeOutputs,
    metadata: Mapping[str, Any],
) -> None:
    """Write the model to ``path``, with each entry of ``metadata`` as JSON."""
    path = Path(path)
    if not path.parent.is_dir():  # before the export, which takes seconds
        raise FileNotFoundError(f"path is {str(path)!r}, but its directory does not exist")
    predictor = _Predictor(encoder, network, compute_outputs).eval()
    x = torch.zeros(EXAMPLE_ROW_COUNT, len(encoder.columns), dtype=torch.float64)
    examples = predictor(x)
    model = convert_module(predictor, x, [f"output_{name}" for name in examples])

    # A column can have any name, so the other values' names must avoid them.
    column_names, prefix = [str(name) for name in encoder.names or ()], "_"
    while any(name.startswith(prefix) for name in column_names):
        prefix += "_"
    body, head = onnx.compose.add_prefix_graph(model.graph, prefix), InputGraph(encoder, prefix)
    nodes = [*head.nodes, onnx.helper.make_node("Identity", [head.output], [body.input[0].name])]
    nodes += body.node
    outputs = []
    for source, (name, example) in zip(body.output, examples.items(), strict=True):
        while name in column_names:
            name += "_"
        nodes.append(onnx.helper.make_node("Identity", [source.name], [name]))
        shape = ROW_AXIS, *example.shape[1:]
        outputs.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, shape))
    for node in nodes:  # The exporter's stack traces hold paths of this machine.
        node.ClearField("metadata_props")
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "estimator", head.inputs, outputs, body.initializer)
    )
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", ML_OPSET_VERSION))
    properties = {key: json.dumps(value, default=str) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, properties)
    path.write_bytes(model.SerializeToString())
