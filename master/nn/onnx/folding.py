"""Works out the ONNX nodes that take only constants, with onnx's reference evaluator."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...plan.caching import cached
from ..graph.builder import MOST_ELEMENTS, is_expansion
from .schemas import newest_schema_of

# A few bytes can ask for any amount of memory, as with ConstantOfShape. So the results may come to
# a fixed size, and to more only in proportion to the weights that the file really holds.
_FREE_BYTES = 1 << 30
_BYTES_PER_STORED_BYTE = 64  # 4-bit weights may be unpacked, shifted and scaled
_MOST_SHAPE_ELEMENTS = 1024  # a larger input is not a shape, so inference needs only its type
_RESULTS_KEPT = 4096
_OLDEST_EVALUATED = {"DequantizeLinear": 19}  # the evaluator lacks earlier versions, which agree

Memo = dict[Hashable, Any]


class Folder:
    """Evaluates nodes until their results have used up its allowance of memory."""

    def __init__(self, opsets: dict[str, int], stored_bytes: int, memo: Memo) -> None:
        """Folders may share a `memo`, since all layers and traces work out the same shapes."""
        self._opsets, self._memo = opsets, memo
        self._room = _FREE_BYTES + _BYTES_PER_STORED_BYTE * stored_bytes

    def evaluate(
        self, node: Any, schema: Any, arguments: Sequence[Any], may_decline: bool
    ) -> list[np.ndarray] | None:
        """Returns the node's results. If it `may_decline`, it does so for a large expansion."""
        attribute_bytes = sum(each.ByteSize() for each in node.attribute)
        self._room += _BYTES_PER_STORED_BYTE * attribute_bytes
        given = {name: each for name, each in zip(node.input, arguments) if name}
        key, size = None, attribute_bytes + sum(each.size for each in given.values())
        if size <= _MOST_SHAPE_ELEMENTS and not any(x.dtype.hasobject for x in given.values()):
            contents = [x if x is None else (x.dtype, x.shape, x.tobytes()) for x in arguments]
            settings = (each.SerializeToString() for each in node.attribute)
            key = node.domain, node.op_type, len(node.output), *contents, *settings
        if key in self._memo:
            return list(self._memo[key])
        try:
            elements, size = _predicted_size(node, schema, given)
            stored = sum(_stored_elements(each) for each in given.values())
            if may_decline and is_expansion(elements, stored) and elements <= MOST_ELEMENTS:
                return None
            if size > self._room:
                raise ValueError(f"they would take {size:,} bytes, which is too many")
            results = self._evaluated(node, given)
        except Exception as error:  # each of its operators has errors of its own
            raise ValueError(f"its constants cannot be worked out: {error}") from None
        self._room -= max(size, sum(each.nbytes for each in results))
        if key and sum(each.size for each in results) <= _MOST_SHAPE_ELEMENTS:
            cached(self._memo, key, _RESULTS_KEPT, lambda: results)
        return results

    def _evaluated(self, node: Any, given: dict[str, np.ndarray]) -> list[np.ndarray]:
        from onnx import helper
        from onnx.reference import ReferenceEvaluator

        ends = ([helper.make_empty_tensor_value_info(x) for x in xs] for xs in (given, node.output))
        graph = helper.make_graph([node], "constants", *ends)  # a bare node gets the newest opset
        opsets = {**self._opsets, "": max(self._opsets[""], _OLDEST_EVALUATED.get(node.op_type, 1))}
        return [np.asarray(each) for each in ReferenceEvaluator(graph, opsets).run(None, given)]


def _stored_elements(array: np.ndarray) -> int:
    return math.prod(length for length, stride in zip(array.shape, array.strides) if stride)


def _predicted_size(node: Any, schema: Any, given: dict[str, np.ndarray]) -> tuple[int, int]:
    """The elements and bytes of the node's results, as far as ONNX's shape inference can tell."""
    from onnx import TypeProto, checker, helper, shape_inference
    from onnx.numpy_helper import from_array

    if not all(any(t.startswith("tensor") for t in formal.types) for formal in schema.inputs):
        return 0, 0  # it takes a sequence, which is held as an array here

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
    tensors = [each.tensor_type for each in inferred.values() if each.tensor_type.elem_type]
    counts = [math.prod(max(abs(dim.dim_value), 1) for dim in each.shape.dim) for each in tensors]
    sizes = (helper.tensor_dtype_to_np_dtype(each.elem_type).itemsize for each in tensors)
    return sum(counts), sum(count * size for count, size in zip(counts, sizes))
