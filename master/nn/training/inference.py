"""A chain with its weights, in the form that `ForwardJob` runs."""

from __future__ import annotations

from ...ops.tensor import maps
from ...plan.caching import cached
from ...plan.tasks import Launch, Port, Read
from ...plan.views import View
from ...runtime.memory.buffer import Buffer
from ..graph.network import FORMS_KEPT, Form, LoweredNode
from .chain import Chain
from .layers import Batch
from .tape import Tape


class Inference:
    """Gives the launches of a chain's forward pass, as `Network` does for an ONNX model."""

    scales = True

    def __init__(self, chain: Chain, weights: Buffer) -> None:
        self.port_sizes = [chain.input_size, chain.output_size]
        self.port_bytes = [size * chain.dtype.itemsize for size in self.port_sizes]
        self.weights, self.working_bytes = {weights}, chain.working_size * chain.dtype.itemsize
        self._chain, self._read = chain, Read(weights, weights.whole)
        self._launches: dict[tuple[Form, int], list[LoweredNode]] = {}

    def work(self, form: Form) -> float:
        return self._chain.work

    def lowered(self, form: Form, samples: int) -> list[LoweredNode]:
        key = form, samples
        return cached(
            self._launches,
            key,
            FORMS_KEPT,
            lambda: [LoweredNode(self._make(*key), samples * self._chain.work, ())],
        )

    def _make(self, form: Form, samples: int) -> list[Launch]:
        arch, sizes = form.arch, [samples * size for size in self.port_sizes]
        x, y = (Port(n, size * arch.dtype.itemsize) for n, size in enumerate(sizes))
        tape = Tape(arch, self._read, samples)
        result, _ = self._chain.forward(tape, Batch(x), y)
        if result.buffer is not y:  # the last layer had nothing to do
            shape = sizes[1:]
            tape.add(maps.copy(arch, View.dense(y, shape), View.dense(result.buffer, shape)))
        return [entry for entry in tape.entries if isinstance(entry, Launch)]
