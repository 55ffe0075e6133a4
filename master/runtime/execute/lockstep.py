"""Runs a job whose devices work in lockstep. It is all queued at once; the nodes keep the order."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from node import wire

from ...errors import ClusterError, KernelError
from ...net.outcome import Outcome, together
from ...net.routes import find_route
from ...plan.regions import Region
from ...plan.routines import Compute, Exchange, Lockstep, Routine
from ...plan.tasks import Launch, Port, Read, Scratch, Source, Variable
from ..device import RemoteDevice, encode_launch
from ..memory import moves, peers
from ..memory.blocks import Block, reservation
from ..memory.buffer import Buffer, Copy
from ..tally import Tally, Traffic
from .drafts import Draft
from .job import Assignment, DeviceFailed, Job, credit

_MOST_EVENTS = 20_000  # in a timeline; a long fit has millions


class _Batch(NamedTuple):
    """One member's launches of a stage as they travel, and the places to fill in first."""

    launches: list[tuple[Source, tuple[Any, ...]]]
    holes: list[tuple[list[Any], int, Hashable]]


def _key(buffer: Port | Scratch | Variable) -> Hashable:
    kind: Any = type(buffer)
    return kind, buffer.number if isinstance(buffer, Port) else buffer.name


def _batch(launches: list[Launch]) -> _Batch:
    batch = _Batch([(each.source, encode_launch(each, lambda it: it)) for each in launches], [])
    for _, (*_, arguments) in batch.launches:
        for index, argument in enumerate(arguments):
            if isinstance(argument, (Port, Scratch, Variable)):
                batch.holes.append((arguments, index, _key(argument)))
    return batch


def _batches(routine: Routine) -> dict[Compute, list[_Batch]]:
    if routine.encoded is None:
        computes = (stage for stage in routine.stages if isinstance(stage, Compute))
        routine.encoded = {stage: list(map(_batch, stage.launches)) for stage in computes}
    batches: dict[Compute, list[_Batch]] = routine.encoded
    return batches


class _Member:
    def __init__(self, device: RemoteDevice, label: str, limit: float | None) -> None:
        self.device = device
        self.blocks: dict[Hashable, Block] = {}  # all pinned
        self.drafts: dict[Draft, Region] = {}  # with what is written
        self.runs: list[Outcome] = []
        self._label, self._limit = f"{label} on {device.name}", limit
        self._reads: list[Block] = []
        self._writes: list[Block] = []
        self._arguments: dict[Hashable, Any] = {}

    async def prepare(
        self, ports: Mapping[int, Any], scratch: dict[Hashable, int], traffic: Traffic
    ) -> None:
        try:
            for number, bound in ports.items():
                if isinstance(bound, Read):
                    copy = await bound.array.place_on(self.device, bound.region, traffic)
                    self._add((Port, number), copy.on_device, self._reads)
                elif bound.frame.needs:
                    copy = await bound.array.expose(self.device, bound.frame, traffic)
                    self._add((Port, number), copy.on_device, self._reads)
                else:
                    draft = await Draft.of_window(self.device, bound)
                    self._add((Port, number), draft.block, self._writes)
                    self.drafts[draft] = bound.frame.writes
            for name, nbytes in scratch.items():
                self._add((Scratch, name), await self.device.memory.allocate(nbytes), self._writes)
        except ClusterError as error:
            raise DeviceFailed(self.device, error) from None

    def succeed(self, successors: Mapping[int, int]) -> None:
        for old, new in successors.items():
            self._arguments[Port, old] = self._arguments.get((Port, new))

    def compute(self, batch: _Batch, values: Mapping[str, bytes], awaited: peers.Posted) -> None:
        if not (batch.launches or awaited.transfers):
            return
        device, known = self.device, self._arguments
        for name, value in values.items():
            known[Variable, name] = value
        for arguments, index, key in batch.holes:
            arguments[index] = known[key]
        commands = [("launch", device.program(source), *rest) for source, rest in batch.launches]
        commands = awaited.loads + commands
        blocks = self._reads, self._writes
        self.runs.append(
            device.compute(commands, *blocks, self._label, self._limit, awaited.transfers)
        )

    def close(self) -> None:
        for block in self.blocks.values():
            block.unpin()

    def _add(self, key: Hashable, block: Block, group: list[Block]) -> None:
        self.blocks[key], self._arguments[key] = block, block.reference
        group.append(block)


class Team:
    """One attempt. The arrays change only if all of it succeeds."""

    def __init__(self, job: Job, assignment: Assignment, tally: Tally, limit: float | None) -> None:
        assert assignment.lockstep
        self._job, self._tally = job, tally
        self._plan: Lockstep = assignment.lockstep
        self._members = [_Member(device, tally.label, limit) for device in assignment.tasks]
        self._pending: dict[Exchange, list[peers.Posted]] = {}
        self._transfers: list[Outcome] = []

    async def run(self) -> None:
        memories = enumerate(member.device.memory for member in self._members)
        async with reservation({it: sum(self._plan.buffers(n, it.page)) for n, it in memories}):
            await self._attempt()

    async def _attempt(self) -> None:
        try:
            await self._prepare()
            try:
                await self._issue()
                await together(self._deliver(member) for member in self._members)
            except ClusterError as error:
                raise self._failure(error) from None
            finally:
                await self._stop()
            self._job.check()
            self._commit()
        finally:
            for member in self._members:
                member.close()

    async def _prepare(self) -> None:
        plan, traffic = self._plan, self._tally.traffic
        await together(
            member.prepare(plan.ports[n], plan.scratch(n), traffic)
            for n, member in enumerate(self._members)
        )

    async def _issue(self) -> None:
        for number, (routine, values) in enumerate(self._plan.rounds):
            for member in self._members if number == 1 else ():
                member.succeed(self._plan.successors)
            if number:
                await asyncio.sleep(0)  # the nodes start on this while the rest is written
            batches = _batches(routine)
            for stage in routine.stages:
                if isinstance(stage, Exchange):
                    await self._exchange(stage)
                    continue
                posted = [self._pending.pop(exchange) for exchange in stage.awaits]
                for n, (member, batch) in enumerate(zip(self._members, batches[stage])):
                    member.compute(batch, values, peers.Posted.joined(each[n] for each in posted))

    async def _exchange(self, exchange: Exchange) -> None:
        posted = self._pending[exchange] = [peers.Posted([], []) for _ in self._members]
        traffic = self._tally.traffic
        for transfer in exchange.transfers:
            sender, receiver = self._members[transfer.sender], self._members[transfer.receiver]
            source = sender.blocks[_key(transfer.source)]
            move = receiver.blocks[_key(transfer.target)], transfer.to, source, transfer.origin
            if route := await find_route(sender.device.link, receiver.device.link):
                ends = posted[transfer.sender], posted[transfer.receiver]
                self._transfers += peers.post(route, *move, *ends)
                traffic.between_nodes += transfer.to.nbytes * (route.sender is not route.receiver)
                if len(traffic.events) < _MOST_EVENTS:
                    traffic.note_queued(receiver.device, self._transfers[-1], transfer.to.nbytes)
            else:
                await moves.move(*move, traffic)

    async def _deliver(self, member: _Member) -> None:
        for draft, written in member.drafts.items():
            if (home := draft.array.home) is not None and written:
                there = written.within(draft.layout)
                await moves.move(home, written, draft.block, there, self._tally.traffic)
        await member.runs[-1].result()

    def _raise_if_lost(self) -> None:
        for member in self._members:
            if isinstance(loss := member.device.link.ended.error, ClusterError):
                raise DeviceFailed(member.device, loss)

    def _failure(self, error: ClusterError) -> DeviceFailed:
        """One member's failure spreads to the others as bytes that do not come."""
        self._raise_if_lost()
        failures = [
            DeviceFailed(member.device, run.error)
            for member in self._members
            for run in member.runs
            if isinstance(run.error, KernelError)
        ]
        causes = [each for each in failures if getattr(each.error, "_kind", "") != wire.UNDELIVERED]
        return next(iter(causes + failures), DeviceFailed(self._members[0].device, error))

    async def _stop(self) -> None:
        """No block may be used again while bytes can still arrive in it."""
        for member in self._members:
            member.device.cancel(member.runs)
        for transfer in self._transfers:
            await transfer.settled_despite_cancel(bool)

    def _commit(self) -> None:
        written: dict[Buffer, list[Copy]] = {}
        self._raise_if_lost()
        for member, work in zip(self._members, self._plan.work):
            for draft, region in member.drafts.items():
                if draft.array.home is None and region:
                    copy = Copy(Buffer(draft.array.nbytes), draft.block, draft.layout, region)
                    written.setdefault(draft.array, []).append(copy)
            device, traffic = member.device, self._tally.traffic
            seconds = sum(run.value[0] for run in member.runs)
            if work:  # a short batch may have left it none
                credit(self._job, self._tally, device, work, seconds)
            for run in member.runs[: max(_MOST_EVENTS - len(traffic.events), 0)]:
                traffic.note_kernels(device, run)
        for array, copies in written.items():
            array.adopt(copies)
