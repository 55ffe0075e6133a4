"""What an operation needs in order to run: the runtime, and the devices that it may use."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..display.progress import Progress
from ..plan.hardware import Device
from .execute.job import Job
from .fleet import Fleet, Scope
from .memory.buffer import Buffer
from .queue.engine import Engine
from .queue.operation import Operation
from .recovery.deeds import Computing
from .recovery.log import durable
from .report import Run
from .tally import Tally


class Lifeline:
    """Shared by a cluster, its views, programs and arrays. When the last goes, it shuts down."""


@dataclass(frozen=True)
class Context:
    engine: Engine
    fleet: Fleet
    scope: Scope
    lifeline: Lifeline = field(default_factory=Lifeline)
    per_thread: threading.local = field(default_factory=threading.local)
    memos: dict[Any, Any] = field(default_factory=dict)  # what operations keep between jobs
    # Each has state on the nodes, which its `withdraw` fetches before an orderly close.
    tenants: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)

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

    def run(
        self,
        job: Job,
        label: str,
        reads: Collection[Buffer],
        writes: Collection[Buffer],
        part_of: tuple[Tally, Progress] | None = None,
    ) -> Run:
        """Queues the job if it touches only cluster arrays, and otherwise waits for it.

        The jobs of one call share the report and the bar that they are `part_of`.
        """
        scope = self.scope
        if scope.outer and durable((*reads, *writes)) and self.fleet.within(scope):
            scope = self.lasting_scope  # or losing the view's nodes would lose the arrays
        deed = Computing(job, label, reads, writes, self.fleet, scope, self.lasting_scope)
        operation = deed.operation()
        if part_of:
            operation.tally, operation.progress = part_of
            operation.tally.fraction_done = 0
        run: Run = self.engine.submit(operation)
        self.per_thread.last_run = run
        return run

    def skip(self, label: str, reads: Collection[Buffer] = ()) -> Run:
        """The run of a call that has no work to do. It still fails if its inputs have."""

        async def check(_: Operation) -> None:
            for buffer in reads:
                buffer.raise_if_lost()

        run: Run = self.engine.submit(Operation(check, label, reads))
        self.per_thread.last_run = run
        return run
