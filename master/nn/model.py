"""A loaded network, as users hold it."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..ops.arrays import ClusterArray, new_result
from ..ops.tuning import Tuner
from ..plan.tiles import ceiling, steps_of
from ..plan.views import Shape
from ..runtime.context import Context
from ..runtime.engine import Engine
from ..runtime.progress import Progress
from ..runtime.store import Store
from .forward import ForwardJob
from .graph import Graph
from .network import Constants, Network
from .onnx_file import OnnxFile, Signature, UnsupportedModelError

if TYPE_CHECKING:
    from ..cluster import Cluster

# The batch size at which a graph is traced to see if it keeps samples apart: unlikely to be
# the length of any other axis.
_PROBE_BATCH = 23
_NETWORKS_KEPT = 8
_CONVERTED_BYTES = 128 << 20  # inputs that need a copy are copied this much at a time


def load_onnx(path: str | os.PathLike[str], cluster: Cluster) -> Model:
    """Reads an ONNX file. Its weights go to each node when that node is first used."""
    context = getattr(cluster, "_context", None)
    if not isinstance(context, Context):
        raise TypeError(f"load_onnx takes a path and a Cluster, not {type(cluster).__name__}")
    context.engine.check_open()
    return Model(context, OnnxFile(path))


class Model:
    """Made by `load_onnx`. Its weights leave the nodes when it is garbage collected."""

    def __init__(self, context: Context, file: OnnxFile) -> None:
        self._context, self._file = context, file
        self._constants = Constants(file.dtype)
        self._networks: dict[tuple[Shape, ...], Network | None] = {}
        self._speeds: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        weakref.finalize(self, _release, context.engine, self._constants).atexit = False
        declared = [each.shape for each in file.inputs]
        if all(shape is not None and None not in shape[1:] for shape in declared):
            try:
                self._network_for([tuple(n or 1 for n in shape or ()) for shape in declared])
            except ValueError as error:
                raise UnsupportedModelError(f"{file.name} cannot run: {error}") from None

    @property
    def inputs(self) -> list[Signature]:
        return list(self._file.inputs)

    @property
    def outputs(self) -> list[Signature]:
        return list(self._file.outputs)

    def predict(self, *inputs: Any) -> Any:
        """Takes an array for each input, with any number of samples along axis 0.

        Returns a NumPy array, or a list of them if the model has several outputs.
        """
        self._context.engine.check_open()
        arrays = self._checked(inputs)
        network, traced = self._network_for([array.shape for array in arrays])
        if network.scales:
            samples, rows = len(arrays[0]), 1
            shapes = [(samples, *output.shape[1:]) for output in network.outputs]
        else:
            rows = traced[0][0] if traced[0] else 1
            is_as_traced = [array.shape for array in arrays] == list(traced)
            samples = 1 if is_as_traced else ceiling(len(arrays[0]), rows)
            shapes = [(samples, *output.shape) for output in network.outputs]
        results = [new_result(self._context, shape, self._file.dtype, False)[0] for shape in shapes]
        with contextlib.closing(Progress()) as progress:
            self._run(network, arrays, rows, results, progress)
        if not network.scales:
            count = None if is_as_traced else len(arrays[0])
            results = [_joined(result, rows, count) for result in results]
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

    def _network_for(self, shapes: Sequence[Shape]) -> tuple[Network, Sequence[Shape]]:
        """The network that takes inputs of these shapes, and the shapes that it was traced at."""
        batches = {(each.shape or (None,))[0] for each in self._file.inputs}
        if len({shape[:1] for shape in shapes}) > 1 and len(batches) == 1:
            raise ValueError(f"the inputs differ in their number of samples: {list(shapes)}")

        def at(batch: int) -> list[Shape]:
            return [(batch, *shape[1:]) for shape in shapes]

        with self._lock:
            if len(batches) > 1 or () in shapes:  # there is no batch axis
                return self._trace(shapes), shapes
            if fixed := batches.pop():
                return self._trace(at(fixed)), at(fixed)
            probe = tuple(at(_PROBE_BATCH))
            try:
                network = self._networks.get(probe, True) and self._trace(probe)
            except ValueError:
                network = self._networks[probe] = None
            if not network:  # it says that any batch will do, but was written for one sample
                return self._trace(at(1)), at(1)
            if network.scales or not shapes[0][0]:
                return network, probe
            return self._trace(shapes, may_scale=False), shapes

    def _trace(self, shapes: Sequence[Shape], may_scale: bool = True) -> Network:
        if not (network := self._networks.get(tuple(shapes))):
            graph = Graph()
            inputs = [graph.new(shape) for shape in shapes]
            results, uses_batch_size = self._file.trace(graph, inputs)
            is_single = shapes[0][:1] == (1,)
            may_scale &= is_single or not uses_batch_size
            network = Network(graph, inputs, results, self._constants, may_scale)
            if len(self._networks) >= _NETWORKS_KEPT:
                del self._networks[next(iter(self._networks))]
            self._networks[tuple(shapes)] = network
        return network

    def _run(
        self, network: Network, arrays: list[Any], rows: int, results: list[Any], progress: Progress
    ) -> None:
        """Each sample is `rows` along axis 0 of the inputs, and one along that of the results."""
        context, dtype, samples = self._context, self._file.dtype, len(results[0])
        sizes = network.port_sizes[: len(arrays)]
        if not any(result.size for result in results):
            context.skip("predict")
            return
        is_ready = all(
            x.dtype == dtype
            and x.size == samples * size
            and (isinstance(x, ClusterArray) or x.flags.c_contiguous)
            for x, size in zip(arrays, sizes)
        )
        most = samples if is_ready else max(_CONVERTED_BYTES // (sum(sizes) * dtype.itemsize), 1)
        for part in steps_of(samples, most):
            picked = slice(part.start * rows, part.stop * rows) if samples > 1 else ...
            inputs = [
                _store(context, x, dtype, len(part) * size, None if is_ready else picked)
                for x, size in zip(arrays, sizes)
            ]
            outputs = [Store.borrow(y[part.start : part.stop], is_result=True) for y in results]
            job = ForwardJob(
                network,
                len(part),
                (inputs, outputs),
                dtype,
                Tuner.of(context, dtype).tuned_for,
                context.scope.always_split,
                self._speeds,
            )
            progress.start, progress.share = part.start / samples, len(part) / samples
            context.run(job, "predict", {*inputs, *network.weights}, outputs, progress)


def _store(context: Context, x: Any, dtype: np.dtype[Any], size: int, picked: Any) -> Store:
    """All of `x` as it is, or a converted part that is filled up to `size` with zeros."""
    if picked is None:
        return x._store_for(context) if isinstance(x, ClusterArray) else Store.borrow(x)
    part, converted = x[picked], np.zeros(size, dtype)
    converted[: part.size].reshape(part.shape)[...] = part
    return Store.borrow(converted)


def _joined(passes: np.ndarray, rows: int, count: int | None) -> np.ndarray:
    """One output from those of the passes. `count` is the rows given, unless they were one pass."""
    if count is None:
        return passes.reshape(passes.shape[1:])
    if passes.shape[1:2] == (rows,):
        return passes.reshape(len(passes) * rows, *passes.shape[2:])[:count]
    if count % rows:
        raise ValueError(f"an output is for {rows} samples together, so {count} will not do")
    return passes


def _release(engine: Engine, constants: Constants) -> None:
    for store in constants.stores.values():
        engine.release(store)
