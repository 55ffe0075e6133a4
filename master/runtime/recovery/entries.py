"""The two kinds of entry in a log: work to run again, and bytes to put back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Union

from ...net.outcome import Outcome
from ...net.pipes import Bytes
from ...plan.patterns import Pattern
from ...plan.regions import Region
from ..fleet import Scope
from ..losses import is_crash, is_refusal
from ..memory.buffer import Buffer
from ..queue.operation import Operation
from ..tally import Tally
from .durable import Contents, DurableBuffer, durable


class Computation(ABC):
    """Work on the nodes, in a form that a replay can run again."""

    inputs: Mapping[Buffer, Bytes] = MappingProxyType({})  # what its NumPy arrays held before it
    nbytes = 0  # of those
    replayed: Outcome | None = None  # set while only a replay can tell whether it succeeds
    is_suspect = False  # it may be what crashed, or what a device refused

    def __init__(
        self, label: str, reads: Collection[Buffer], writes: Collection[Buffer], scope: Scope
    ) -> None:
        self.label, self.reads, self.writes, self.scope = label, reads, writes, scope
        self.seconds = 0.0  # in kernels
        self.error: BaseException | None = None  # if it has failed for good
        self.tally: Tally | None = None  # from when its operation is issued until that ends

    @property
    def is_racy(self) -> bool:
        """Whether running it again may give another result, even on the same device."""
        return False

    @abstractmethod
    async def run(self, operation: Operation, scope: Scope) -> None:
        """Does the work on the devices of `scope`."""

    def note_issued(self, tally: Tally) -> None:
        """Takes its operation's tally, in which a replay is counted until the operation ends."""
        self.tally = tally

    def note_ended(self, error: BaseException | None) -> float:
        """Notes its operation's result. Returns the time in kernels that a replay would repeat."""
        if not self.tally:
            return 0
        self.seconds = self.tally.kernel_seconds or self.seconds
        self.error, self.tally = self.error or error, None
        return self.seconds

    def await_replay(self, loss: BaseException) -> Outcome:
        """Notes that it was issued and then met a loss. Returns the outcome of its replay."""
        self.replayed, self.is_suspect = Outcome(), is_crash(loss) or is_refusal(loss)
        return self.replayed

    def fail(self, error: BaseException) -> None:
        """Has replays give its arrays this error, and not run it."""
        self.error = error

    def spoil(self, error: BaseException) -> None:
        """Gives what it was to write an error."""
        for buffer in durable(self.writes):
            buffer.fail(error)

    def end_replay(self) -> None:
        """Gives its result to the operation that waits for its replay."""
        replayed, self.replayed = self.replayed, None
        if replayed:
            replayed.settle(error=self.error)


class Patch:
    """Values that the master knows an array has, because the user wrote, filled or read them."""

    seconds, tally = 0.0, None
    reads: Collection[Buffer] = ()

    def __init__(self, buffer: DurableBuffer, region: Region, contents: Contents) -> None:
        self.buffer, self.region, self.contents = buffer, region, contents
        self.nbytes = 0 if isinstance(contents, Pattern) else region.nbytes
        self.is_whole = region.nbytes == buffer.nbytes
        self.writes: Collection[Buffer] = (buffer,)


Entry = Union[Computation, Patch]
