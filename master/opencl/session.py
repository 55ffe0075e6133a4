"""Serves one process that has loaded the driver: turns its messages into work, and answers them."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import ClusterError
from ..net.outcome import start_thread
from ..ops import transfers
from ..plan.images import Sampler
from ..plan.tasks import Local
from ..runtime.context import Context
from ..runtime.queue.event import RUNNING, SUBMITTED, UserEvent
from ..runtime.queue.operation import Operation
from ..runtime.tally import Tally
from .channel import DriverChannel, Received
from .commands import CommandQueue, Commands, QueueEntry
from .memory import MemoryObjects, box_region
from .protocol import ArgumentKind, Message
from .requests import Answer, Requests
from .status import status_of

logger = logging.getLogger("clspan")

LaunchListener = Callable[[str, Tally], object]

_MOST_AHEAD = 1024  # commands; a program that is further ahead waits until half have ended
_LAUNCH_WORDS = 9  # its offsets and sizes


class DriverSession:
    """One process's objects and commands. It is used only in the event loop.

    A handler takes a message's payload and then its words, which `driver/protocol.h` lists.
    """

    def __init__(
        self,
        context: Context,
        connection: socket.socket,
        device_type: str | None,
        on_launch: LaunchListener | None,
        on_close: Callable[[DriverSession], object],
    ) -> None:
        self._engine, self._on_launch, self._on_close = context.engine, on_launch, on_close
        self._requests, self._memory = Requests(context, device_type), MemoryObjects(context)
        self._commands = Commands(context.engine, self._tell_end)
        self._queues = {0: CommandQueue(is_out_of_order=True)}  # for new buffers' contents
        self._late_writes: dict[int, tuple[np.ndarray, UserEvent]] = {}
        self._unhandled = 0
        self._handlers: dict[int, Callable[..., object]] = {
            Message.SOURCE: self._requests.add_program,
            Message.QUEUE: self._add_queue,
            Message.BUFFER: lambda _, *words: self._memory.add_buffer(*words),
            Message.SUB_BUFFER: lambda _, *words: self._memory.add_sub_buffer(*words),
            Message.IMAGE: lambda _, *words: self._memory.add_image(*words),
            Message.SEGMENT: self._add_segment,
            Message.RELEASE: self._release,
            Message.USER_EVENT: lambda _, *words: self._commands.add_user_event(*words),
            Message.SET_STATUS: lambda _, *words: self._commands.set_status(*words),
            Message.WATCH: self._watch,
            Message.BYTES: self._take_late_bytes,
            Message.WRITE: self._write,
            Message.READ: self._read,
            Message.COPY: self._copy,
            Message.FILL: self._fill,
            Message.MARKER: self._mark,
            Message.LAUNCH: self._launch,
        }
        self._channel = DriverChannel(connection, self._receive, self.close)

    def close(self) -> None:
        """Cancels the process's commands and frees its objects. Its calls fail from now on."""
        if not self._channel.is_closed:
            self._channel.close()
            self._commands.cancel_all()
            self._memory.clear()
            self._on_close(self)

    def _receive(self, message: Received) -> None:
        self._unhandled += 1
        self._engine.call_soon(self._handle, message)
        if self._unhandled + self._commands.backlog >= _MOST_AHEAD:
            self._channel.set_reading(False)

    def _handle(self, message: Received) -> None:
        kind, words, payload = message
        self._unhandled -= 1
        if self._channel.is_closed:
            return
        try:
            if handler := self._handlers.get(kind):
                handler(payload, *words)
            else:
                self._answer(words[0], self._requests.handlers[kind](payload, *words[1:]))
        except Exception:  # the other processes can go on
            logger.exception("clspan: a program is cut off, as its message %d failed", kind)
            self.close()
        self._resume_reading()

    def _resume_reading(self) -> None:
        if self._unhandled + self._commands.backlog <= _MOST_AHEAD // 2:
            self._channel.set_reading(True)

    def _answer(self, request: int, answer: Answer) -> None:
        def reply() -> None:
            error = outcome.error
            payload = _reason(error) if error else outcome.value or b""
            self._channel.send(Message.REPLY, request, status_of(error), payload=payload)

        outcome = start_thread(answer)
        outcome.when_done(reply)

    def _add_queue(self, _: bytes, number: int, is_out_of_order: int) -> None:
        self._queues[number] = CommandQueue(bool(is_out_of_order))

    def _add_segment(self, _: bytes, number: int, size: int) -> None:
        self._memory.add_segment(number, size, self._channel.descriptors.popleft())

    def _release(self, _: bytes, number: int) -> None:
        self._memory.release(number)
        self._requests.release(number)
        self._commands.release(number)
        self._queues.pop(number, None)

    def _watch(self, _: bytes, number: int) -> None:
        def tell() -> None:
            if entry and not entry.is_ended:
                self._channel.send(Message.STATUS, number, entry.status)

        if entry := self._commands.entries.get(number):
            tell()
            for state in SUBMITTED, RUNNING:
                if not entry.event.has_reached(state):
                    entry.event.listen(lambda: tell(), state)  # each listener must be distinct

    def _write(self, payload: bytes, number: int, queue: int, buffer: int, *words: int) -> None:
        region, (segment, is_late, *waits) = box_region(*words[:6]), words[6:]
        if is_late:
            contents = np.empty(region.nbytes, np.uint8)
        else:
            contents = self._memory.packed(segment, region.nbytes, payload)
        operation = transfers.write(self._memory.buffers[buffer], region, contents)
        entry = QueueEntry(number, operation)
        if is_late:
            operation.wait_for(arrival := UserEvent())
            self._late_writes[number] = contents, arrival
            entry.fetch = lambda: self._channel.send(Message.FETCH, number)
        self._commands.enqueue(entry, self._queues[queue], waits)

    def _take_late_bytes(self, payload: bytes, number: int, segment: int) -> None:
        if number in self._late_writes:  # or it has failed meanwhile
            contents, arrival = self._late_writes.pop(number)
            contents[:] = self._memory.packed(segment, len(contents), payload)
            arrival.end()

    def _read(self, _: bytes, number: int, queue: int, buffer: int, *words: int) -> None:
        region, (segment, *waits) = box_region(*words[:6]), words[6:]
        inline = bytearray(0 if segment else region.nbytes)
        into = self._memory.packed(segment, region.nbytes, inline)
        operation = transfers.read(self._memory.buffers[buffer], region, into)
        entry = QueueEntry(number, operation, lambda: bytes(inline))
        self._commands.enqueue(entry, self._queues[queue], waits)

    def _copy(self, _: bytes, number: int, queue: int, *words: int) -> None:
        source, target = self._memory.buffers[words[0]], self._memory.buffers[words[7]]
        operation = transfers.copy(
            source, box_region(*words[1:7]), target, box_region(*words[8:14])
        )
        self._commands.enqueue(QueueEntry(number, operation), self._queues[queue], words[14:])

    def _fill(self, pattern: bytes, number: int, queue: int, buffer: int, *words: int) -> None:
        region, waits = box_region(*words[:6]), words[6:]
        operation = transfers.fill(self._memory.buffers[buffer], region, pattern)
        self._commands.enqueue(QueueEntry(number, operation), self._queues[queue], waits)

    def _mark(self, _: bytes, number: int, queue: int, *words: int) -> None:
        entry = QueueEntry(number, Operation(lambda _: asyncio.sleep(0), "marker", queued=True))
        follows_all, is_barrier = map(bool, words[:2])
        self._commands.enqueue(entry, self._queues[queue], words[2:], follows_all, is_barrier)

    def _launch(
        self, values: bytes, number: int, queue: int, program: int, index: int, *words: int
    ) -> None:
        kernel, dimensions = self._requests.kernel(program, index), words[0]
        offset, size, local = (words[start : start + dimensions] for start in (1, 4, 7))
        first = 1 + _LAUNCH_WORDS
        end = first + 2 * kernel.argument_count
        arguments, waits = self._arguments(words[first:end], values), words[end:]
        try:
            operation = kernel.operation(size, local if local[0] else None, offset, arguments)
        except (TypeError, ValueError) as error:
            self._commands.enqueue(QueueEntry(number, _failing(error)), self._queues[queue], waits)
            return
        entry = QueueEntry(number, operation, lambda: operation.tally.printed)
        self._commands.enqueue(entry, self._queues[queue], waits)
        if self._on_launch:  # last, so that the program hears of the end first
            operation.listen(lambda: self._report(kernel.name, operation))

    def _arguments(self, words: Sequence[int], values: bytes) -> list[Any]:
        arguments: list[Any] = []
        start = 0
        for kind, word in zip(words[::2], words[1::2]):
            if kind == ArgumentKind.VALUE:
                arguments.append(values[start : start + word])
                start += word
            elif kind == ArgumentKind.LOCAL:
                arguments.append(Local(word))
            elif kind == ArgumentKind.IMAGE:
                arguments.append(self._memory.image(word))
            elif kind == ArgumentKind.SAMPLER:
                arguments.append(Sampler.of_numbers(word >> 32, word >> 16 & 0xFFFF, word & 0xFFFF))
            else:
                arguments.append(self._memory.buffers[word] if word else None)
        return arguments

    def _report(self, name: str, operation: Operation) -> None:
        if self._on_launch and not operation.is_cancelled:
            self._on_launch(name, operation.tally)

    def _tell_end(self, entry: QueueEntry) -> None:
        self._late_writes.pop(entry.number, None)
        times = entry.event.times[SUBMITTED], entry.started_at, entry.ended_at
        self._channel.send(
            Message.DONE,
            entry.number,
            entry.status,
            *[int(each * 1e9) for each in times],
            payload=_reason(entry.error) if entry.error else entry.output(),
        )
        if not self._commands.backlog:  # the program is likely to be waiting
            self._channel.flush()
        self._resume_reading()


def _failing(error: Exception) -> Operation:
    """An operation that fails in its turn, for a command that is refused after its call."""

    async def fail(_: Operation) -> None:
        raise ClusterError(str(error))

    return Operation(fail, queued=True)


def _reason(error: BaseException) -> bytes:
    text = str(error) if isinstance(error, ClusterError) else repr(error)
    return text.encode(errors="replace")
