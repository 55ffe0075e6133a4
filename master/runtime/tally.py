"""The counts and times that the runtime keeps of one operation, for its report."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from node.wire import MAX_PRINTED

from ..plan.slowness import Cause, Movement, Turn, causes
from .executor import Execution, Member

logger = logging.getLogger("clspan")

_MOST_INTERVALS = 20_000  # from runs; a long fit has millions
_NOTHING: Mapping[int, int] = {}
_COUNTING = threading.RLock()  # several threads may read one report at once


class Interval(NamedTuple):
    """A stretch of a device's time, by `perf_counter`."""

    device: str
    kind: str  # compute, upload, download, or relay: to this device from another node
    start: float
    end: float
    nbytes: int = 0


class Traffic:
    """The bytes that moved for an operation, and when its devices moved them or computed."""

    __slots__ = ("between_nodes", "events", "moved", "received", "sent")

    def __init__(self) -> None:
        self.sent = self.received = self.between_nodes = 0
        self.events: list[Interval] = []
        self.moved: dict[int, int] = {}  # bytes by the id of their buffer, apart from a graph's

    def note_moved(self, buffer: object, nbytes: int) -> None:
        """Says whose bytes have travelled. The totals are counted where they do."""
        self.moved[id(buffer)] = self.moved.get(id(buffer), 0) + nbytes

    def note(self, device: Member, kind: str, started: float, nbytes: int) -> None:
        """Adds a transfer that has just ended."""
        self.events.append(Interval(device.name, kind, started, time.perf_counter(), nbytes))

    def note_execution(self, execution: Execution) -> None:
        """Adds a run that succeeded. Its transfers are drawn just before its launches."""
        members, events = execution.members, self.events
        for device, part, seconds in zip(members, execution.parts, execution.seconds):
            far = (n for sender, n in part.received.items() if members[sender].link != device.link)
            self.between_nodes += sum(far)
            if len(events) < _MOST_INTERVALS:
                start = (end := execution.ends[device.link]) - seconds
                if nbytes := sum(part.received.values()):
                    moving = nbytes / device.link.pipe.bytes_per_second
                    events.append(Interval(device.name, "relay", start - moving, start, nbytes))
                if seconds:
                    events.append(Interval(device.name, "compute", start, end))


class Tally:
    """What an operation has done so far. A run on many devices is counted only if it is read."""

    seconds = 0.0
    retries = duplicates = 0
    fraction_done: float | None = None  # once its tasks have begun
    why_whole: str | None = None
    sums_floats = False  # it combined partial floating-point sums
    printed = b""  # by its kernels, once it has ended
    graph_movements: Sequence[Movement] = ()  # that its command graph makes between nodes
    changed: Sequence[str] = ()  # the arguments whose new values it had to be planned for
    replanning_seconds = 0.0  # that this took
    _told_seconds = 0.0
    _history: tuple[Sequence[Turn], int] = (), 0  # the latest jobs, and how many reach up to it
    _echo: contextvars.Context | None = None

    def __init__(self, label: str = "") -> None:
        self.label = label
        self.started = time.perf_counter()
        self.left_out: dict[str, str] = {}
        self._counts: _Counts | None = None
        self._uncounted: tuple[Execution, Sequence[float]] | None = None

    @property
    def traffic(self) -> Traffic:
        return self._counted().traffic

    @property
    def work(self) -> dict[str, float]:
        return self._counted().work

    @property
    def busy(self) -> dict[str, float]:
        """Each device's seconds in kernels."""
        return self._counted().busy

    @property
    def arithmetics(self) -> set[tuple[str, str, str]]:
        return self._counted().arithmetics

    @property
    def kernel_seconds(self) -> float:
        """How long the busiest device spent in kernels."""
        if (uncounted := self._uncounted) and not self._counts:
            return float(uncounted[0].value[0])
        return max(self.busy.values(), default=0.0)

    @property
    def moved(self) -> Mapping[int, int]:
        """`traffic.moved`, without counting a repeated graph."""
        return self._counts.traffic.moved if self._counts else _NOTHING

    def new_kernel_seconds(self) -> float:
        """What `kernel_seconds` has gained since the last call, as jobs may share a tally."""
        before, self._told_seconds = self._told_seconds, self.kernel_seconds
        return self._told_seconds - before

    def note_history(self, turns: Sequence[Turn]) -> None:
        """Takes the cluster's latest jobs, of which it is the last so far."""
        self._history = turns, len(turns)

    def slowness(self) -> list[Cause]:
        """Finds why the loop that led up to it is slow, if it is."""
        turns, count = self._history
        return causes(turns[:count])

    def explain(self, left_out: dict[str, str], why_whole: str | None) -> None:
        """Takes a plan's reasons for leaving devices out, and for not splitting."""
        self.left_out.update(left_out)
        self.why_whole = why_whole

    def credit(self, device: Member, work: float, seconds: float) -> None:
        counts = self._counted()
        counts.work[device.name] = counts.work.get(device.name, 0) + work
        counts.busy[device.name] = counts.busy.get(device.name, 0) + seconds
        counts.arithmetics.add(device.traits.arithmetic)

    def note_execution(self, execution: Execution, work: Sequence[float]) -> None:
        """Counts a run that succeeded, in which each member did so much work."""
        if self._uncounted:
            self._counted()
        self._uncounted = execution, work
        if execution.printed:
            self.note_printed(execution.printed)

    def echo_printed(self) -> None:
        """Has what its kernels print written to `sys.stdout` before the operation ends."""
        self._echo = contextvars.copy_context()  # by which a notebook knows the cell

    def note_printed(self, parts: Mapping[Any, bytes]) -> None:
        """Takes what each piece of a launch printed, by its place. A repetition adds nothing."""
        if self.printed:
            return
        text = b"".join(parts[place] for place in sorted(parts))
        self.printed = text if len(text) <= MAX_PRINTED else _whole_lines(text[:MAX_PRINTED])
        if self._echo is not None:
            self._echo.run(_write, self.printed)
        if len(text) > MAX_PRINTED:
            logger.warning(
                "clspan: %s printed over %d MiB in one launch; the rest was dropped",
                *(self.label, MAX_PRINTED >> 20),
            )

    def _counted(self) -> _Counts:
        with _COUNTING:
            counts = self._counts = self._counts or _Counts(Traffic(), {}, {}, set())
            if self._uncounted:
                (execution, work), self._uncounted = self._uncounted, None
                counts.traffic.note_execution(execution)
                for device, own, seconds in zip(execution.members, work, execution.seconds):
                    if own:
                        self.credit(device, own, seconds)
        return counts


class _Counts(NamedTuple):
    traffic: Traffic
    work: dict[str, float]
    busy: dict[str, float]
    arithmetics: set[tuple[str, str, str]]


def _whole_lines(text: bytes) -> bytes:
    return text[: text.rfind(b"\n") + 1] or text


def _write(printed: bytes) -> None:
    """As with C's printf, a stream that is closed or broken is no fault of the kernel's."""
    if stream := sys.stdout:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = printed.decode(errors="replace").encode(encoding, "replace").decode(encoding)
        with contextlib.suppress(OSError, ValueError):
            stream.write(text)
            stream.flush()
