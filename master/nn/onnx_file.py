"""Reads an ONNX file, finds all that cannot run, and traces the rest into a graph."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ClusterError
from ..plan.views import View
from . import onnx_arithmetic, onnx_layers, onnx_moves  # noqa: F401  (they fill OPERATORS)
from .graph import Graph, Operand
from .onnx_registry import OPERATORS

_DEFAULT_DOMAINS = "", "ai.onnx"
_UNFOLDABLE = "Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan"


class UnsupportedModelError(ClusterError, ValueError):
    """The model uses something that clspan cannot run."""


class Signature(NamedTuple):
    """An input or output as the file declares it. None stands for what it leaves open."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape) if self.shape is not None else ''}"


class OnnxFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self._onnx = onnx = _import_onnx()
        model = self._load()
        graph = model.graph
        self._opsets = {each.domain: each.version for each in model.opset_import}
        self._opset = self._opsets[""] = max(self._opsets.get(d, 1) for d in _DEFAULT_DOMAINS)
        self._constants = {
            each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer
        }
        self._problems: dict[str, None] = {}
        self.inputs = [self._signature(x) for x in graph.input if x.name not in self._constants]
        self.outputs = [self._signature(y) for y in graph.output]
        is_double = any(each.dtype == np.float64 for each in self.inputs)
        self.dtype = np.dtype(np.float64 if is_double else np.float32)
        # Copies, since a part of the model would keep all of it, with its weights, in memory.
        self._nodes = [onnx.NodeProto.FromString(n.SerializeToString()) for n in self._vet(graph)]
        if self._problems:
            listed = "".join(f"\n  {problem}" for problem in self._problems)
            raise UnsupportedModelError(f"{self.name} uses what clspan does not support:{listed}")

    def trace(self, graph: Graph, inputs: Sequence[View]) -> list[Operand]:
        values: dict[str, Any] = {**self._constants, "": None}
        values.update(zip((each.name for each in self.inputs), inputs))
        for node in self._nodes:
            arguments = [values[name] for name in node.input]
            try:
                if any(isinstance(each, View) for each in arguments):
                    settings = self._attributes(node), self._opset, len(node.output)
                    results = OPERATORS[node.op_type].apply(graph, arguments, *settings)
                else:
                    results = self._evaluate(node, arguments)
            except (ValueError, IndexError) as error:
                place = f"{node.op_type} {node.name or node.output[0]}"
                raise ValueError(f"at {place}, {error}") from None
            values.update((name, each) for name, each in zip(node.output, results) if name)
        return [values[each.name] for each in self.outputs]

    def _load(self) -> Any:
        from google.protobuf.message import DecodeError
        from onnx.inliner import inline_local_functions

        onnx = self._onnx
        try:
            model = onnx.load(self.name, format="protobuf")
        except DecodeError:
            raise ValueError(f"{self.name} is not an ONNX model, or is cut short") from None
        except onnx.checker.ValidationError as error:
            raise ValueError(f"cannot read the external weights of {self.name}: {error}") from None
        if not model.graph.output:
            raise ValueError(f"{self.name} is not an ONNX model: it has no outputs")
        return inline_local_functions(model) if model.functions else model

    def _signature(self, declared: Any) -> Signature:
        tensor = declared.type.tensor_type
        dtype = np.dtype(object)
        if tensor.elem_type:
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
        if not computed:
            self._problems["a graph with no inputs"] = None
        for node in reversed(nodes):
            is_standard = node.domain in _DEFAULT_DOMAINS
            kind = node.op_type if is_standard else f"{node.domain}.{node.op_type}"
            problems = [f"its input {name} comes from nowhere" for name in {*node.input} - defined]
            defined.update(node.output)
            if not is_standard or kind.startswith(_UNFOLDABLE) or computed.intersection(node.input):
                if kind != "Shape":
                    computed.update(filter(None, node.output))
                problems += self._problems_of(kind, node, computed, integers, needed)
            elif all(name in self._constants for name in node.input if name):
                try:
                    results = self._evaluate(node, [self._constants.get(x) for x in node.input])
                    self._constants.update(zip(node.output, results))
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
        self, kind: str, node: Any, computed: set[str], integers: set[str], needed: set[str]
    ) -> Iterator[str]:
        if not (operator := OPERATORS.get(kind)):
            yield "this operator"
            return
        yield from operator.problems_with(self._attributes(node))
        for number, name in enumerate(node.input):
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

    def _attributes(self, node: Any) -> dict[str, Any]:
        values = {a.name: self._onnx.helper.get_attribute_value(a) for a in node.attribute}
        return {k: v.decode(errors="replace") if type(v) is bytes else v for k, v in values.items()}

    def _evaluate(self, node: Any, arguments: list[Any]) -> list[np.ndarray]:
        from onnx.reference import ReferenceEvaluator

        given = {name: each for name, each in zip(node.input, arguments) if name}
        helper = self._onnx.helper
        ends = (
            [helper.make_empty_tensor_value_info(x) for x in each] for each in (given, node.output)
        )
        graph = helper.make_graph([node], "constants", *ends)  # a bare node gets the newest opset
        try:
            results = ReferenceEvaluator(graph, opsets=self._opsets).run(None, given)
        except Exception as error:  # each of its operators has errors of its own
            raise ValueError(f"its constants cannot be worked out: {error}") from None
        return [np.asarray(each) for each in results]


def _import_onnx() -> Any:
    try:
        import onnx
    except ImportError:
        raise ImportError("load_onnx needs the onnx package: pip install 'clspan[onnx]'") from None
    return onnx
