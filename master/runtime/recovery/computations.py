"""The operation that runs a job on the nodes, and its entry in the log."""

from __future__ import annotations

from collections.abc import Collection

from ...net.outcome import Outcome, together
from ..execute.dispatch import Dispatch
from ..execute.job import Job
from ..execute.repeats import repeat
from ..fleet import Fleet, Scope
from ..memory.buffer import Buffer
from ..queue.operation import Operation
from ..tally import Tally
from . import spool
from .checkpoint import fetch_unsaved
from .durable import durable
from .entries import Computation
from .journal import Journal


class JobCall(Computation):
    """Runs a job, such as a launch or a product."""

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
        Computation.__init__(self, label, reads, writes, replay_scope)
        self._job, self._fleet, self._first_scope = job, fleet, first_scope

    @property
    def is_racy(self) -> bool:
        return self._job.is_racy

    def operation(self, journal: Journal, tally: Tally | None) -> Operation:
        """An operation that runs the job. It is queued unless the job has a NumPy array."""
        reads, writes = self.reads, self.writes
        for buffer in (*reads, *writes):
            if buffer.home is not None:
                return self._blocking_operation(journal, tally)
        return Operation(
            self._run, self.label, reads, writes, True, entry=self, repeat=self._repeat, tally=tally
        )

    def _blocking_operation(self, journal: Journal, tally: Tally | None) -> Operation:
        """It is logged only if it writes a cluster array, with a copy of its NumPy arrays."""
        label, reads, writes = self.label, self.reads, self.writes
        homes = {each: each.home for each in (*reads, *writes) if each.home is not None}
        entry = self if durable(writes) else None
        if entry:
            self.inputs = {buffer: spool.duplicate(home) for buffer, home in homes.items()}
            self.nbytes = sum(buffer.nbytes for buffer in homes)

        async def run(operation: Operation) -> None:
            await self._run(operation)
            if operation.reveals and entry and self.is_racy:
                await self._save_results(journal)
                operation.drop_entry()

        reveals = any(buffer in homes for buffer in writes)
        return Operation(run, label, reads, writes, reveals=reveals, entry=entry, tally=tally)

    async def run(self, operation: Operation, scope: Scope) -> None:
        for buffer in self._job.temporaries:  # an earlier run has cleared them
            assert buffer.home is not None
            buffer.lend(buffer.home)
        await Dispatch(self._job, self._fleet, scope, operation).run()

    async def _run(self, operation: Operation) -> None:
        await self.run(operation, self._first_scope)

    def _repeat(self, operation: Operation) -> Outcome | None:
        job = self._job
        outcome = repeat(job, self._fleet, self._first_scope, operation)
        if outcome and job.temporaries:
            outcome.when_done(job.let_go)
        return outcome

    async def _save_results(self, journal: Journal) -> None:
        """Logs what it wrote, since the user sees some of it and a replay might not agree."""
        try:
            patches = await together(map(fetch_unsaved, durable(self.writes)))
        except BaseException:
            for buffer in durable(self.writes):
                buffer.invalidate()
            for borrowed in self.inputs.keys() & self.writes:
                assert borrowed.home is not None
                borrowed.home[:] = self.inputs[borrowed]
            raise
        for patch in patches:
            journal.record_patch(patch)
