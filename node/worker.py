"""The process that drives one device for one master. Only this and `probe` load OpenCL."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from typing import Any

import pyopencl as cl

from . import bootstrap, caches, wire
from .buffers import Buffers
from .drivers import POCL
from .programs import BuildFailure, Programs

_POCL_SMALL_GRID = 65535


class Executor:
    """Runs batches of commands, each to its end, so that a crash has exactly one culprit."""

    def __init__(self, setup: dict[str, Any]) -> None:
        device = cl.get_platforms()[setup["platform"]].get_devices()[setup["device"]]
        traits = setup["traits"]
        self._context = cl.Context([device])  # on Intel's runtime, a queue does not keep it alive
        self._queue = cl.CommandQueue(self._context)
        self._lost_before: int = setup["lost_before"]
        self._failures: dict[int, Any] = setup["failures"]
        self._duty: float = setup["duty"]
        self._cpu_threads: int = traits["compute_units"] if traits["type"] == "cpu" else 0
        self._compiles_at_launch = traits["platform"] == POCL
        self._compiled: set[tuple[Any, ...]] = set()
        self._launched: list[Any] = []
        self._rest = self._compile_seconds = self._compile_cpu_seconds = 0.0
        self.programs = Programs(self._queue, traits)
        self.buffers = Buffers(
            self._queue, setup["arena"], traits["shares_host_memory"], self._lost_before > 0
        )

    def run(self, ticket: int, after: Any, limit: float | None, commands: Any) -> tuple[Any, Any]:
        """Returns (failure, value)."""
        failure = self._inherited_failure(after)
        if not failure:
            try:
                return None, self._run_timed(limit, commands)
            except BuildFailure as error:
                failure = wire.BUILD_FAILED, str(error), ticket
            except (cl.Error, OSError, MemoryError) as error:
                failure = wire.REFUSED, str(error), ticket
                self._queue.finish()
            finally:
                self._launched.clear()
                if limit:
                    signal.setitimer(signal.ITIMER_REAL, 0)
        self._failures[ticket] = failure
        return failure, None

    def skip(self, ticket: int, failure: Any) -> None:
        self._failures[ticket] = failure

    def dismiss(self, tickets: Any) -> None:
        for ticket in tickets:
            self._failures.pop(ticket, None)

    def forget(self, program: int) -> None:
        self.programs.forget(program)
        self._compiled = {variant for variant in self._compiled if variant[0] != program}

    def _inherited_failure(self, after: Any) -> Any:
        for earlier in after:
            if earlier in self._failures:
                return self._failures[earlier]
            if earlier < self._lost_before:
                return wire.LOST, "its data was in a worker that ended", self._lost_before
        return None

    def _run_timed(self, limit: float | None, commands: Any) -> tuple[float, list[Any]]:
        if limit:
            signal.setitimer(signal.ITIMER_REAL, limit)  # SIGALRM ends the process
        self._compile_seconds = self._compile_cpu_seconds = 0.0
        started, cpu_started = time.perf_counter(), time.process_time()
        values = []
        for name, *arguments in commands:
            if name == "launch":
                self.buffers.with_room(self._launch, *arguments)
            elif name == "describe":
                values.append(self.buffers.with_room(self.programs.describe, *arguments))
                return 0.0, values
            elif name == "prepare":  # like compiling, it is not the device's work
                self.buffers.prepare(*arguments)
                return 0.0, values
            else:
                self._queue.finish()  # the host is about to touch what kernels use
                values.append(self.buffers.with_room(getattr(self.buffers, name), *arguments))
        self._queue.finish()
        for event in self._launched:  # `finish` need not tell of a launch that failed
            if (status := event.command_execution_status) < 0:
                raise OSError(f"the launch failed: {cl.status_code.to_string(status, '%d')}")
        seconds = time.perf_counter() - started - self._compile_seconds
        if self._duty < 1:
            if limit:
                signal.setitimer(signal.ITIMER_REAL, 0)
            seconds = self._idle(seconds, time.process_time() - cpu_started)
        return seconds, values

    def _idle(self, seconds: float, cpu_seconds: float) -> float:
        """Rests so that the device works `duty` of the time. Returns the time with the rest."""
        working = seconds
        if self._cpu_threads:
            working = (cpu_seconds - self._compile_cpu_seconds) / self._cpu_threads
        period = max(working / self._duty, seconds)
        self._rest += period - seconds
        if self._rest > 0.002:  # shorter sleeps overshoot
            started = time.perf_counter()
            time.sleep(self._rest)
            self._rest -= time.perf_counter() - started
        return period

    def _launch(self, program: int, name: str, *launch: Any) -> None:
        if not self.programs.is_built(program):
            with self._compiling():
                self.programs.kernels(program)
        kernel = self.programs.kernels(program)[name]
        global_size, local_size, offset, _ = launch
        variant = program, name, local_size, any(offset or ()), max(global_size) < _POCL_SMALL_GRID
        if variant in self._compiled or not self._compiles_at_launch:
            self._launched.append(self.programs.enqueue(kernel, launch, self.buffers.on_device))
            return
        self._compiled.add(variant)
        with self._compiling():
            event = self.programs.enqueue(kernel, launch, self.buffers.on_device)
            self._launched.append(event)
            self._queue.flush()
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(0.0002)

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """Compiling counts towards neither the time limit nor the device's measured speed."""
        self._queue.finish()
        remaining, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        started, cpu_started = time.perf_counter(), time.process_time()
        yield
        self._compile_seconds += time.perf_counter() - started
        self._compile_cpu_seconds += time.process_time() - cpu_started
        signal.setitimer(signal.ITIMER_REAL, remaining)


def _messages(supervisor: socket.socket) -> Iterator[Any]:
    unpacker = wire.unpacker()
    while received := supervisor.recv(1 << 16):
        unpacker.feed(received)
        yield from unpacker


def main() -> None:
    bootstrap.end_with_parent(int(sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold every array
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    messages = _messages(supervisor)
    setup = next(messages)
    if setup["traits"]["platform"] == POCL:
        os.environ["POCL_CACHE_DIR"] = str(caches.claim())
    executor = Executor(setup)
    with contextlib.suppress(ConnectionError):
        for kind, *fields in messages:
            if kind == wire.RUN:
                ticket, _, _, *batch = fields
                supervisor.sendall(wire.pack((ticket, *executor.run(ticket, *batch))))
            elif kind == wire.SKIP:
                ticket, failure, _ = fields
                executor.skip(ticket, failure)
                supervisor.sendall(wire.pack((ticket, failure, None)))
            elif kind == wire.RELEASE:
                ticket, _, buffers = fields
                for buffer in buffers:
                    executor.buffers.drop(buffer)
                supervisor.sendall(wire.pack((ticket, None, None)))
            elif kind == wire.DEFINE:
                executor.programs.define(*fields[1:])
            elif kind == wire.DISMISS:
                executor.dismiss(*fields)
            elif kind == wire.FORGET:
                ticket, _, program = fields
                executor.forget(program)
                supervisor.sendall(wire.pack((ticket, None, None)))
