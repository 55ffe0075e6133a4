"""Reads an ONNX file, finds all that cannot run, and traces the rest into a graph."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import ClusterError
from ...plan.views import View
from ..graph.builder import Graph, Operand
from . import arithmetic, layers, moves  # noqa: F401  (they fill OPERATORS)
from .folding import Folder
from .proto import read_model
from .registry import OPERATORS
from .schemas import DEFAULT_DOMAINS, check_constants, damage_to, schema_of

_UNFOLDABLE = "Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", "SequenceMap"


class UnsupportedModelError(ClusterError, ValueError):
    """The model uses something that clspan cannot run, or its graph is not valid."""


class Signature(NamedTuple):
    """An input or output as the file declares it. None stands for what it leaves open."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape) if self.shape is not None else ''}"


class OnnxFile:
    """A checked ONNX model with its constants folded, which can be traced at any input size."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self._onnx = onnx = _import_onnx()
        model = read_model(self.name)
        graph = model.graph
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._opset = self._opsets[""] = max(self._opsets.get(d, 1) for d in DEFAULT_DOMAINS)
        self._refuse("is not a valid model", self._damage(model))
        self._constants = {each.name: self._array(each) for each in graph.initializer}
        self._stored_bytes = sum(each.nbytes for each in self._constants.values())
        self._problems: dict[str, None] = {}
        self.inputs = [self._signature(x) for x in graph.input if x.name not in self._constants]
        self.outputs = [self._signature(y) for y in graph.output]
        is_double = any(each.dtype == np.float64 for each in self.inputs)
        self.dtype = np.dtype(np.float64 if is_double else np.float32)
        # Copies, since a part of the model would keep all of it, with its weights, in memory.
        copies = [onnx.NodeProto.FromString(n.SerializeToString()) for n in self._vet(graph)]
        self._nodes = [(node, schema_of(node, self._opset)) for node in copies]
        self._refuse("uses what clspan does not support", self._problems)

    def trace(self, graph: Graph, inputs: Sequence[View]) -> list[Operand]:
        """Adds the model's operators to the graph, and returns its outputs."""
        values: dict[str, Any] = {**self._constants, "": None}
        values.update(zip((each.name for each in self.inputs), inputs))
        folder = Folder(self._opsets, self._stored_bytes)
        for node, schema in self._nodes:
            arguments = [values[name] for name in node.input]
            try:
                if any(isinstance(each, View) for each in arguments):
                    check_constants(schema, arguments)
                    settings = self._attributes(node), self._opset, len(node.output)
                    results = OPERATORS[node.op_type].apply(graph, arguments, *settings)
                else:
                    results = folder.evaluate(node, schema, arguments)
            except ValueError as error:
                raise ValueError(f"at {_title(node)}, {error}") from None
            values.update((name, each) for name, each in zip(node.output, results) if name)
        for name in (each.name for each in self.outputs):
            if not (isinstance(y := values[name], View) or np.can_cast(y.dtype, float)):
                raise ValueError(f"the output {name} holds {y.dtype}, not real numbers")
        return [values[each.name] for each in self.outputs]

    def _refuse(self, verdict: str, reasons: Iterable[str]) -> None:
        if listed := "".join(f"\n  {reason}" for reason in reasons):
            raise UnsupportedModelError(f"{self.name} {verdict}:{listed}")

    def _damage(self, model: Any) -> Iterator[str]:
        """Says how the graph breaks ONNX's own rules."""
        graph = model.graph
        versions = [each.version for each in model.opset_import if each.domain in DEFAULT_DOMAINS]
        is_needed = model.ir_version >= 3 and any(n.domain in DEFAULT_DOMAINS for n in graph.node)
        if is_needed and max(versions, default=0) < 1:
            yield "it does not say which opset it uses, and may be cut short"
        if not all(each.name for each in (*graph.input, *graph.output)):
            yield "one of its inputs or outputs has no name"
        stored = [each.name for each in graph.initializer]
        given = {each.name for each in graph.input}.difference(stored)
        names = Counter([*stored, *(each.name for each in graph.input if each.name in given)])
        for node in graph.node:
            names.update(filter(None, node.output))
            if schema := schema_of(node, self._opset):
                yield from (f"{_title(node)}: {each}" for each in damage_to(node, schema))
        yield from (f"{name} is defined {n} times" for name, n in names.items() if n > 1)

    def _array(self, tensor: Any) -> np.ndarray:
        try:
            return np.asarray(self._onnx.numpy_helper.to_array(tensor))
        except ValueError as error:
            place = f"the tensor {tensor.name} cannot be decoded"
            raise ValueError(f"{self.name} is damaged: {place}: {error}") from None

    def _signature(self, declared: Any) -> Signature:
        tensor = declared.type.tensor_type
        dtype = np.dtype(object)
        if tensor.elem_type in self._onnx.helper.get_all_tensor_dtypes():
            dtype = self._onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        if dtype.kind not in "biuf" or dtype.type.__module__ != "numpy":
            self._problems[f"{declared.name} is not a tensor of NumPy numbers"] = None
        lengths = tuple(each.dim_value if each.dim_value > 0 else None for each in tensor.shape.dim)
        return Signature(declared.name, lengths if tensor.HasField("shape") else None, dtype)

    def _vet(self, graph: Any) -> Iterator[Any]:
        """Folds the nodes that take only constants, notes problems, and gives the other nodes."""
        needed, nodes = {each.name for each in self.outputs}, []
        for node in reversed(graph.node):
            if not needed.isdisjoint(node.output):
                needed.update(filter(None, node.input))
                nodes.append(node)
        computed = {each.name for each in self.inputs}
        integers = {each.name for each in self.inputs if each.dtype.kind != "f"}
        defined = {"", *computed, *self._constants}
        folder = Folder(self._opsets, self._stored_bytes)
        if not computed:
            self._problems["a graph with no inputs"] = None
        for node in reversed(nodes):
            is_standard, schema = node.domain in DEFAULT_DOMAINS, schema_of(node, self._opset)
            kind = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
            problems = [f"its input {name} comes from nowhere" for name in {*node.input} - defined]
            defined.update(node.output)
            if not schema or kind.startswith(_UNFOLDABLE) or computed.intersection(node.input):
                if kind != "Shape":
                    computed.update(filter(None, node.output))
                problems += self._problems_of(kind, node, schema, computed, integers, needed)
            elif all(name in self._constants for name in node.input if name):
                try:
                    arguments = [self._constants[x] if x else None for x in node.input]
                    self._constants.update(
                        zip(node.output, folder.evaluate(node, schema, arguments))
                    )
                    continue
                except ValueError as error:
                    problems.append(str(error))
            self._problems.update((f"{kind}: {problem}", None) for problem in problems)
            yield node
        for name in integers.intersection(each.name for each in self.outputs):
            self._problems[f"the output {name} is computed in integers"] = None
        for name in {each.name for each in self.outputs} - defined:
            self._problems[f"the output {name} comes from nowhere"] = None

    def _problems_of(
        self,
        kind: str,
        node: Any,
        schema: Any,
        computed: set[str],
        integers: set[str],
        needed: set[str],
    ) -> Iterator[str]:
        """Says what of a node is not supported, and adds its integer outputs to `integers`."""
        if not (operator := OPERATORS.get(kind)) or not schema:
            yield "this operator"
            return
        unknown = [a.name for a in node.attribute if a.name not in schema.attributes]
        yield from (f"the attribute {name}" for name in unknown)
        yield from operator.problems_with(self._attributes(node, unknown))
        for number, name in filter(lambda pair: pair[1], enumerate(node.input)):
            if name in computed and number in operator.constant_inputs:
                yield f"an input {operator.input_name(number)} that is not a constant"
            elif name in self._constants and number in operator.constant_inputs:
                yield from operator.problems_with_input(number, self._constants[name])
        if not operator.has_several_outputs and not needed.isdisjoint(node.output[1:]):
            yield "outputs after the first"
        if kind not in ("Cast", "Shape") and not integers.isdisjoint(node.input):
            if operator.only_moves:
                integers.update(node.output)
            else:
                yield "integer inputs"

    def _attributes(self, node: Any, left_out: Collection[str] = ()) -> dict[str, Any]:
        value_of = self._onnx.helper.get_attribute_value
        values = {a.name: value_of(a) for a in node.attribute if a.name not in left_out}
        return {k: v.decode(errors="replace") if type(v) is bytes else v for k, v in values.items()}


def _title(node: Any) -> str:
    return f"{node.op_type} {node.name or next(filter(None, node.output), '')}".strip()


def _import_onnx() -> Any:
    try:
        import onnx
    except ImportError:
        raise ImportError("load_onnx needs the onnx package: pip install 'clspan[onnx]'") from None
    return onnx
