"""A loaded network, as users hold it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...cluster import Cluster
from ...ops.arrays import ClusterArray, new_result
from ...plan.caching import cached
from ...plan.views import Shape
from ...runtime.context import Context
from ..forward import ForwardMemo
from ..graph.builder import MOST_ELEMENTS, Graph
from ..graph.constants import Constants
from ..graph.network import Network
from ..prediction import run_forward
from .file import OnnxFile, Signature, UnsupportedModelError

_NETWORKS_KEPT = 16  # each for one size of input


def load_onnx(path: str | os.PathLike[str], cluster: Cluster) -> Model:
    """Reads an ONNX file. Its weights go to each node when that node is first used."""
    context = getattr(cluster, "_context", None)
    if not isinstance(context, Context):
        raise TypeError(f"load_onnx takes a path and a Cluster, not {type(cluster).__name__}")
    context.engine.check_open()
    return Model(context, OnnxFile(path))


class Model:
    """A network that `load_onnx` has read.

    Its weights leave the nodes when it is garbage collected.
    """

    def __init__(self, context: Context, file: OnnxFile) -> None:
        self._context, self._file = context, file
        self._constants = Constants(file.dtype, context.engine)
        self._networks: dict[tuple[Shape, ...], Network] = {}  # least recently used first
        self._memo = ForwardMemo()
        self._lock = threading.Lock()
        declared = [each.shape for each in file.inputs]
        if all(shape is not None and None not in shape[1:] for shape in declared):
            try:
                self._trace([tuple(n or 1 for n in shape or ()) for shape in declared])
            except ValueError as error:
                if not any(None in (shape or ()) for shape in declared):  # or another size may do
                    raise UnsupportedModelError(f"{file.name} cannot run: {error}") from None

    @property
    def inputs(self) -> list[Signature]:
        return list(self._file.inputs)

    @property
    def outputs(self) -> list[Signature]:
        return list(self._file.outputs)

    def predict(self, *inputs: Any) -> Any:
        """Runs the model on an array for each input, with any number of samples along axis 0.

        Returns a NumPy array, or a list of them if the model has several outputs.
        """
        self._context.engine.check_open()
        arrays = self._checked(inputs)
        shapes = [array.shape for array in arrays]
        network, traced = self._network_for(shapes)
        if network.scales:
            samples, rows = len(arrays[0]), 1
            wanted = [(samples, *output.shape[1:]) for output in network.outputs]
        elif shapes == traced:
            samples, rows = 1, 0
            wanted = [output.shape for output in network.outputs]
        else:
            samples, left_over = divmod(len(arrays[0]), rows := traced[0][0])
            if left_over:
                raise ValueError(
                    f"{self._file.name} works on {rows} samples together, "
                    f"so it takes a multiple of that, not {len(arrays[0])}"
                )
            wanted = [_repeated(output.shape, rows, samples) for output in network.outputs]
        results = [new_result(self._context, shape, self._file.dtype, False)[0] for shape in wanted]
        if any(result.size for result in results):
            flat = [y.reshape(samples, -1) for y in results]
            run_forward(self._context, network, arrays, rows, flat, self._memo)
        else:
            self._context.skip("predict")
        results = [y.astype(each.dtype, copy=False) for y, each in zip(results, self._file.outputs)]
        return results[0] if len(results) == 1 else results

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, each)) for each in (self.inputs, self.outputs))
        return f"<model {self._file.name}: {inputs} -> {outputs}>"

    def _checked(self, inputs: Sequence[Any]) -> list[Any]:
        wanted = self._file.inputs
        if len(inputs) != len(wanted):
            listed = ", ".join(map(str, wanted))
            raise TypeError(f"predict takes an array for each of {listed}, but got {len(inputs)}")
        arrays = [x if isinstance(x, ClusterArray) else np.asarray(x) for x in inputs]
        for array, (name, shape, dtype) in zip(arrays, wanted):
            if array.dtype.kind not in "biuf" or (array.dtype.kind == "f" != dtype.kind):
                raise TypeError(f"the input {name} takes {dtype} numbers, not {array.dtype}")
            if shape is not None and (
                len(shape) != array.ndim
                or any(n not in (None, given) for n, given in zip(shape[1:], array.shape[1:]))
            ):
                listed = ", ".join(["samples", *(str(n or "any") for n in shape[1:])][: len(shape)])
                raise ValueError(f"the input {name} takes shape ({listed}), not {array.shape}")
            if 0 in array.shape[1:]:
                raise ValueError(f"the input {name} has empty samples: its shape is {array.shape}")
        return arrays

    def _network_for(self, shapes: list[Shape]) -> tuple[Network, list[Shape]]:
        """The network that takes inputs of these shapes, and the shapes that it was traced at."""
        batches = {(each.shape or (None,))[0] for each in self._file.inputs}
        if len(batches) > 1 or () in shapes:  # there is no batch axis
            return self._trace(shapes), shapes
        if len({shape[0] for shape in shapes}) > 1:
            raise ValueError(f"the inputs differ in their number of samples: {shapes}")
        stated = batches.pop()
        traced = [(stated or shape[0] or 1, *shape[1:]) for shape in shapes]
        try:
            return self._trace(traced), traced
        except ValueError:
            # Some files say that any batch will do, but reshape to a batch of one.
            single = [(1, *shape[1:]) for shape in shapes]
            with contextlib.suppress(ValueError):
                if not stated and (network := self._trace(single)).scales:
                    return network, single
            raise

    def _trace(self, shapes: list[Shape]) -> Network:
        def trace() -> Network:
            graph = Graph(min(max(shapes[0][:1], default=1), MOST_ELEMENTS))
            inputs = [graph.new(shape) for shape in shapes]
            return Network(graph, inputs, self._file.trace(graph, inputs), self._constants)

        with self._lock:
            return cached(self._networks, tuple(shapes), _NETWORKS_KEPT, trace)


def _repeated(shape: Shape, rows: int, passes: int) -> Shape:
    """The shape of an output over several passes.

    Outputs that have a row for each sample are joined, and any others are stacked.
    """
    return (passes * rows, *shape[1:]) if shape[:1] == (rows,) else (passes, *shape)
