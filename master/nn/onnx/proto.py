"""Parses an ONNX file into a model that has all its weights, and no functions of its own."""

from __future__ import annotations

import graphlib
import math
from collections.abc import Iterator
from typing import Any

from ..graph.builder import MOST_AXES
from .external import ExternalData
from .schemas import DEFAULT_DOMAINS

EXPANDED = "Attention", "RotaryEmbedding"
_OWN_DOMAIN = "clspan"
_MOST_INLINED_NODES = 1_000_000  # functions that each call the next twice double at every level
_MOST_ELEMENTS_PER_BYTE = 4  # of the 2-bit types
_MOST_INFERRED_ELEMENTS = 1024


def read_model(name: str) -> Any:
    """Returns the file's `ModelProto`. Raises ValueError if the file is damaged."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load(name, format="protobuf", load_external_data=False)
    except (DecodeError, UnicodeDecodeError):
        raise ValueError(f"{name} is not an ONNX model, or is cut short") from None
    if not model.graph.output:
        raise ValueError(f"{name} is not an ONNX model: it has no outputs")
    for message in _messages(model):
        _mend_text(message)
    if model.functions:
        try:
            model = _inlined(model)
        except (ValueError, RuntimeError, onnx.checker.ValidationError) as error:
            raise ValueError(f"cannot expand the functions of {name}: {error}") from None
    external = ExternalData(name)
    for tensor in (each for each in _messages(model) if isinstance(each, onnx.TensorProto)):
        place = f"the tensor {tensor.name}" if tensor.name else "a tensor"
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            try:
                external.load(tensor)
            except (ValueError, OSError) as error:
                cause = f"for {place}, {error}"
                raise ValueError(f"cannot read the external weights of {name}: {cause}") from None
        if problem := _problem_of_tensor(tensor):
            raise ValueError(f"{name} is damaged: {place} {problem}")
    return _with_definitions(name, model)


def _with_definitions(name: str, model: Any) -> Any:
    """Replaces the operators of EXPANDED with the simpler ones by which ONNX defines them."""
    from onnx import TypeProto, checker, defs, helper, shape_inference

    nodes = [x for x in model.graph.node if x.op_type in EXPANDED and x.domain in DEFAULT_DOMAINS]
    if not nodes:
        return model
    opset = max((x.version for x in model.opset_import if x.domain in DEFAULT_DOMAINS), default=0)
    graph = model.graph
    types = {x.name: x.type for x in (*graph.input, *inferred_values(model).values())}
    types.update(
        (x.name, helper.make_tensor_type_proto(x.data_type, x.dims)) for x in graph.initializer
    )
    types.update((x.name, x.type) for x in graph.output)
    try:
        for number, node in enumerate(nodes):
            schema = defs.get_schema(node.op_type, opset)
            given = [types.get(each, TypeProto()).SerializeToString() for each in node.input]
            function = model.functions.add()
            function.ParseFromString(
                schema.get_context_dependent_function(node.SerializeToString(), given)
            )
            if not function.node:
                raise ValueError(
                    f"the inputs or attributes of {node.name or node.op_type} do not suit it"
                )
            node.domain = function.domain = _OWN_DOMAIN
            node.op_type = function.name = f"{node.op_type}{number}"
            del function.opset_import[:]
            function.opset_import.append(helper.make_opsetid("", opset))
        model.opset_import.append(helper.make_opsetid(_OWN_DOMAIN, 1))
        return _inlined(model)
    except (
        ValueError,
        RuntimeError,
        defs.SchemaError,
        checker.ValidationError,
        shape_inference.InferenceError,
    ) as error:
        raise ValueError(f"cannot expand the attention layers of {name}: {error}") from None


def inferred_values(model: Any) -> dict[str, Any]:
    """Declares the values within a model, as far as ONNX can infer their types and shapes."""
    from onnx import checker, helper, shape_inference

    graph = model.graph
    # Large weights only need their shapes, and would be copied twice over.
    small = [each for each in graph.initializer if math.prod(each.dims) <= _MOST_INFERRED_ELEMENTS]
    given = {each.name for each in (*graph.input, *small)}
    large = (each for each in graph.initializer if each.name not in given)
    inputs = [
        *graph.input,
        *(helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in large),
    ]
    bare = helper.make_graph(
        graph.node, "bare", inputs, graph.output, small, None, graph.value_info
    )
    try:
        copy = helper.make_model(
            bare, opset_imports=model.opset_import, ir_version=model.ir_version
        )
        graph = shape_inference.infer_shapes(copy, data_prop=True).graph
    except (shape_inference.InferenceError, checker.ValidationError) as error:
        raise ValueError(f"the types of its values cannot be worked out: {error}") from None
    return {each.name: each for each in graph.value_info if each.type.WhichOneof("value")}


def _messages(root: Any) -> Iterator[Any]:
    """Yields a protobuf message and all those inside it."""
    waiting = [root]
    while waiting:
        message = waiting.pop()
        yield message
        for field in message.DESCRIPTOR.fields:
            if field.message_type:
                value = getattr(message, field.name)
                if not hasattr(value, "DESCRIPTOR"):
                    waiting += value
                elif message.HasField(field.name):
                    waiting.append(value)


def _mend_text(message: Any) -> None:
    """Escapes text that is not UTF-8, which protobuf would hand over as bytes."""

    def escaped(text: str | bytes) -> str:
        return text if isinstance(text, str) else text.decode(errors="backslashreplace")

    for field in message.DESCRIPTOR.fields:
        if field.type == field.TYPE_STRING:
            value = getattr(message, field.name)
            if isinstance(value, bytes):
                setattr(message, field.name, escaped(value))
            elif not isinstance(value, str) and bytes in map(type, value):
                value[:] = list(map(escaped, value))


def _inlined(model: Any) -> Any:
    """Expands the model's own functions where they are called."""
    import onnx
    from onnx.inliner import inline_local_functions

    def calls(body: Any) -> list[tuple[str, str, str]]:
        nodes = (each for each in _messages(body) if isinstance(each, onnx.NodeProto))
        return [_function_key(node, node.op_type) for node in nodes]

    # The inliner has no limit on what it makes, and older ones crash on recursion.
    bodies = {_function_key(each, each.name): calls(each) for each in model.functions}
    if len(bodies) < len(model.functions):
        raise ValueError("two have the same name")
    sizes: dict[tuple[str, str, str], int] = {}
    try:
        for key in graphlib.TopologicalSorter(bodies).static_order():
            sizes[key] = 1 + sum(sizes[each] for each in bodies.get(key, ()))
    except graphlib.CycleError as error:
        raise ValueError(f"{error.args[1][0][1]} calls itself") from None
    if sum(sizes.get(each, 0) for each in calls(model.graph)) > _MOST_INLINED_NODES:
        raise ValueError(f"they come to more than {_MOST_INLINED_NODES:,} nodes")
    return inline_local_functions(model)


def _function_key(message: Any, name: str) -> tuple[str, str, str]:
    domain = "" if message.domain == "ai.onnx" else message.domain
    return domain, name, getattr(message, "overload", "")


def _problem_of_tensor(tensor: Any) -> str | None:
    """Finds damage on which onnx's decoding would fail obscurely, or trust a wrong shape."""
    from onnx import helper

    if tensor.data_type not in helper.get_all_tensor_dtypes():
        return f"has the unknown element type {tensor.data_type}"
    shape = list(tensor.dims)
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        return f"has the impossible shape {shape!r:.80}"
    stored = len(tensor.raw_data) or len(
        getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type))
    )
    if math.prod(shape) > _MOST_ELEMENTS_PER_BYTE * stored:
        return f"has too little data for its shape, {shape}"
    return None
