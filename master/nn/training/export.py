"""Writes a trained chain as an ONNX model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...plan.views import Shape
from .chain import Chain
from .files import FilePath, write_atomically
from .layers import Dense, Flatten, Layer, Residual

_OPSET, _IR_VERSION = 13, 7  # old enough for any runtime in use


def export(
    path: FilePath, chain: Chain, weights: np.ndarray, last: str, notes: dict[str, str]
) -> None:
    """Writes the file.

    `last` is the operator that turns the last layer's results into the outputs.
    """
    from onnx import TensorProto, helper, numpy_helper

    tensors, nodes, value = chain.tensors(weights), [], "input"

    def add(operator: str, name: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, [value, *inputs], [name], name, **attributes))
        return name

    def add_layers(layers: Sequence[Layer], prefix: str, shape: Shape) -> None:
        nonlocal value
        for number, layer in enumerate(layers):
            name, (operator, attributes) = f"{prefix}{number}", layer._onnx()
            if isinstance(layer, (Dense, Flatten)) and len(shape) != 1:
                value = add("Flatten", f"{name}.flat")
            if isinstance(layer, Residual):
                given = value
                add_layers(layer.layers, f"{name}.", shape)
                value = add("Add", name, given)
            elif operator != "Identity":
                own = [f"{name}.{each}" for each in traced[name].tensors]
                value = add(operator, name, *own, **attributes)
            shape = traced[name].shape

    traced = {each.name: each for each in chain.traced}
    add_layers(chain.layers, "", chain.input_shape)
    add(last, "output")
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["samples", *shape])]
        for name, shape in (("input", chain.input_shape), ("output", chain.output_shape))
    ]
    constants = [numpy_helper.from_array(x.astype(np.float32), name) for name, x in tensors.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "network", *ends, constants),
        producer_name="clspan",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET)],
    )
    helper.set_model_props(model, notes)
    write_atomically(path, model.SerializeToString())
