"""Moves array bytes between the master's memory and a node's buffers."""

from __future__ import annotations

import asyncio
import ctypes
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from node import spans, wire
from node.arena import map_buffer

from ..plan.graphs import packed_spans
from ..plan.rates import Rate
from ..plan.regions import Region
from .outcome import in_thread
from .speeds import Trunk

Bytes = NDArray[np.uint8]

_PIECE_BYTES = 8 << 20  # a cancelled transfer stops between pieces
_CLEARLY_SLOWER = 0.55  # links of one kind measure this differently, which plans should not follow
THREAD_BYTES = 4 << 20  # a smaller copy takes little longer than starting a thread


def copy_bytes(target: Bytes, to: Region, source: Bytes, origin: Region) -> None:
    """Copies the bytes at `origin`, in order, to the equally many at `to`."""
    spans.copy(target, to.spans, source, origin.spans)


async def copy_aside(target: Bytes, to: Region, source: Bytes, origin: Region) -> None:
    """`copy_bytes`, without holding up the event loop."""
    if to.nbytes < THREAD_BYTES:
        copy_bytes(target, to, source, origin)
    else:
        await in_thread(lambda: copy_bytes(target, to, source, origin))


class Pipe(Protocol):
    """Moves bytes between `there` in a node's buffer (id, size, ...) and `here` in `memory`."""

    @property
    def bytes_per_second(self) -> float: ...

    async def upload(
        self, buffer: tuple[int, ...], there: Region, memory: Bytes, here: Region
    ) -> None: ...

    async def download(
        self, buffer: tuple[int, ...], there: Region, memory: Bytes, here: Region
    ) -> None: ...

    def forget(self, buffer: int) -> None: ...

    def close(self) -> None: ...


class SharedPipe:
    """To a node on this machine, whose arena the master maps."""

    bytes_per_second = 4e9

    def __init__(self, arena: int) -> None:
        self._arena: int | None = arena
        self._views: dict[int, Bytes] = {}

    async def upload(
        self, buffer: tuple[int, ...], there: Region, memory: Bytes, here: Region
    ) -> None:
        await copy_aside(self.view(buffer), there, memory, here)

    async def download(
        self, buffer: tuple[int, ...], there: Region, memory: Bytes, here: Region
    ) -> None:
        await copy_aside(memory, here, self.view(buffer), there)

    def view(self, buffer: tuple[int, ...]) -> Bytes:
        if self._arena is None:
            raise ConnectionResetError("the node is gone")
        if buffer[0] not in self._views:
            self._views[buffer[0]] = np.frombuffer(map_buffer(self._arena, *buffer[:2]), np.uint8)
        return self._views[buffer[0]]

    def forget(self, buffer: int) -> None:
        self._views.pop(buffer, None)

    def close(self) -> None:
        self._views.clear()
        if self._arena is not None:
            os.close(self._arena)
            self._arena = None


def _interrupt(stream: socket.socket) -> None:
    """Makes a send or receive in another thread fail, even if the node is frozen."""
    wire.hang_up(stream)
    if sys.platform == "win32" and stream.fileno() >= 0:  # there, that only fails later calls
        ctypes.windll.kernel32.CancelIoEx(ctypes.c_void_p(stream.fileno()), None)


class SocketPipe:
    """A connection for each direction, since two threads must never share a TLS socket."""

    def __init__(self, up: socket.socket, down: socket.socket) -> None:
        self.trunk = Trunk()  # replaced by its cluster's
        self._rate = Rate()
        self._streams = {wire.UPLOAD: up, wire.DOWNLOAD: down}
        self._turns: dict[str, asyncio.Lock] = {}
        self._in_use = {kind: threading.Lock() for kind in self._streams}

    @property
    def bytes_per_second(self) -> float:
        best = self.trunk.untried_link()
        own = self._rate.current(best, time.monotonic())
        return own if own < _CLEARLY_SLOWER * best else best

    async def upload(
        self, buffer: tuple[int, ...], there: Region, memory: Bytes, here: Region
    ) -> None:
        await self._transfer(wire.UPLOAD, buffer[0], there, memory, here)

    async def download(
        self, buffer: tuple[int, ...], there: Region, memory: Bytes, here: Region
    ) -> None:
        await self._transfer(wire.DOWNLOAD, buffer[0], there, memory, here)

    def forget(self, buffer: int) -> None:
        """Nothing of a remote buffer is kept here."""

    def close(self) -> None:
        for kind, stream in self._streams.items():
            _interrupt(stream)
            with self._in_use[kind]:  # soon free, now that its thread cannot block
                stream.close()

    async def _transfer(
        self, kind: str, buffer: int, there: Region, memory: Bytes, here: Region
    ) -> None:
        cancelled = threading.Event()

        def move() -> None:
            with self._in_use[kind]:
                self._move(kind, buffer, there, memory.data, here, cancelled.is_set)

        turn = self._turns.setdefault(kind, asyncio.Lock())
        async with turn, self.trunk.slot(kind, there.nbytes, self.bytes_per_second):
            with self.trunk.carrying(kind, there.nbytes, self._rate):
                await in_thread(move, cancelled.set)

    def _move(
        self,
        kind: str,
        buffer: int,
        there: Region,
        memory: memoryview,
        here: Region,
        is_cancelled: Callable[[], bool],
    ) -> None:
        stream, done = self._streams[kind], 0
        for piece, ours in there.paired_pieces(here, wire.MAX_SPANS, _PIECE_BYTES):
            done += piece.nbytes
            last = done == there.nbytes or is_cancelled()
            acknowledge = last and kind == wire.UPLOAD
            wire.send_message(stream, (kind, buffer, packed_spans(piece), acknowledge))
            carry = wire.send_spans if kind == wire.UPLOAD else wire.receive_spans
            carry(stream, memory, ours.spans.tolist())
            if acknowledge:
                wire.receive_message(stream)
            if last:
                return
