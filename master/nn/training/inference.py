"""A chain with its weights, in the form that `ForwardJob` runs."""

from __future__ import annotations

from ...ops.tensor import maps
from ...plan.tasks import Launch, Port, Read
from ...plan.views import View
from ...runtime.memory.buffer import Buffer
from ..graph.network import Form
from .chain import Chain
from .layers import Batch
from .tape import Tape

_FORMS_KEPT = 16


class Inference:
    scales = True

    def __init__(self, chain: Chain, weights: Buffer) -> None:
        self.port_sizes = [chain.input_size, chain.output_size]
        self.weights, self.working_size = {weights}, chain.working_size
        self._chain, self._read = chain, Read(weights, weights.whole)
        self._launches: dict[tuple[Form, int], list[list[Launch]]] = {}

    def work(self, form: Form) -> float:
        return self._chain.work

    def launches(self, form: Form, samples: int) -> list[list[Launch]]:
        if (form, samples) not in self._launches:
            if len(self._launches) >= _FORMS_KEPT:
                del self._launches[next(iter(self._launches))]
            self._launches[form, samples] = [self._make(form, samples)]
        return self._launches[form, samples]

    def _make(self, form: Form, samples: int) -> list[Launch]:
        arch, sizes = form.arch, [samples * size for size in self.port_sizes]
        x, y = (Port(n, size * arch.dtype.itemsize) for n, size in enumerate(sizes))
        tape = Tape(arch, self._read, samples)
        result, _ = self._chain.forward(tape, Batch(x), y)
        if result.buffer is not y:  # the last layer had nothing to do
            tape.add(
                maps.copy(arch, View.dense(y, sizes[1:]), View.dense(result.buffer, sizes[1:]))
            )
        return [entry for entry in tape.entries if isinstance(entry, Launch)]
