"""The log of what has written a group of cluster arrays since their bases."""

from __future__ import annotations

from ..memory.buffer import Buffer
from ..queue.operation import Operation
from .durable import DurableBuffer, durable
from .entries import Computation, Entry, Patch


class Log:
    """Entries in the order of their issue. Arrays that are used together share one log."""

    def __init__(self, index: dict[Buffer, Log]) -> None:
        """`index` gives the log of each array that has one. Logs keep it up to date."""
        self.entries: list[Entry] = []
        self.live: set[DurableBuffer] = set()
        self.freed: set[DurableBuffer] = set()  # kept, since entries may need their bases
        self.racy: set[DurableBuffer] = set()  # a replay might give them other values
        self.running: set[Operation] = set()  # on its arrays
        self._index = index

    @property
    def buffers(self) -> set[DurableBuffer]:
        return self.live | self.freed

    @property
    def size(self) -> int:
        """How many things `absorb` would have to move."""
        return len(self.entries) + len(self.live) + len(self.freed) + len(self.running)

    @property
    def nbytes(self) -> int:
        """How much of the master's memory or disk a checkpoint would free."""
        freed = sum(buffer.base_nbytes for buffer in self.freed)
        return freed + sum(entry.nbytes for entry in self.entries)

    def add(self, buffer: DurableBuffer) -> None:
        """Takes in an array that has no log, and so is the same as its base."""
        if lost := buffer.lost():
            buffer.revert(lost)
        (self.freed if buffer.is_freed else self.live).add(buffer)
        self._index[buffer] = self

    def absorb(self, other: Log) -> None:
        """Takes over another log. They have no array in common, so either may come first."""
        self._index.update(dict.fromkeys(other.buffers, self))
        self.entries += other.entries
        self.live |= other.live
        self.freed |= other.freed
        self.racy |= other.racy
        self.running |= other.running

    def enter(self, operation: Operation) -> None:
        """Notes that an operation has started on its arrays."""
        self.running.add(operation)

    def leave(self, operation: Operation) -> None:
        """Notes that the operation has stopped."""
        self.running.remove(operation)

    def append(self, entry: Computation) -> None:
        """Logs a computation. What it writes is racy if it is, or if any array of its own is."""
        self.entries.append(entry)
        if entry.is_racy or (self.racy and not self.racy.isdisjoint((*entry.reads, *entry.writes))):
            self.racy.update(durable(entry.writes))

    def append_patch(self, patch: Patch) -> bool:
        """Logs a patch, unless it can simply become the base. Returns whether it was logged."""
        buffer = patch.buffer
        buffer.note_saved(patch.region)
        if patch.is_whole:
            self.racy.discard(buffer)
            if not self.entries:
                buffer.set_base(patch.contents, [])
                return False
        self.entries.append(patch)
        return True

    def free(self, buffer: DurableBuffer) -> None:
        """Frees one of its arrays on the nodes."""
        buffer.free()
        self.live.discard(buffer)
        self.freed.add(buffer)

    def prune(self) -> None:
        """Drops the entries that no live array and no unfinished operation depends on."""
        if not self.freed and Patch not in map(type, self.entries):
            return
        needed: set[Buffer] = set(self.live)
        overwritten, kept = set(), []
        for entry in reversed(self.entries):
            if entry.tally or not needed.isdisjoint(entry.writes):
                kept.append(entry)
                needed.update(entry.reads, entry.writes)
                if type(entry) is Patch and entry.is_whole:
                    needed.remove(entry.buffer)
                    overwritten.add(entry.buffer)
        self.entries = kept[::-1]
        if unused := self.freed - needed - overwritten:
            for operation in self.running:
                unused.difference_update(operation.reads, operation.writes)
            self._remove(unused)

    def awaited(self) -> list[Computation]:
        """The entries whose operations wait for their replay."""
        return [each for each in self.entries if not isinstance(each, Patch) and each.replayed]

    def abandon(self, error: BaseException) -> None:
        """Fails the arrays that have changed, and the operations that wait for their replay."""
        for buffer in self.live.intersection(b for entry in self.entries for b in entry.writes):
            buffer.fail(error)
            buffer.set_base(buffer.base, buffer.errors())
        for entry in self.awaited():
            entry.fail(error)
            entry.end_replay()
        self.clear_entries()

    def clear_entries(self) -> None:
        """Empties the log, whose arrays must now be the same as their bases."""
        self.entries = []

    def clear_racy(self) -> None:
        """Lets racy values be read without a checkpoint."""
        self.racy.clear()

    def close(self) -> None:
        """Lets go of all its arrays and entries."""
        self._remove(self.buffers)
        self.clear_entries()

    def _remove(self, buffers: set[DurableBuffer]) -> None:
        for buffer in buffers:
            del self._index[buffer]
            if buffer.is_freed:
                buffer.discard()
        self.live -= buffers
        self.freed -= buffers
        self.racy -= buffers
