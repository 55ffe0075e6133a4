"""Finds all that cannot run in an ONNX graph, and says so in words that its author knows."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from . import arithmetic, indexing, layers, moves, quantized, reductions, resize, tabular  # noqa: F401
from .registry import OPERATORS  # which those fill
from .schemas import kind_of

SHAPE_READERS = "Shape", "Size"  # their results are constants, once the inputs' shapes are known
_UNFOLDABLE = "Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", "SequenceMap"
_KNOWN_AS = {
    **dict.fromkeys(("LSTM", "GRU", "RNN"), "a recurrent layer"),
    **dict.fromkeys(("If", "Loop", "Scan"), "control flow"),
    **dict.fromkeys(("NonZero", "Compress", "Unique"), "whose result's size depends on the data"),
    "NonMaxSuppression": "non-maximum suppression; ask for the boxes before it with outputs=",
    "ai.onnx.ml.ZipMap": "which makes dictionaries; ask for its input, {!r}, with outputs=",
}


def is_foldable(node: Any, schema: Any) -> bool:
    return bool(schema) and not kind_of(node).startswith(_UNFOLDABLE)


def attributes_of(node: Any, left_out: Collection[str] = ()) -> dict[str, Any]:
    from onnx import TensorProto, helper, numpy_helper

    def plain(value: Any) -> Any:
        if isinstance(value, TensorProto):
            return numpy_helper.to_array(value)
        return value.decode(errors="replace") if type(value) is bytes else value

    given = (each for each in node.attribute if each.name not in left_out)
    return {each.name: plain(helper.get_attribute_value(each)) for each in given}


def problems_of(node: Any, schema: Any, needed: Collection[str]) -> Iterator[str]:
    """Says what of a node's operator, attributes and needed outputs is not supported."""
    if not (operator := OPERATORS.get(kind := kind_of(node))):
        known_as = _KNOWN_AS.get(kind, "").format(*node.input, "")
        yield f"this operator, {known_as}" if known_as else "this operator"
        return
    unknown = [a.name for a in node.attribute if schema and a.name not in schema.attributes]
    yield from (f"the attribute {name}" for name in unknown)
    yield from operator.problems_with(attributes_of(node, unknown))
    if not operator.has_several_outputs and any(name in needed for name in node.output[1:]):
        yield "outputs after the first"


def problems_of_inputs(
    node: Any, constants: dict[str, np.ndarray], computed: Collection[str]
) -> Iterator[str]:
    """Says what is not supported of the inputs that a node needs as constants."""
    for number, name in constant_inputs(node):
        operator = OPERATORS[kind_of(node)]
        if name in computed:
            what = operator.input_name(number)
            yield f"its input {what} is computed from the data, and clspan needs it beforehand"
        elif name in constants:
            yield from operator.problems_with({operator.input_name(number): constants[name]})


def constant_inputs(node: Any) -> list[tuple[int, str]]:
    """The inputs that decide what a node does, such as shapes and axes, with their numbers."""
    numbers = operator.constant_inputs if (operator := OPERATORS.get(kind_of(node))) else ()
    return [(number, name) for number, name in enumerate(node.input) if name and number in numbers]


def layer_of(node: Any) -> str:
    """The layer that a node came from, as its exporter noted it, or else the node's own name."""
    notes = {each.key: each.value for each in getattr(node, "metadata_props", ())}
    with contextlib.suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError):
        # PyTorch lists the modules from the outermost, and then the call.
        if module := str(ast.literal_eval(notes["pkg.torch.onnx.name_scopes"][:4096])[-2]):
            return module
    name: str = node.name or next(filter(None, node.output), "")
    modules = name.split("/")[1:-1] if name.startswith("/") else []  # as its older exporter does
    # A module in a list has the list's name in its own: /layers/layers.0/.
    kept = (a for a, b in zip(modules, [*modules[1:], ""]) if not b.startswith(f"{a}."))
    return ".".join(kept) or name


def listed(problems: Sequence[tuple[Any, str]]) -> Iterator[str]:
    """Gives a line for each different problem of an operator, with the first layer that has it."""
    layers_of: dict[str, list[str]] = {}
    for node, problem in problems:
        layers_of.setdefault(f"{kind_of(node)}: {problem}", []).append(layer_of(node))
    for line, (first, *others) in layers_of.items():
        yield f"{line} (in the layer {first}{f' and {len(others)} more' * bool(others)})"
