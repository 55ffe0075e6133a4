"""The tape on which layers record their launches, for one device's pass over some samples."""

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
    """A mark on the tape: here the devices add up their contents of the buffer, for all to use."""

    buffer: Scratch
    size: int
    is_moments: bool = False


class Finished(NamedTuple):
    """A mark on the tape: this device's gradient is complete for the weights from `start` on."""

    start: int


Mark = Union[AllReduce, Finished]


class Backprop(NamedTuple):
    """What a pass needs in training, and not in inference."""

    batch: int  # the samples of all devices
    first_slot: int  # of this pass
    gradients: dict[int, Total]  # by a layer's number
    kept: Any  # the buffer that takes the next running weights
    key: Any  # of the step, for dropout
    zeros: Any
    is_whole_set: bool  # then its statistics replace the running ones


class Tape:
    """Collects the launches and marks of one pass, and hands out its scratch buffers."""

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
        """Marks a layer's gradient as complete, first zeroing that of any idle biases.

        Idle biases' gradient is only rounding, which Adam would make into whole steps.
        """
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
        """Returns a new buffer that lasts through the pass."""
        self._kept += 1
        return self.arch.scratch(f"kept {self._kept}", size)

    def summed(self, what: str, place: Place, size: int) -> Scratch:
        """Returns a buffer for an `AllReduce`, whose name is the same on devices of every kind."""
        return self.arch.scratch(f"{what} {place.number}", size)

    def result(self, shape: Shape, x: Any) -> Any:
        """Returns a buffer for a layer's results, which it makes from the buffer `x`."""
        size = self.samples * math.prod(shape)
        return self._target or (self.keep(size) if self.backprop else self._other(size, x))

    def delta(self, shape: Shape, dy: Scratch | None) -> Scratch:
        """Returns a buffer for the gradient that a layer works out from `dy`."""
        return self._other(self.samples * math.prod(shape), dy)

    def images(self, buffer: Any, shape: Shape, start: int = 0) -> View:
        """Views a buffer as channels-last images. A vector is an image of one pixel."""
        view = View.channels_last(buffer, (self.samples, *shape, 1, 1)[:4])
        return view._replace(start=start)

    def _other(self, size: int, source: Any) -> Scratch:
        """Returns whichever of two alternating buffers `source` is not."""
        is_first = getattr(source, "name", None) != "to"
        return self.arch.scratch("to" if is_first else "fro", size)
