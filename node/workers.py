"""The supervisor's handle on a worker: feeds it, and replaces it when it dies."""

from __future__ import annotations

import contextlib
import logging
import os
import selectors
import signal
import socket
import subprocess
import textwrap
import time
from collections import deque
from typing import Any

from . import bootstrap, caches, wire
from .activity import DeviceUse
from .arena import Arena
from .drivers import Found, describe_exit
from .ledger import Ledger
from .limits import Compile, Limits
from .output import ErrorOutput

log = logging.getLogger("clspan")

# How long cancelled work may run on before its worker is killed. That loses nothing on a device
# that computes in the arena, but loses the results in any other device's own memory.
_GRACE_SECONDS = {True: 0.25, False: 3.0}
# Counted in looks rather than seconds, so that a pause of the whole node does not condemn a worker.
_STOPPED_LOOKS = 6
_BACKLOG = 64  # stages, which last a few milliseconds however brief they are
_EXIT_SECONDS = 1  # for a worker that has closed its socket to end by itself


class Worker:
    """Reports the outcome of each ticket, in order, to the ledger."""

    def __init__(
        self,
        device: Found,
        duty: float,
        arena: Arena,
        selector: selectors.BaseSelector,
        ledger: Ledger,
        limits: Limits,
        use: DeviceUse,
    ) -> None:
        self.use = use
        self._device = device
        self._duty = duty
        self._arena = arena
        self._selector = selector
        self._ledger = ledger
        self._limits = limits
        self.shares_memory: bool = device.traits["shares_host_memory"]
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent = bytearray()
        self._waiting_to_send = False
        self._held: deque[Any] = deque()  # a run that waits for transfers, and all behind it
        self._unanswered: deque[Any] = deque()
        self._definitions: dict[int, Any] = {}
        self._cancelled: dict[int, float] = {}  # ticket to deadline, or to 0 until its turn
        self._compile: Compile | None = None
        self._has_compiled = False  # for the run that it is on
        self._past_limits: dict[tuple[Any, ...], str] = {}  # compiles never to be tried again
        self._next_ticket = self._lost_before = self._stopped_looks = 0
        self._next_look = 0.0

    def accept(self, message: Any) -> None:
        if not self._process:
            self._start()  # it takes a while, so not only once the first transfer has ended
        self._held.append(message)
        self._release()

    def cancel(self, tickets: set[int]) -> None:
        if passed_on := tickets.intersection(message[1] for message in self._unanswered):
            self._cancelled = {**dict.fromkeys(passed_on, 0.0), **self._cancelled}
            self._unsent += wire.pack((wire.CANCEL, list(passed_on)))
        if self._held:
            self._held = wire.skipping(self._held, tickets)

    def dismiss(self, tickets: list[int]) -> None:
        if self._process:
            self._unsent += wire.pack((wire.DISMISS, tickets))

    def tend(self) -> None:
        """Sends what the worker can take, and ends it if it is stopped or its work is overdue."""
        if self._held:
            self._release()
        if self._process and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + wire.HEARTBEAT_SECONDS * 0.9
            self._stopped_looks = self._stopped_looks + 1 if _is_stopped(self._process.pid) else 0
            # A process that the driver forked may keep a dead worker's socket open.
            if self._stopped_looks > _STOPPED_LOOKS or self._process.poll() is not None:
                self._replace()
        if self._cancelled or self._compile:
            self._end_if_overdue()
        if self._unsent:
            try:
                del self._unsent[: self._socket.send(self._unsent)]
            except BlockingIOError:
                pass
            except ConnectionError:
                self._unsent.clear()  # `receive` is about to find it dead
        if self._process and self._waiting_to_send != bool(self._unsent):
            self._waiting_to_send = bool(self._unsent)
            interest = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._selector.modify(self._socket, interest, self)

    def receive(self) -> None:
        if self._take_answers() is None:
            assert self._process
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)  # killing it would hide its exit status
            self._replace()

    def stop(self) -> int:
        """Ends the worker and any helpers that its driver started. Returns its exit status."""
        assert self._process
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS, for a zombie
            os.killpg(self._process.pid, signal.SIGKILL)
        status = self._process.wait()
        while self._take_answers():
            pass
        self._selector.unregister(self._socket)
        self._socket.close()
        self._process, self._stopped_looks = None, 0
        self._unsent.clear()
        return status

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def is_compiling(self) -> bool:
        return self._compile is not None

    @property
    def has_backlog(self) -> bool:
        return len(self._unanswered) >= _BACKLOG

    def describe(self, now: float) -> dict[str, Any] | None:
        """What it is doing and has done, or None if it has had no use. Any thread may call this."""
        if not self.use.has_begun:
            return None
        label = None
        with contextlib.suppress(LookupError):  # it is idle, or not on a run
            label = self._ledger.unfinished[self._unanswered[0][1]][0].label
        return {"running": label, "is_compiling": self.is_compiling, **self.use.history(now)}

    def _release(self) -> None:
        """Passes on the messages that no transfer holds back."""
        while self._held:
            message = self._held[0]
            if message[0] in (wire.RUN, wire.SKIP) and (transfers := message[3]):
                if not self._ledger.have_ended(transfers):
                    return
                if message[0] == wire.RUN and (failure := self._ledger.first_failure(message[4])):
                    message = wire.SKIP, message[1], failure, ()
            self._held.popleft()
            if self._needs_no_worker(message):
                self._report(message, None, None)
            else:
                self._pass_on(message)

    def _needs_no_worker(self, message: Any) -> bool:
        """Whether the message is a stage without commands, which can end here and now."""
        if message[0] != wire.RUN or message[7] or self._unanswered:
            return False
        return not self._ledger.first_failure(message[5])

    def _pass_on(self, message: Any) -> None:
        if not self._unanswered and self._process and self._process.poll() is not None:
            self._replace()  # it died idle, which is no fault of this message
        if not self._process:
            self._start()
        if self._has_spoken and not self._unanswered:
            self._output.clear()  # what earlier runs printed says nothing of this one
        if message[0] == wire.DEFINE:
            self._definitions[message[2]] = message
        else:
            if not self._unanswered:
                self.use.begin_work()
            self._unanswered.append(message)
        self._unsent += wire.pack(message)

    def _take_answers(self) -> bool | None:
        """Returns whether any bytes came, or None if no more ever will."""
        try:
            received = self._socket.recv(1 << 16)
        except BlockingIOError:
            return False
        except ConnectionError:
            return None
        self._unpacker.feed(received)
        for answer in self._unpacker:
            self._has_spoken = True
            if answer[0] == wire.COMPILING:
                assert self._process
                self._compile = answer[1] and Compile(answer[1], self._process.pid, self._limits)
                self._has_compiled = True
                continue
            _, failure, value = answer
            if failure and self._has_compiled and failure[0] in (wire.BUILD_FAILED, wire.NO_LAUNCH):
                failure = _blaming_disk(failure)
            self._report(self._unanswered.popleft(), failure, value)
        return True if received else None

    def _report(self, message: Any, failure: Any, value: Any) -> None:
        kind, ticket = message[:2]
        if kind == wire.RELEASE:
            for buffer in message[3]:
                self._arena.release(buffer)
        elif kind == wire.FORGET:
            del self._definitions[message[3]]
            for subject in [each for each in self._past_limits if each[0] == message[3]]:
                del self._past_limits[subject]
        elif value and value[1]:  # small arrays travel back inside the answer
            self.use.note_out(sum(len(each) for each in value[1] if type(each) is bytes))
        if not self._unanswered:
            self.use.end_work(bool(self._held))
        self._cancelled.pop(ticket, None)
        self._next_ticket, self._has_compiled = ticket + 1, False
        self._ledger.end(ticket, failure, value, is_inherited=True)

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._output, self._has_spoken = ErrorOutput(), False
        with theirs, open(self._output.descriptor, "wb") as errors:
            self._process = subprocess.Popen(
                [*bootstrap.command("worker"), str(theirs.fileno()), str(os.getpid())],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", **self._device.environment},
                pass_fds=[theirs.fileno(), self._arena.descriptor],
                stdin=subprocess.DEVNULL,
                stderr=errors,
                start_new_session=True,  # Ctrl-C in the service's terminal is for the supervisor
            )
        self._socket.setblocking(False)
        self._selector.register(self._socket, selectors.EVENT_READ, self)
        self._waiting_to_send = False
        self._unpacker: Any = wire.unpacker()
        setup = {
            **self._device._asdict(),
            "arena": self._arena.descriptor,
            "duty": self._duty,
            "failures": self._ledger.failures,
            "lost_before": self._lost_before,
            "past_limits": self._past_limits,
            "cache_bytes": self._limits.cache_bytes,
        }
        for message in [(wire.SET_UP, setup), *self._definitions.values(), *self._unanswered]:
            self._unsent += wire.pack(message)

    def _end_if_overdue(self) -> None:
        """Ends the worker if it has spent too long on a cancelled run, or passed a limit."""
        while self._take_answers():  # so that what is judged is what it is doing now
            pass
        ticket = self._unanswered[0][1] if self._unanswered else None
        if self._compile and (excess := self._compile.excess()):
            self._past_limits[self._compile.subject] = text = self._with_defect(excess)
            log.warning("on %s, %s", self._device, text)
            self._replace((wire.BUILD_FAILED, text, ticket))
        elif ticket in self._cancelled:
            # The grace period starts with the run's turn, however long it was queued.
            now = time.monotonic()
            self._cancelled[ticket] = (
                self._cancelled[ticket] or now + _GRACE_SECONDS[self.shares_memory]
            )
            if self._cancelled[ticket] < now:
                self._replace(wire.cancellation(ticket))

    def _with_defect(self, text: str) -> str:
        defect = self._device.traits["defect"]
        return f"{text}. {defect}" if defect else text

    def _failure_of(self, run: Any, fate: str, status: int) -> tuple[str, str, int]:
        """Why a run failed, given how its worker ended."""
        ticket, limit = run[1], run[6]
        if ticket in self._cancelled:
            return wire.cancellation(ticket)
        if status == -signal.SIGALRM and limit:
            return wire.TIMED_OUT, f"ran past the limit of {limit:g} s", ticket
        text, output = f"its worker {fate}", self._output.last_lines()
        if self._compile:
            text += "" if self._compile.is_at_launch else " while compiling"
            text = self._with_defect(text)
        log.warning("on %s, %s", self._device, text)
        if output:
            text += ". Its output ended with:\n" + textwrap.indent(output, "    ")
        failure = wire.CRASHED, text, ticket
        return _blaming_disk(failure) if self._compile or not self._has_spoken else failure

    def _replace(self, verdict: Any = None) -> None:
        """Fails the batch that was running. A new worker takes up those that had not begun.

        `verdict` is the failure of the run for which the supervisor ends a live worker.
        """
        was_stopped, status = self._stopped_looks > _STOPPED_LOOKS, self.stop()
        fate = "was stopped by a signal" if was_stopped else describe_exit(status)
        if self._unanswered:
            culprit = self._unanswered.popleft()
            kind, ticket = culprit[:2]
            if kind != wire.RUN:
                failure = culprit[2] if kind == wire.SKIP else None
            elif verdict and verdict[2] == ticket:
                failure = verdict
            else:  # under a verdict, the condemned run ended just in time, and this may have begun
                fate = "was ended to stop an earlier run" if verdict else fate
                failure = self._failure_of(culprit, fate, status)
            self._report(culprit, failure, None)
        self._compile = None
        if not self.shares_memory:
            self._lost_before = self._next_ticket
        # They keep their places: a run's end tells others that all before it have ended too.
        self._unanswered = wire.skipping(self._unanswered, self._cancelled)
        self._cancelled.clear()
        while self._unanswered and self._unanswered[0][0] == wire.SKIP:
            skipped = self._unanswered.popleft()
            self._report(skipped, skipped[2], None)
        if self._unanswered:
            self._start()


def _is_stopped(child: int) -> bool:
    """A stop under a debugger is reported to the debugger instead, and so does not count."""
    with contextlib.suppress(AttributeError, ChildProcessError):  # macOS; it has ended
        return bool(os.waitid(os.P_PID, child, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return False


def _blaming_disk(failure: Any) -> Any:
    """A compiler that cannot write fails in many ways, and few of them say why."""
    if cause := caches.full_disk():
        return wire.NO_LAUNCH, f"{cause}\n{failure[1]}", failure[2]
    return failure
