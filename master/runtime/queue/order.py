"""Finds the earlier operations that an operation conflicts with."""

from __future__ import annotations

from ..memory.buffer import Buffer
from .operation import Operation


class BufferOrder:
    """For each buffer in use, its last unfinished writer and its unfinished readers since."""

    def __init__(self) -> None:
        self._writers: dict[Buffer, Operation] = {}
        self._readers: dict[Buffer, dict[Operation, None]] = {}

    def add(self, operation: Operation) -> list[Operation]:
        """Puts the operation last, and returns those that it must come after."""
        writers, readers, writes = self._writers, self._readers, operation.writes
        after = []
        for buffer in operation.reads:
            if buffer not in writes:
                if buffer in writers:
                    after.append(writers[buffer])
                readers.setdefault(buffer, {})[operation] = None
        for buffer in writes:
            if (writer := writers.get(buffer, operation)) is not operation:
                after.append(writer)
            after += readers.pop(buffer, ())
            writers[buffer] = operation
        return after

    def remove(self, operation: Operation) -> None:
        """Forgets an operation that has ended."""
        writers, readers = self._writers, self._readers
        for buffer in operation.reads:
            if others := readers.get(buffer):
                others.pop(operation, None)
                if not others:
                    del readers[buffer]
        for buffer in operation.writes:
            if writers.get(buffer) is operation:
                del writers[buffer]

    def users(self, buffer: Buffer) -> list[Operation]:
        """The operations that a new writer of the buffer would come after."""
        readers = list(self._readers.get(buffer, ()))
        return [self._writers[buffer], *readers] if buffer in self._writers else readers
