"""The operations that compute on the nodes, in a form that a replay can run again."""

from __future__ import annotations

from collections.abc import Collection

from ...net.outcome import Outcome, together
from ..execute.assign import assign
from ..execute.dispatch import Dispatch
from ..execute.job import Job
from ..execute.repeats import repeat
from ..fleet import Fleet, Scope
from ..memory.buffer import Buffer
from ..queue.operation import Operation
from . import spool
from .checkpoint import fetch_unsaved
from .log import Deed, durable

_COPY_BYTES_PER_SECOND = 2e9


class Copying(Deed):
    def __init__(self, source: Buffer, target: Buffer, fleet: Fleet, scope: Scope) -> None:
        super().__init__("copy", (source,), (target,), scope)
        self._fleet, self.seconds = fleet, source.nbytes / _COPY_BYTES_PER_SECOND

    def operation(self) -> Operation:
        operation = Operation(
            lambda it: self.run(it, self.scope), self.label, self.reads, self.writes, queued=True
        )
        operation.deed = self
        return operation

    async def run(self, operation: Operation, scope: Scope) -> None:
        (source,), (target,) = self.reads, self.writes
        await assign(target, target.whole, source, self._fleet, scope)
        target.placement = source.placement


class Computing(Deed):
    def __init__(
        self,
        job: Job,
        label: str,
        reads: Collection[Buffer],
        writes: Collection[Buffer],
        fleet: Fleet,
        first_scope: Scope,
        replay_scope: Scope,
    ) -> None:
        super().__init__(label, reads, writes, replay_scope)
        self._job, self._fleet, self._first_scope = job, fleet, first_scope

    @property
    def is_racy(self) -> bool:
        return self._job.is_racy

    def operation(self) -> Operation:
        """It is queued if it touches only cluster arrays, and logged if it writes one."""
        operation = Operation(self._run_first, self.label, self.reads, self.writes)
        homes = {s: s.home for s in (*self.reads, *self.writes) if s.home is not None}
        if not homes:
            operation.queued, operation.express, operation.deed = True, self._run_express, self
            return operation
        operation.reveals = any(buffer in homes for buffer in self.writes)
        if durable(self.writes):
            operation.deed = self
            self.inputs = {buffer: spool.duplicate(home) for buffer, home in homes.items()}
            self.nbytes = sum(buffer.nbytes for buffer in homes)
        return operation

    async def run(self, operation: Operation, scope: Scope) -> None:
        for buffer in self._job.temporaries:  # an earlier run has cleared them
            assert buffer.home is not None
            buffer.lend(buffer.home)
        await Dispatch(self._job, self._fleet, scope, operation).run()

    def _run_express(self, operation: Operation) -> Outcome | None:
        return repeat(self._job, self._fleet, self._first_scope, operation)

    async def _run_first(self, operation: Operation) -> None:
        await self.run(operation, self._first_scope)
        if operation.reveals and operation.deed and self.is_racy:
            await self._save_results(operation)

    async def _save_results(self, operation: Operation) -> None:
        """The user is about to see some of them, and a replay might not agree with those."""
        try:
            operation.patches = await together(map(fetch_unsaved, durable(self.writes)))
        except BaseException:
            for buffer in durable(self.writes):
                buffer.disavow()
            for borrowed in self.inputs.keys() & self.writes:
                assert borrowed.home is not None
                borrowed.home[:] = self.inputs[borrowed]
            raise
        operation.deed = None
