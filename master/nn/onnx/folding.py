"""Works out the ONNX nodes that take only constants, with onnx's reference evaluator."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from .schemas import newest_schema_of

# A few bytes can ask for any amount of memory, as with ConstantOfShape. So the results may come to
# a fixed size, and to more only in proportion to the weights that the file really holds.
_FREE_BYTES = 1 << 30
_BYTES_PER_STORED_BYTE = 64  # 4-bit weights may be unpacked, shifted and scaled
_MOST_SHAPE_ELEMENTS = 1024  # a larger input is not a shape, so inference needs only its type


class Folder:
    """Evaluates nodes until their results have used up its allowance of memory."""

    def __init__(self, opsets: dict[str, int], stored_bytes: int) -> None:
        self._opsets = opsets
        self._room = _FREE_BYTES + _BYTES_PER_STORED_BYTE * stored_bytes

    def evaluate(self, node: Any, schema: Any, arguments: Sequence[Any]) -> list[np.ndarray]:
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        self._room += _BYTES_PER_STORED_BYTE * sum(each.t.ByteSize() for each in node.attribute)
        given = {name: each for name, each in zip(node.input, arguments) if name}
        ends = ([helper.make_empty_tensor_value_info(x) for x in xs] for xs in (given, node.output))
        graph = helper.make_graph([node], "constants", *ends)  # a bare node gets the newest opset
        try:
            if (size := _predicted_bytes(node, schema, given)) > self._room:
                raise ValueError(f"they would take {size:,} bytes, which is too many")
            evaluator = ReferenceEvaluator(graph, opsets=self._opsets)
            results = [np.asarray(each) for each in evaluator.run(None, given)]
        except Exception as error:  # each of its operators has errors of its own
            raise ValueError(f"its constants cannot be worked out: {error}") from None
        self._room -= max(size, sum(each.nbytes for each in results))
        return results


def _predicted_bytes(node: Any, schema: Any, given: dict[str, np.ndarray]) -> int:
    """The size of the node's results, as far as ONNX's shape inference can tell."""
    from onnx import TypeProto, checker, helper, shape_inference
    from onnx.numpy_helper import from_array

    if not all(any(t.startswith("tensor") for t in formal.types) for formal in schema.inputs):
        return 0  # it takes a sequence, which is held as an array here

    def infer(version: Any, inputs: dict[str, np.ndarray]) -> Any:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in inputs.items()
        }
        small = {n: from_array(x) for n, x in inputs.items() if x.size <= _MOST_SHAPE_ELEMENTS}
        # Older releases of onnx also look up the empty name of an input that is left out.
        padded = defaultdict(TypeProto, types)
        return shape_inference.infer_node_outputs(version, node, padded, small)

    try:
        inferred = infer(schema, given)
    except (shape_inference.InferenceError, checker.ValidationError):
        # Inference refuses types that runtimes take: an integer Constant before opset 9, or int32
        # axes for Pad.
        widened = {n: x.astype(np.int64) if x.dtype == np.int32 else x for n, x in given.items()}
        inferred = infer(newest_schema_of(node), widened)
    return sum(
        math.prod(max(abs(dim.dim_value), 1) for dim in tensor.shape.dim)
        * helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize
        for tensor in (each.tensor_type for each in inferred.values())
        if tensor.elem_type
    )
