"""What layers write their launches on: one device's pass over some samples."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Union

from ...ops.tensor.arch import Arch
from ...ops.training.sums import Total, add_parts
from ...plan.tasks import Launch, Scratch
from ...plan.views import Shape, View


class Place(NamedTuple):
    """Where a layer stands in its network."""

    number: int  # in the user's list
    shape: Shape  # of a sample that it takes
    start: int  # of its learnt weights
    running: int  # of its other weights
    passes_back: bool  # whether any layer before it learns
    idle_biases: range = range(0)  # among its weights, those that a later batch norm cancels


class AllReduce(NamedTuple):
    """The pass goes on when the buffer holds the total of all devices' contents."""

    buffer: Scratch
    size: int
    is_moments: bool = False


class Finished(NamedTuple):
    """This device's gradient is complete for the weights from `start` on."""

    start: int


Mark = Union[AllReduce, Finished]


class Backprop(NamedTuple):
    """What a pass needs in order to learn."""

    batch: int  # the samples of all devices
    first_slot: int  # of this pass
    gradients: dict[int, Total]  # by a layer's number
    kept: Any  # the buffer that takes the next running weights
    key: Any  # of the step, for dropout
    zeros: Any
    is_whole_set: bool  # then its statistics replace the running ones


class Tape:
    def __init__(
        self, arch: Arch, weights: Any, samples: int, backprop: Backprop | None = None
    ) -> None:
        self.arch, self.weights, self.samples, self.backprop = arch, weights, samples, backprop
        self.entries: list[Launch | Mark] = []
        self._target: Any = None
        self._kept = 0

    def add(self, *entries: Launch | Mark | Iterable[Launch]) -> None:
        for entry in entries:
            self.entries += [entry] if isinstance(entry, (Launch, AllReduce, Finished)) else entry

    def finish(self, place: Place) -> None:
        """Idle biases' gradient is only rounding, which Adam would make into whole steps."""
        assert self.backprop
        if idle := place.idle_biases:
            buffer, start, _ = self.backprop.gradients[place.number]
            biases = Total(buffer, start + idle.start)
            self.add(add_parts(self.arch, buffer, 0, (1, len(idle)), biases))
        self.add(Finished(place.start))

    def direct_result_to(self, buffer: Any) -> None:
        """Makes `result` give this buffer. None undoes that."""
        self._target = buffer

    def keep(self, size: int) -> Scratch:
        """A buffer that lasts through the pass."""
        self._kept += 1
        return self.arch.scratch(f"kept {self._kept}", size)

    def summed(self, what: str, place: Place, size: int) -> Scratch:
        """For a `Sum`. Unlike devices keep different things, but must all give this one name."""
        return self.arch.scratch(f"{what} {place.number}", size)

    def result(self, shape: Shape, x: Any) -> Any:
        """For samples of that shape, which are made from the buffer `x`."""
        size = self.samples * math.prod(shape)
        return self._target or (self.keep(size) if self.backprop else self._other(size, x))

    def delta(self, shape: Shape, dy: Scratch | None) -> Scratch:
        return self._other(self.samples * math.prod(shape), dy)

    def images(self, buffer: Any, shape: Shape, start: int = 0) -> View:
        """Channels-last. A vector is an image of one pixel."""
        view = View.channels_last(buffer, (self.samples, *shape, 1, 1)[:4])
        return view._replace(start=start)

    def _other(self, size: int, source: Any) -> Scratch:
        """What only the next layer needs goes to and fro between two buffers."""
        is_first = getattr(source, "name", None) != "to"
        return self.arch.scratch("to" if is_first else "fro", size)
