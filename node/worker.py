"""The process that drives one device for one master. Only this and `probe` load OpenCL."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import resource
import signal
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyopencl as cl

from . import bootstrap, caches, scalars, wire
from .buffers import Buffers
from .capture import Capture
from .drivers import POCL
from .images import Images
from .prepared import PreparedLaunch, PreparedStages
from .printed import may_print
from .programs import BuildFailure, Programs

_POCL_SMALL_GRID = 65535
# These devices run a kernel inside the call that enqueues it, so its compile cannot be told apart.
_POCL_SYNCHRONOUS = "basic", "cpu-minimal"
_READ_AHEAD_SECONDS = 0.001  # between reads, as a system call would slow each tiny launch
_CACHED_BYTES = 16 << 10  # longer stages are parsed anew, so that the cache stays small
_BAD_GROUP = cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.INVALID_WORK_ITEM_SIZE


@functools.lru_cache(maxsize=256)
def _parse(packed: bytes) -> Any:
    return wire.unpack(packed) if packed else ()


def _slot_value(tables: Any, table: int, slot: int, offset: int = 0) -> Any:
    """A buffer's reference gains the offset, if the kernel's pointer is not to its start."""
    return (*tables[table][slot], offset) if offset else tables[table][slot]


class _BadGroup(Exception):
    """The driver refuses a launch's local size."""


class Interpreter:
    """Runs stages of commands, each to its end, so that a crash has exactly one culprit."""

    def __init__(self, setup: dict[str, Any], tell: Callable[[Any], None]) -> None:
        """`tell` sends the supervisor a message."""
        traits = setup["traits"]
        self._tell = tell
        self._trimmer = None
        if traits["platform"] == POCL:
            slot = caches.claim()
            os.environ["POCL_CACHE_DIR"] = str(slot)
            self._trimmer = caches.Trimmer(slot, setup["cache_bytes"])
        device = cl.get_platforms()[setup["platform"]].get_devices()[setup["device"]]
        self._context = cl.Context([device])  # on Intel's runtime, a queue does not keep it alive
        self._queue = cl.CommandQueue(self._context)
        self._lost_before: int = setup["lost_before"]
        self._failures: dict[int, Any] = setup["failures"]
        self._duty: float = setup["duty"]
        self._cpu_threads: int = traits["compute_units"] if traits["type"] == "cpu" else 0
        is_synchronous = traits["model"].startswith(_POCL_SYNCHRONOUS)
        self._compiles_at_launch = traits["platform"] == POCL and not is_synchronous
        self._is_this_cpu: bool = traits["shares_host_memory"]
        self._past_limits: dict[tuple[Any, ...], str] = setup["past_limits"]
        self._compiled: set[tuple[Any, ...]] = set()
        self._launched: list[Any] = []
        self._printing: set[int] = set()  # the programs that may print
        self._capture = Capture()
        self._rest = self._compile_seconds = self._compile_cpu_seconds = 0.0
        self.programs = Programs(self._queue, traits)
        self._prepared = PreparedStages(self.programs, self._printing)
        self.buffers = Buffers(
            self._queue, setup["arena"], traits["shares_host_memory"], self._lost_before > 0
        )
        self._images = Images(self._queue, self.buffers)

    def run(
        self, ticket: int, tables: Any, after: Any, limit: float | None, packed: bytes
    ) -> tuple[Any, Any]:
        """Runs a stage, with its slots' values from `tables`. Returns (failure, value)."""
        failure = self._inherited_failure(after)
        if not failure:
            prepared = self._prepared.find(packed, tables[wire.PROGRAMS])
            commands: Any = prepared
            if not commands:
                commands = _parse(packed) if len(packed) < _CACHED_BYTES else wire.unpack(packed)
            try:
                value = self._run_timed(limit, commands, tables)
                if not prepared:
                    self._prepared.note_success(packed, tables[wire.PROGRAMS], commands)
                return None, value
            except BuildFailure as error:
                failure = wire.BUILD_FAILED, str(error), ticket
            except scalars.DoesNotFit as error:
                failure = wire.BAD_VALUE, str(error), ticket
            except (_BadGroup, cl.Error, OSError, MemoryError) as error:
                kind = wire.NO_LAUNCH if prepared or commands[-1][0] == "launch" else wire.REFUSED
                failure = wire.BAD_GROUP if type(error) is _BadGroup else kind, str(error), ticket
                self._queue.finish()
            finally:
                self._launched.clear()
                if self._capture.is_on:  # the stage failed
                    self._capture.stop()
                if limit:
                    signal.setitimer(signal.ITIMER_REAL, 0)
        self._failures[ticket] = failure
        return failure, None

    def skip(self, ticket: int, failure: Any) -> None:
        self._failures[ticket] = failure

    def dismiss(self, tickets: Any) -> None:
        for ticket in tickets:
            self._failures.pop(ticket, None)

    def define(self, program: int, text: str, options: str, check: Any) -> None:
        self.programs.define(program, text, options, check)
        if may_print(text, options):
            self._printing.add(program)

    def forget(self, program: int) -> None:
        self._printing.discard(program)
        self._prepared.forget(program)
        self.programs.forget(program)
        self._compiled = {variant for variant in self._compiled if variant[0] != program}

    def trim_cache(self) -> None:
        """Call this between runs, when the driver is using no file."""
        seconds, self._compile_seconds = self._compile_seconds, 0.0
        if seconds and self._trimmer:
            self._trimmer.after_compile(seconds)

    def _inherited_failure(self, after: Any) -> Any:
        for earlier in after:
            if earlier in self._failures:
                return self._failures[earlier]
            if earlier < self._lost_before:
                return wire.LOST, "its data was in a worker that ended", self._lost_before
        return None

    def _run_timed(
        self, limit: float | None, commands: Any, tables: Any
    ) -> tuple[float, list[Any], bytes]:
        """Returns the seconds that the commands took, their values, and what they printed."""
        if limit:
            signal.setitimer(signal.ITIMER_REAL, limit)  # SIGALRM ends the process
        self._compile_seconds = self._compile_cpu_seconds = 0.0
        started, cpu_started = time.perf_counter(), self._duty < 1 and time.process_time()
        values = []
        for command in commands:
            if type(command) is PreparedLaunch:
                self.buffers.with_room(self._launch_prepared, command, tables)
                continue
            name, fields, *launch = command
            arguments = [self._bound(tables, field) for field in fields]
            if name == "launch":
                program = tables[wire.PROGRAMS][launch[0]]
                self.buffers.with_room(self._launch, program, *launch[1:], arguments)
            elif name == "describe":
                values.append(self.buffers.with_room(self._describe, *arguments))
                return 0.0, values, b""
            elif name == "prepare":  # like compiling, it is not the device's work
                self.buffers.prepare(*arguments)
                return 0.0, values, b""
            else:
                self._queue.finish()  # the host is about to touch what kernels use
                values.append(self.buffers.with_room(getattr(self.buffers, name), *arguments))
        self._queue.finish()
        for event in self._launched:  # `finish` need not tell of a launch that failed
            if (status := event.command_execution_status) < 0:
                # PoCL gives -1 for any failure, which would read as DEVICE_NOT_FOUND.
                name = "no reason given" if status == -1 else cl.status_code.to_string(status, "%d")
                raise OSError(f"the launch failed: {name}")
        seconds = time.perf_counter() - started - self._compile_seconds
        if self._duty < 1:
            if limit:
                signal.setitimer(signal.ITIMER_REAL, 0)
            seconds = self._idle(seconds, time.process_time() - cpu_started)
        return seconds, values, self._capture.stop() if self._capture.is_on else b""

    def _bound(self, tables: Any, field: Any) -> Any:
        """Puts the values of slots into one of a command's fields."""
        if type(field) is tuple:
            return _slot_value(tables, *field)
        if type(field) is not dict or "buffer" not in field:
            return field
        buffer = _slot_value(tables, *field["buffer"])
        if "value" not in field:
            return {**field, "buffer": buffer}
        self._queue.finish()
        span = wire.SPAN.pack(0, np.dtype(field["value"][0]).itemsize)
        content = self.buffers.with_room(self.buffers.read, buffer, span)
        return scalars.converted(content, *field["value"])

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

    def _describe(self, program: int) -> dict[str, Any]:
        with self._compiling((program,)):
            return self.programs.describe(program)

    def _launch(self, program: int, name: str, *launch: Any) -> None:
        if not self.programs.is_built(program):
            with self._compiling((program,)):
                self.programs.kernels(program)
        kernel = self.programs.kernels(program)[name]
        if program in self._printing:
            self._capture.start()
        global_size, local_size, offset, _ = launch
        variant = program, name, local_size, any(offset or ()), max(global_size) < _POCL_SMALL_GRID
        if variant in self._compiled or not self._compiles_at_launch:
            self._enqueue(kernel, launch)
            return
        # PoCL's other devices may not say that a kernel is running until it has ended.
        with self._compiling(variant, is_watched=self._is_this_cpu):
            event = self._enqueue(kernel, launch)
            self._queue.flush()
            while event.command_execution_status > cl.command_execution_status.RUNNING:
                time.sleep(0.0002)
        if event.command_execution_status >= 0:  # or PoCL will compile it again
            self._compiled.add(variant)

    def _launch_prepared(self, launch: PreparedLaunch, tables: Any) -> None:
        kernel, sizes, slots = launch
        for number, slot in slots:
            if type(value := _slot_value(tables, *slot)) is bytes:
                kernel._set_arg_buf(number, value)
            else:
                kernel.set_arg(number, self.buffers.on_device(value))
        self._launched.append(cl.enqueue_nd_range_kernel(self._queue, kernel, *sizes))

    def _enqueue(self, kernel: Any, launch: Any) -> Any:
        try:
            event = self.programs.enqueue(kernel, launch, self._find_object)
            self._images.store()
        except cl.Error as error:
            if not (reason := launch[1] and _group_fault(error, kernel, self._queue, launch[1])):
                raise
            raise _BadGroup(f"{reason} ({cl.status_code.to_string(error.code)})") from None
        finally:
            self._images.release()
        self._launched.append(event)
        return event

    def _find_object(self, given: Any) -> Any:
        return (self.buffers.on_device if type(given) is tuple else self._images.argument)(given)

    @contextlib.contextmanager
    def _compiling(self, subject: tuple[Any, ...], is_watched: bool = True) -> Iterator[None]:
        """Compiling has limits of its own, which the supervisor enforces.

        It counts towards neither the run's time limit nor the device's measured speed.
        """
        if excess := self._past_limits.get(subject):
            raise BuildFailure(excess)
        self._queue.finish()
        remaining, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        started, cpu_started = time.perf_counter(), time.process_time()
        if self._trimmer:
            self._trimmer.before_compile()
        self._tell((wire.COMPILING, subject if is_watched else None))
        try:
            yield
        finally:
            self._tell((wire.COMPILING, None))
            self._compile_seconds += time.perf_counter() - started
            self._compile_cpu_seconds += time.process_time() - cpu_started
            signal.setitimer(signal.ITIMER_REAL, remaining)


def _group_fault(error: Any, kernel: Any, queue: Any, local_size: tuple[int, ...]) -> str | None:
    """What is wrong with the local size, if that is why a launch was refused."""
    # A group that needs too many registers is refused so, but so is a launch that lacks memory.
    lacks_resources = error.code == cl.status_code.OUT_OF_RESOURCES
    if not (error.code in _BAD_GROUP or lacks_resources) or "NDRange" not in error.routine:
        return None
    device = queue.device
    limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    if (items := math.prod(local_size)) > limit:
        return f"a work-group of {items} is too large: its limit is {limit}"
    limits = tuple(device.max_work_item_sizes)
    if any(size > most for size, most in zip(local_size, limits)):
        return f"work-group {local_size} is too large: its limits are {limits}"
    return None if lacks_resources else f"its driver refuses work-group {local_size}"


def _messages(supervisor: socket.socket) -> Iterator[Any]:
    """Reads ahead, so that a run that was cancelled while it was queued never begins."""
    unpacker = wire.unpacker()
    queued: deque[Any] = deque()
    next_read = 0.0
    while True:
        while queued and time.monotonic() < next_read:
            yield queued.popleft()
        try:
            received = supervisor.recv(1 << 16, socket.MSG_DONTWAIT if queued else 0)
        except BlockingIOError:
            next_read = time.monotonic() + _READ_AHEAD_SECONDS
            yield queued.popleft()
            continue
        if not received:
            return
        unpacker.feed(received)
        for message in unpacker:
            if message[0] == wire.CANCEL:
                queued = wire.skipping(queued, set(message[1]))
            else:
                queued.append(message)


def _serve(supervisor: socket.socket) -> None:
    def tell(message: Any) -> None:
        supervisor.sendall(wire.pack(message))

    messages = _messages(supervisor)
    _, setup = next(messages)
    os.set_inheritable(setup["arena"], False)
    interpreter = Interpreter(setup, tell)
    for kind, *fields in messages:
        if kind == wire.RUN:
            ticket, tables, _, _, *stage = fields
            tell((ticket, *interpreter.run(ticket, tables, *stage)))
            interpreter.trim_cache()
        elif kind == wire.SKIP:
            ticket, failure, _ = fields
            interpreter.skip(ticket, failure)
            tell((ticket, failure, None))
        elif kind == wire.RELEASE:
            ticket, _, buffers = fields
            for buffer in buffers:
                interpreter.buffers.drop(buffer)
            tell((ticket, None, None))
        elif kind == wire.DEFINE:
            interpreter.define(*fields[1:])
        elif kind == wire.DISMISS:
            interpreter.dismiss(*fields)
        elif kind == wire.FORGET:
            ticket, _, program = fields
            interpreter.forget(program)
            tell((ticket, None, None))


def main() -> None:
    bootstrap.end_with_parent(int(sys.argv[2]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would hold every array
    supervisor = socket.socket(fileno=int(sys.argv[1]))
    supervisor.set_inheritable(False)  # or a compiler's helper would keep it open
    try:
        _serve(supervisor)
    except ConnectionError:
        pass
    except Exception:
        traceback.print_exc()
        os._exit(1)  # an orderly exit would wait for the driver, which may be stuck
