"""A loaded network, as users hold it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...cluster import Cluster
from ...ops.arrays import ClusterArray, new_result
from ...plan.caching import cached
from ...plan.views import Shape
from ...runtime.context import Context
from ..forward import ForwardMemo
from ..graph.builder import MOST_ELEMENTS, Graph, dtype_of
from ..graph.network import Network
from ..graph.values import Constants
from ..prediction import run_forward
from .file import OnnxFile, Signature, UnsupportedModelError

_NETWORKS_KEPT = 16  # each for one size of input
_MOST_SETTING_ELEMENTS = 1 << 20


def load_onnx(
    path: str | os.PathLike[str], cluster: Cluster, outputs: Iterable[str] | str | None = None
) -> Model:
    """Reads an ONNX file. Its weights go to each node when that node is first used.

    `outputs` names the values that are wanted, which may be any of the file's.
    """
    context = getattr(cluster, "_context", None)
    if not isinstance(context, Context):
        raise TypeError(f"load_onnx takes a path and a Cluster, not {type(cluster).__name__}")
    context.engine.check_open()
    names = None if outputs is None else [outputs] if isinstance(outputs, str) else list(outputs)
    if names is not None and not (names and all(isinstance(name, str) for name in names)):
        raise ValueError(f"outputs must be one or more names of values, not {outputs!r:.80}")
    return Model(context, OnnxFile(path, names))


class Model:
    """A network that `load_onnx` has read.

    Its weights leave the nodes when it is garbage collected.
    """

    def __init__(self, context: Context, file: OnnxFile) -> None:
        self._context, self._file = context, file
        self._constants = Constants(file.dtype, context.engine.release)
        self._networks: dict[tuple[Any, ...], Network] = {}  # least recently used first
        self._memo = ForwardMemo()
        self._lock = threading.Lock()
        self._data = [each for each in file.inputs if each.name not in file.settings]
        declared = [each.shape for each in file.inputs]
        if not file.settings and all(
            shape is not None and None not in shape[1:] for shape in declared
        ):
            try:
                self._trace([tuple(n or 1 for n in shape or ()) for shape in declared], {})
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
        given = dict(zip(self._file.inputs, self._checked(inputs)))
        arrays = [given.pop(each) for each in self._data]
        shapes = [array.shape for array in arrays]
        settings = {each.name: _setting(each, array) for each, array in given.items()}
        network, traced = self._network_for(shapes, settings)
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
        types = (dtype_of(output) for output in network.outputs)
        results = [new_result(self._context, *each, False)[0] for each in zip(wanted, types)]
        if flat := [y.reshape(samples, -1) for y in results if y.size]:
            run_forward(self._context, network, arrays, rows, flat, self._memo)
        else:
            self._context.skip("predict")
        for is_fault, message in zip(results[len(self._file.outputs) :], network.fault_messages):
            if is_fault.any():
                sample = f" on sample {is_fault.argmax()}" * network.scales
                raise ValueError(f"{self._file.name} cannot run{sample}: {message}")
        with np.errstate(over="ignore"):
            results = [y.astype(x.dtype, copy=False) for y, x in zip(results, self._file.outputs)]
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
            if dtype.kind in "iu" and array.size and not np.can_cast(array.dtype, dtype):
                values, limits = np.asarray(array), np.iinfo(dtype)
                low, high = int(values.min()), int(values.max())
                if low < limits.min or high > limits.max:
                    raise ValueError(
                        f"the input {name} takes {dtype}, which cannot hold {low} to {high}"
                    )
        return arrays

    def _network_for(
        self, shapes: list[Shape], settings: dict[str, np.ndarray]
    ) -> tuple[Network, list[Shape]]:
        """The network that takes inputs of these shapes, and the shapes that it was traced at."""
        batches = {(each.shape or (None,))[0] for each in self._data}
        if len(batches) != 1 or () in shapes:  # there is no batch axis
            return self._trace(shapes, settings), shapes
        if len({shape[0] for shape in shapes}) > 1:
            if len({self._file.first_axis_names.get(each.name) for each in self._data}) > 1:
                return self._trace(shapes, settings), shapes  # such as queries and documents
            raise ValueError(f"the inputs differ in their number of samples: {shapes}")
        stated, single = batches.pop(), [(1, *shape[1:]) for shape in shapes]

        def one_at_a_time() -> Network | None:
            with contextlib.suppress(ValueError):
                if not stated and (network := self._trace(single, settings)).scales:
                    return network
            return None

        if not shapes[0][0] and (network := one_at_a_time()):
            return network, single
        traced = [(stated or shape[0], *shape[1:]) for shape in shapes]
        try:
            return self._trace(traced, settings), traced
        except ValueError:
            # Some files say that any batch will do, but reshape to a batch of one.
            if network := one_at_a_time():
                return network, single
            raise

    def _trace(self, shapes: list[Shape], settings: dict[str, np.ndarray]) -> Network:
        def trace() -> Network:
            samples = max(shapes[0][:1] if shapes else (), default=1)
            graph = Graph(self._constants, min(samples, MOST_ELEMENTS))
            views = {x.name: graph.new(shape, x.dtype) for x, shape in zip(self._data, shapes)}
            given: dict[str, Any] = {**views, **settings}
            inputs = [given[each.name] for each in self._file.inputs]
            return Network(graph, list(views.values()), self._file.trace(graph, inputs))

        key = *shapes, *((x.shape, x.tobytes()) for x in settings.values())
        with self._lock:
            return cached(self._networks, key, _NETWORKS_KEPT, trace)


def _setting(signature: Signature, given: Any) -> np.ndarray:
    """Copies an input that decides what the model does, such as a shape."""
    if given.size > _MOST_SETTING_ELEMENTS:
        limit = f"it may have {_MOST_SETTING_ELEMENTS:,} elements, not {given.size:,}"
        raise ValueError(
            f"the input {signature.name} sets shapes or places in the model, so {limit}"
        )
    return np.array(given, signature.dtype)


def _repeated(shape: Shape, rows: int, passes: int) -> Shape:
    """The shape of an output over several passes.

    Outputs that have a row for each sample are joined, and any others are stacked.
    """
    return (passes * rows, *shape[1:]) if shape[:1] == (rows,) else (passes, *shape)
