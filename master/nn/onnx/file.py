"""Reads an ONNX file, finds all that cannot run, and traces the rest into a graph."""

from __future__ import annotations

import difflib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import ClusterError
from ...plan.views import View
from ..graph.builder import Graph, Operand
from ..graph.values import owner
from . import vetting
from .arithmetic import numpy_type, type_name
from .folding import Folder, Memo
from .proto import inferred_values, read_model
from .registry import OPERATORS
from .schemas import DEFAULT_DOMAINS, check_constants, damage_to, kind_of, schema_of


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

    def __init__(self, path: str | os.PathLike[str], outputs: Sequence[str] | None = None) -> None:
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
        self._folded: Memo = {}
        self.inputs = [self._signature(x) for x in graph.input if x.name not in self._constants]
        hint = "; ask for other values with outputs="
        self.outputs = [self._signature(y, hint) for y in self._chosen(model, outputs)]
        self.dtype = self._precision(graph)
        self.first_axis_names = {
            x.name: each.dim_param for x in graph.input for each in x.type.tensor_type.shape.dim[:1]
        }
        self.settings: set[str] = set()  # inputs such as shapes, whose values a trace depends on
        self._on_master: set[str] = set()  # values that must be folded, if they can be
        # Copies, since a part of the model would keep all of it, with its weights, in memory.
        copies = [onnx.NodeProto.FromString(n.SerializeToString()) for n in self._vet(graph)]
        self._refuse("uses what clspan does not support", self._problems)
        self._nodes = [(node, schema_of(node, self._opset)) for node in copies]
        used = {*(name for node in copies for name in node.input), *(y.name for y in self.outputs)}
        self._constants = {name: x for name, x in self._constants.items() if name in used}
        for array in self._constants.values():
            owner(array).flags.writeable = False  # which tells a graph that it will last
        self._converted: dict[str, np.ndarray] = {}

    def trace(self, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        """Adds the model's operators to the graph, and returns its outputs.

        The inputs that are `settings` are arrays.
        """
        values: dict[str, Any] = {**self._constants, "": None}
        values.update(zip((each.name for each in self.inputs), inputs))
        folder = Folder(self._opsets, self._stored_bytes, self._folded)
        for node, schema in self._nodes:
            arguments = [values[name] for name in node.input]
            try:
                is_constant = not any(isinstance(each, View) for each in arguments)
                results = self._fold(folder, node, schema, arguments) if is_constant else None
                results = results or self._trace_node(graph, node, schema, arguments)
            except ValueError as error:
                raise ValueError(f"at {_title(node)}, {error}") from None
            values.update((name, each) for name, each in zip(node.output, results) if name)
        for name in (each.name for each in self.outputs):
            if not (isinstance(y := values[name], View) or np.can_cast(y.dtype, float)):
                raise ValueError(f"the output {name} holds {y.dtype}, not real numbers")
        return [values[each.name] for each in self.outputs]

    def _fold(self, folder: Folder, node: Any, schema: Any, arguments: Any) -> list[Any] | None:
        """Works out a node of constants, unless that is better left to the devices."""
        may_decline = self._on_master.isdisjoint(node.output) and kind_of(node) in OPERATORS
        may_decline = may_decline and not any(vetting.problems_of(node, schema, node.output))
        if not schema or (may_decline and OPERATORS[kind_of(node)].is_slow_to_fold):
            return None
        return folder.evaluate(node, schema, arguments, may_decline)

    def _trace_node(self, graph: Graph, node: Any, schema: Any, arguments: list[Any]) -> list[Any]:
        operator, graph.place = OPERATORS[kind_of(node)], _title(node)
        check_constants(schema, arguments)
        given = {name: each for name, each in zip(node.input, arguments) if name}
        if problem := next(vetting.problems_of_inputs(node, given, ()), None):
            raise ValueError(f"clspan does not support {problem}")
        operands = [
            x if x is None or number in operator.constant_inputs else self._view(graph, name, x)
            for number, (name, x) in enumerate(zip(node.input, arguments))
        ]
        attributes = vetting.attributes_of(node)
        settings = attributes, attributes.get("opset", self._opset), len(node.output)
        try:
            return operator.apply(graph, operands, *settings)
        except (TypeError, AttributeError, LookupError) as error:
            if schema:
                raise
            raise ValueError(f"the node is malformed: {error}") from None  # no schema could tell

    def _view(self, graph: Graph, name: str, x: Operand) -> View:
        """Views an operand. Weights of another floating-point type are converted only once."""
        if name in self._constants and x.dtype != graph.constants.stored_type(x.dtype):  # type: ignore[union-attr]
            if name not in self._converted:
                with np.errstate(over="ignore"):
                    self._converted[name] = self._constants[name].astype(graph.real)
                self._converted[name].flags.writeable = False
            x = self._converted[name]
        return graph.view(x)

    def _chosen(self, model: Any, names: Sequence[str] | None) -> list[Any]:
        """The declarations of the values that are wanted as outputs."""
        graph = model.graph
        if names is None:
            return list(graph.output)
        known = {name for node in graph.node for name in node.output if name}
        known.update(each.name for each in (*graph.input, *graph.output))
        for name in (each for each in names if each not in known):
            close = difflib.get_close_matches(name, known, 5) or [y.name for y in graph.output]
            raise ValueError(f"{self.name} has no value named {name!r}; it has {', '.join(close)}")
        declared = {each.name: each for each in (*graph.input, *graph.output)}
        if not declared.keys() >= set(names):
            declared = {**inferred_values(model), **declared}
        untyped = self._onnx.helper.make_tensor_value_info  # as after an operator with no schema
        return [
            declared.get(name) or untyped(name, self._onnx.TensorProto.FLOAT, None)
            for name in names
        ]

    def _precision(self, graph: Any) -> np.dtype[Any]:
        """The type to compute in. The inputs decide, or the outputs, or else the conversions."""
        casts = (node for node in graph.node if node.op_type == "Cast")
        converted = [numpy_type(each.i) for x in casts for each in x.attribute if each.name == "to"]
        for types in [x.dtype for x in self.inputs], [y.dtype for y in self.outputs], converted:
            if reals := [each for each in types if each and each.kind == "f"]:
                return np.result_type(np.float32, *reals)
        return np.dtype(np.float32)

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

    def _signature(self, declared: Any, hint: str = "") -> Signature:
        tensor = declared.type.tensor_type
        if not (dtype := numpy_type(tensor.elem_type)):
            what = f", but of {type_name(tensor.elem_type)}" if tensor.elem_type else ""
            self._problems[f"{declared.name} is not a tensor of NumPy numbers{what}{hint}"] = None
            dtype = np.dtype(object)
        lengths = tuple(each.dim_value if each.dim_value > 0 else None for each in tensor.shape.dim)
        return Signature(declared.name, lengths if tensor.HasField("shape") else None, dtype)

    def _needed(self, graph: Any) -> tuple[list[Any], set[str]]:
        """The nodes that the outputs need, in order, and the values. Notes which must be folded."""
        needed, nodes = {each.name for each in self.outputs}, []
        inputs = {each.name for each in self.inputs}
        for node in reversed(graph.node):
            if needed.isdisjoint(node.output):
                continue
            nodes.append(node)
            kind, schema = kind_of(node), schema_of(node, self._opset)
            fixed = {name for _, name in vetting.constant_inputs(node)}
            self.settings |= fixed & inputs
            if any(vetting.problems_of(node, schema, needed)) or not self._on_master.isdisjoint(
                node.output
            ):
                fixed.update(() if kind in vetting.SHAPE_READERS else node.input)
            else:
                fixed.update(
                    name for n, name in enumerate(node.input) if n in OPERATORS[kind].indices
                )
            self._on_master |= fixed - {""}
            needed.update(filter(None, node.input))
        return nodes[::-1], needed

    def _vet(self, graph: Any) -> Iterator[Any]:
        """Folds the nodes that take only constants, notes problems, and gives the other nodes."""
        nodes, needed = self._needed(graph)
        defined = {"", *(each.name for each in self.inputs), *self._constants}
        computed = {each.name for each in self.inputs} - self.settings
        folder, found = Folder(self._opsets, self._stored_bytes, self._folded), []
        if not self.inputs:
            self._problems["a graph with no inputs"] = None
        for node in nodes:
            schema = schema_of(node, self._opset)
            problems = [f"its input {name} comes from nowhere" for name in {*node.input} - defined]
            defined.update(node.output)
            if not vetting.is_foldable(node, schema) or computed.intersection(node.input):
                if kind_of(node) not in vetting.SHAPE_READERS:
                    computed.update(filter(None, node.output))
                problems += vetting.problems_of(node, schema, needed)
                problems += vetting.problems_of_inputs(node, self._constants, computed)
            elif all(name in self._constants for name in node.input if name):
                arguments = [self._constants[x] if x else None for x in node.input]
                try:
                    if results := self._fold(folder, node, schema, arguments):
                        self._constants.update(zip(node.output, results))
                        continue
                except ValueError as error:
                    problems.append(str(error))
            found += [(node, problem) for problem in problems]
            yield node
        self._problems.update(dict.fromkeys(vetting.listed(found)))
        for name in {each.name for each in self.outputs} - defined:
            self._problems[f"the output {name} comes from nowhere"] = None


def _title(node: Any) -> str:
    return f"{node.op_type} {vetting.layer_of(node)}".strip()


def _import_onnx() -> Any:
    try:
        import onnx
    except ImportError:
        raise ImportError("load_onnx needs the onnx package: pip install 'clspan[onnx]'") from None
    return onnx
