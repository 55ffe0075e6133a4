"""Starts nodes on this machine. They need no key: nothing but this master can reach them."""

from __future__ import annotations

import os
import socket
import subprocess
import threading

from node import bootstrap, wire

from ..errors import NoNodesError
from ..net.dial import SessionSockets
from ..net.pipes import SharedPipe

_STOP_SECONDS = 2


class LocalNodes:
    """`count` nodes that share this machine's cores and memory."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._environment = dict(os.environ)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._stopped = False
        self._lock = threading.Lock()

    def start(self, number: int) -> SessionSockets:
        """Starts one node, and returns the session with it."""
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._spawn(theirs, number)
            description = wire.receive_message(ours)
            if "error" in description:
                raise NoNodesError(description["error"])
            _, (arena,), _, _ = socket.recv_fds(ours, 1, 1)
        except BaseException:
            ours.close()
            raise
        os.set_inheritable(arena, False)
        return SessionSockets("local", description, ours, SharedPipe(arena))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _spawn(self, control: socket.socket, number: int) -> None:
        arguments = map(str, [control.fileno(), os.getpid(), number, self.count])
        with self._lock:
            if self._stopped:
                raise NoNodesError("the cluster was closed")
            self._processes = [process for process in self._processes if process.poll() is None]
            process = subprocess.Popen(
                [*bootstrap.command("private"), *arguments],
                env=self._environment,
                pass_fds=[control.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C cancels a call; it must not end the node
            )
            self._processes.append(process)
