"""What has been done to a group of cluster arrays since their bases."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Union

from ...net.outcome import Outcome
from ...net.pipes import Bytes
from ...plan.regions import EMPTY, Region
from ..memory.buffer import Buffer
from .durable import DurableBuffer

if TYPE_CHECKING:
    from ..fleet import Scope
    from ..queue.operation import Operation
    from ..tally import Tally

_NO_INPUTS: Mapping[Buffer, Bytes] = MappingProxyType({})


class Deed(ABC):
    """An operation that computes on the nodes, and can be done again."""

    def __init__(
        self, label: str, reads: Collection[Buffer], writes: Collection[Buffer], scope: Scope
    ) -> None:
        self.label, self.reads, self.writes, self.scope = label, reads, writes, scope
        self.inputs = _NO_INPUTS  # what its NumPy arrays held before it
        self.nbytes = 0  # of those
        self.seconds = 0.0  # in kernels
        self.error: BaseException | None = None  # if it has failed for good
        self.tally: Tally | None = None  # until its operation ends
        self.verdict: Outcome | None = None  # while only a replay can tell whether it succeeds
        self.is_suspect = False  # it may be what crashed, or what a device refused
        self.setbacks = 0

    @property
    def is_racy(self) -> bool:
        """Whether doing it again may give another result, even on the same device."""
        return False

    @abstractmethod
    async def run(self, operation: Operation, scope: Scope) -> None: ...

    def resolve(self) -> None:
        verdict, self.verdict = self.verdict, None
        if verdict:
            verdict.settle()


class Patch:
    """Values that the master has seen in an array, because the user wrote them or read them."""

    def __init__(self, buffer: DurableBuffer, region: Region, contents: Bytes) -> None:
        self.buffer, self.region, self.contents = buffer, region, contents
        self.nbytes, self.seconds = region.nbytes, 0.0
        self.is_whole = region.nbytes == buffer.nbytes
        self.reads: Collection[Buffer] = ()
        self.writes: Collection[Buffer] = (buffer,)


Entry = Union[Deed, Patch]


def durable(buffers: Iterable[Buffer]) -> list[DurableBuffer]:
    return [buffer for buffer in buffers if type(buffer) is DurableBuffer]


class Log:
    """Arrays that are used together share one. Work on other arrays never waits for it."""

    def __init__(self) -> None:
        self.buffers: dict[DurableBuffer, None] = {}
        self.entries: list[Entry] = []
        self.running = 0  # operations on its arrays
        self.hold: Outcome | None = None  # while set, no more may start
        self.drained = Outcome()  # of running operations, since the hold began
        self.wants_checkpoint = False
        self.interrupt: Callable[[], object] = bool  # makes a replay start again

    @property
    def nbytes(self) -> int:
        """Of the master's memory or disk, that a checkpoint would free."""
        bases = (buffer.base for buffer in self.buffers if buffer.is_freed)
        freed = sum(len(base) for base in bases if base is not None)
        return freed + sum(entry.nbytes for entry in self.entries)

    def absorb(self, other: Log) -> None:
        """They have had no array in common, so either's entries may come first."""
        for buffer in other.buffers:
            buffer.log = self
        self.buffers.update(other.buffers)
        self.entries += other.entries
        self.running += other.running

    def prune(self) -> None:
        """Drops the entries that no live array and no unfinished operation depends on."""
        needed: set[Buffer] = {buffer for buffer in self.buffers if not buffer.is_freed}
        if len(needed) == len(self.buffers) and Patch not in map(type, self.entries):
            return
        used, kept = set(needed), []
        for entry in reversed(self.entries):
            is_unfinished = isinstance(entry, Deed) and entry.tally
            if is_unfinished or not needed.isdisjoint(entry.writes):
                kept.append(entry)
                used.update(entry.reads, entry.writes)
                needed.update(entry.reads, entry.writes)
                if isinstance(entry, Patch) and entry.is_whole:
                    needed.remove(entry.buffer)
        self.entries = kept[::-1]
        for buffer in [buffer for buffer in self.buffers if buffer not in used]:
            if not (buffer.writer or buffer.readers):
                self.remove(buffer)

    def abandon(self, error: BaseException) -> None:
        """Gives up the arrays that have changed, and all that waits for their replay."""
        for buffer in self.buffers:
            if not buffer.is_freed and any(buffer in entry.writes for entry in self.entries):
                buffer.fail(error)
                buffer.base_errors, buffer.unsaved = buffer.errors(), EMPTY
        for entry in self.entries:
            if isinstance(entry, Deed) and entry.verdict:
                entry.error = error
                entry.resolve()
        self.entries.clear()

    def remove(self, buffer: DurableBuffer) -> None:
        del self.buffers[buffer]
        buffer.log, buffer.is_racy = None, False
        if buffer.is_freed:
            buffer.free()
            buffer.base = None
