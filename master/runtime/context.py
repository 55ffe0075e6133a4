"""What a call needs in order to run: the runtime, and the devices that it may use."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from ..plan.hardware import Device
from .execute.job import Job
from .fleet import Fleet, Scope
from .memory.buffer import Buffer
from .queue.backlog import ProgressBar
from .queue.engine import Engine
from .queue.operation import Operation
from .recovery.computations import JobCall
from .recovery.durable import durable
from .recovery.journal import Journal
from .report import Run
from .tally import Tally


class KeepAlive:
    """Shared by a cluster, its views, programs and arrays. The cluster closes when it is freed."""


@dataclass(frozen=True)
class Context:
    """The runtime of a cluster, and the scope of that cluster or of a view of it."""

    engine: Engine
    journal: Journal
    fleet: Fleet
    scope: Scope
    keep_alive: KeepAlive = field(default_factory=KeepAlive)
    per_thread: threading.local = field(default_factory=threading.local)
    memos: dict[Any, Any] = field(default_factory=dict)  # what operations keep between jobs
    # Objects with state on the nodes, which their `withdraw` fetches before an orderly close.
    state_holders: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

    @classmethod
    def start(cls, scope: Scope, new_progress: Callable[[], ProgressBar]) -> Context:
        """Starts a runtime that has no nodes yet."""
        fleet = Fleet()
        journal = Journal(fleet, scope)
        return cls(Engine(journal, new_progress), journal, fleet, scope)

    @functools.cached_property
    def lasting_scope(self) -> Scope:
        """This scope while it has a device, and otherwise the nearest around it that has."""
        fleet, own = self.fleet, self.scope

        def admits(device: Device) -> object:
            scope = own
            while scope.outer and not fleet.within(scope):
                scope = scope.outer
            return scope.admits(device)

        return dataclasses.replace(own, admits=admits, outer=None) if own.outer else own

    def operation(
        self,
        job: Job,
        label: str,
        reads: Collection[Buffer],
        writes: Collection[Buffer],
        tally: Tally | None = None,
    ) -> Operation:
        """An operation that runs the job, for a caller that wants to use it as an event."""
        scope = self.scope
        if scope.outer and durable((*reads, *writes)) and self.fleet.within(scope):
            scope = self.lasting_scope  # or losing the view's nodes would lose the arrays
        call = JobCall(job, label, reads, writes, self.fleet, scope, self.lasting_scope)
        operation = call.operation(self.journal, tally)
        operation.name_of = job.name_of
        return operation

    def run(
        self,
        job: Job,
        label: str,
        reads: Collection[Buffer],
        writes: Collection[Buffer],
        part_of: tuple[Tally, ProgressBar] | None = None,
    ) -> Run:
        """Queues the job if it touches only cluster arrays, and otherwise waits for it.

        The jobs of one call share the tally and the bar that they are `part_of`.
        """
        tally, progress = part_of or (None, None)
        operation = self.operation(job, label, reads, writes, tally)
        if tally:
            tally.fraction_done, operation.name_of = 0, None  # the loop is not the caller's
        return self.submit(operation, progress)

    def skip(self, label: str, reads: Collection[Buffer] = ()) -> Run:
        """Returns the run of a call that has no work to do. It still fails if its inputs have."""
        return self.submit(self.skipped(label, reads))

    def skipped(self, label: str, reads: Collection[Buffer], queued: bool = False) -> Operation:
        """The operation that `skip` submits."""

        async def check(_: Operation) -> None:
            for buffer in reads:
                buffer.raise_if_lost()

        return Operation(check, label, reads, queued=queued)

    def submit(self, operation: Operation, progress: ProgressBar | None = None) -> Run:
        """Submits an operation, and makes its report this thread's last run."""
        self.engine.submit(operation, progress)
        run = self.per_thread.last_run = Run(operation.tally, operation, self.engine.wait)
        return run
