"""Listens for the programs that have loaded the driver, and gives each a session."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
import struct

from ..runtime.context import Context
from .session import DriverSession, LaunchListener

logger = logging.getLogger("clspan")

_CREDENTIALS = struct.Struct("=iII")  # of SO_PEERCRED: process, user and group
_RETRY_SECONDS = 0.5


class DriverServer:
    """Serves a cluster as one OpenCL device, on a Unix socket, to processes of the same user."""

    def __init__(
        self,
        context: Context,
        path: str | os.PathLike[str],
        device_type: str | None = None,
        on_launch: LaunchListener | None = None,
    ) -> None:
        """`on_launch(name, tally)` is called in the event loop, after each launch."""
        self._context, self._device_type, self._on_launch = context, device_type, on_launch
        self._sessions: set[DriverSession] = set()
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(os.fspath(path))
            os.chmod(path, 0o600)
            self._listener.listen(socket.SOMAXCONN)
            self._listener.setblocking(False)
            context.engine.call(self._start)
        except BaseException:
            self._listener.close()
            raise

    def close(self) -> None:
        """Stops listening, cancels what programs have queued, and frees what they hold."""
        with self._listener:
            if not self._context.engine.closed:
                self._context.engine.call(self._stop)

    async def _start(self, _: object) -> None:
        self._accepting = asyncio.create_task(self._accept())

    async def _stop(self, _: object) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        for session in list(self._sessions):
            session.close()

    async def _accept(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
                self._admit(connection)
            except OSError as error:  # most likely for lack of descriptors, which may pass
                logger.warning("clspan: cannot take a program's connection: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)

    def _admit(self, connection: socket.socket) -> None:
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        # Root passes the socket's permissions, and could read this process's memory anyway.
        if _CREDENTIALS.unpack(peer)[1] not in (os.geteuid(), 0):
            return connection.close()
        session = DriverSession(
            self._context, connection, self._device_type, self._on_launch, self._sessions.discard
        )
        self._sessions.add(session)
