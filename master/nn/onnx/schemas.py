"""Checks ONNX nodes against the operator schemas of the onnx package."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

DEFAULT_DOMAINS = "", "ai.onnx"
_ANY_INPUT = SimpleNamespace(name="of constants", types=["float"])
_OTHER_FIELDS = "name", "type", "doc_string"  # of an attribute, beside its value
# The field that holds an attribute's value, where it is not named as the type.
_VALUE_FIELDS = dict(FLOAT="f", INT="i", STRING="s", TENSOR="t", GRAPH="g", TYPE_PROTO="tp")  # noqa: C408


def kind_of(node: Any) -> str:
    """The name of a node's or a schema's operator, after its domain if that is not ONNX's own."""
    name: str = node.op_type if hasattr(node, "op_type") else node.name
    return name if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{name}"


def schema_of(node: Any, opset: int) -> Any:
    """The version of the node's operator that it was written for, or None if there is none.

    That is the file's opset, unless the node has an attribute or an input that only another
    version knows, as converters often leave behind.
    """
    versions = _versions().get(kind_of(node), [])
    ranked = sorted(versions, key=lambda s: (s.since_version > opset, abs(s.since_version - opset)))
    names = {attribute.name for attribute in node.attribute}
    fitting = (s for s in ranked if len(node.input) <= s.max_input and names <= s.attributes.keys())
    return next(fitting, ranked[0] if ranked else None)


def newest_schema_of(node: Any) -> Any:
    """The latest version that knows the node's attributes. Later versions allow more types."""
    return schema_of(node, sys.maxsize)


def damage_to(node: Any, schema: Any) -> Iterator[str]:
    """Says how the node breaks its schema. Unknown attributes may only be new, so they pass."""
    yield from _damage_to_values("input", node.input, schema.inputs, schema.max_input)
    yield from _damage_to_values("output", node.output, schema.outputs, schema.max_output)
    known, given = schema.attributes, [attribute.name for attribute in node.attribute]
    for name, formal in known.items():
        if formal.required and name not in given:
            yield f"its attribute {name} is missing"
        elif given.count(name) > 1:
            yield f"its attribute {name} is given twice"
    for attribute in node.attribute:
        if formal := known.get(attribute.name):
            kind = attribute.AttributeType.Name(attribute.type)
            fields = {field.name for field, _ in attribute.ListFields()}.difference(_OTHER_FIELDS)
            if kind != formal.type.name and (kind, formal.type.name) != ("INT", "FLOAT"):
                yield f"its attribute {attribute.name} is {kind}, and should be {formal.type.name}"
            elif not fields <= {_VALUE_FIELDS.get(kind, kind.lower())}:
                yield f"its attribute {attribute.name} does not hold the {kind} that it should"


def check_constants(schema: Any, arguments: Sequence[Any]) -> None:
    """Raises ValueError unless the arrays are real numbers, and integers where only those will do.

    Their widths do not matter, since every constant is converted.
    """
    formals = schema.inputs if schema else [_ANY_INPUT]
    for number, value in enumerate(arguments):
        if isinstance(value, np.ndarray):
            formal = formals[min(number, len(formals) - 1)]
            is_integer = all("int" in each for each in formal.types)
            if not np.can_cast(value.dtype, np.int64 if is_integer else np.float64, "same_kind"):
                wanted = "integers" if is_integer else "real numbers"
                raise ValueError(f"its input {formal.name} holds {value.dtype}, not {wanted}")


def _damage_to_values(
    kind: str, names: Sequence[str], formals: Sequence[Any], most: int
) -> Iterator[str]:
    if len(names) > most:
        yield f"it has {len(names)} {kind}s, and the most is {most}"
    for number, formal in enumerate(formals):
        # A variadic parameter comes last, and takes all the names that are left.
        is_variadic = formal.option.name == "Variadic"
        own = names[number:] if is_variadic else names[number : number + 1]
        is_named = all(own) or (is_variadic and kind == "output")  # as Split's unwanted parts
        if formal.option.name != "Optional" and (len(own) < formal.min_arity or not is_named):
            yield f"its {kind} {formal.name} is missing"


@functools.cache
def _versions() -> dict[str, list[Any]]:
    import onnx

    found: dict[str, list[Any]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        found.setdefault(kind_of(schema), []).append(schema)
    return found
