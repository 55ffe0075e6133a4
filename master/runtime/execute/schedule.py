"""Runs a schedule of graphs on drafts, and commits them only if every device succeeds."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from node import wire

from ...errors import BuildError, ClusterError, KernelError
from ...net.outcome import together
from ...net.routes import find_route
from ...plan.graphs import CommandGraph, Exchange, Schedule, Stage, compile_graph, slot_key
from ...plan.tasks import Port
from ..device import RemoteDevice
from ..executor import BoundGraph, Execution, cancel
from ..memory import moves
from ..memory.buffer import Buffer, Copy
from ..pool import reservation
from ..tally import Tally
from .job import DeviceFailed, Job, blame, credit
from .workspace import Bindings, Workspace


class ScheduleRun:
    """One attempt. All its rounds are queued at once, and the nodes keep the order."""

    def __init__(
        self,
        job: Job,
        schedule: Schedule,
        workspaces: list[Workspace],
        tally: Tally,
        limit: float | None,
    ) -> None:
        self._job, self._schedule, self._tally, self._limit = job, schedule, tally, limit
        self._workspaces, self._devices = workspaces, [each.device for each in workspaces]
        self._bindings = [Bindings({}) for _ in workspaces]
        self._blocks = [bindings.blocks for bindings in self._bindings]
        self._executions: list[Execution] = []

    async def run(self) -> None:
        memories = enumerate(device.memory for device in self._devices)
        async with reservation({it: sum(self._schedule.buffers(n, it.page)) for n, it in memories}):
            try:
                await together(map(self._bind, range(len(self._devices))))
                await self._execute()
                self._job.check()
                self._commit()
            finally:
                for workspace, bindings in zip(self._workspaces, self._bindings):
                    workspace.close(bindings)

    async def _bind(self, member: int) -> None:
        ports, blocks = self._schedule.ports[member], self._blocks[member]
        arguments = [*ports.values(), *self._schedule.scratch(member)]
        workspace = self._workspaces[member]
        await blame(workspace.device, workspace.bind(arguments, self._bindings[member], []))
        blocks.update({(Port, number): blocks[bound] for number, bound in ports.items()})

    async def _execute(self) -> None:
        try:
            await self._issue()
            await together([self._await_rounds(), *map(self._deliver, self._bindings)])
        except ClusterError as error:
            await self._await_rounds()  # one of them is the likely cause
            raise DeviceFailed(self._lost_device() or self._devices[0], error) from None
        finally:
            # No block may be used again while bytes can still arrive in it.
            cancel(self._executions)
            for execution in self._executions if len(self._devices) > 1 else ():
                await execution.settled_despite_cancel(bool)

    async def _issue(self) -> None:
        runners: dict[int, Callable[[Mapping[str, bytes]], None] | None] = {}  # by routine
        for number, (routine, values) in enumerate(self._schedule.rounds):
            if number == 1:
                runners.clear()
                for blocks in self._blocks:
                    pairs = self._schedule.successors.items()
                    blocks.update(
                        {(Port, a): blocks[Port, b] for a, b in pairs if (Port, b) in blocks}
                    )
            if id(routine) not in runners:
                runners[id(routine)] = await self._runner(routine.graph, is_kept=True)
                await asyncio.sleep(0)  # the nodes start while the rest is written
            if runner := runners[id(routine)]:
                runner(values)
            else:
                await self._run_through_master(routine.graph, values)

    async def _runner(
        self, graph: CommandGraph, is_kept: bool
    ) -> Callable[[Mapping[str, bytes]], None] | None:
        """A function that queues the graph with its variables' values. None if it lacks a route."""
        routes, links = {}, [device.link for device in self._devices]
        for sender, receiver in {pair for part in graph.parts for pair in part.routes}:
            if not (route := await find_route(links[sender], links[receiver])):
                return None
            routes[sender, receiver] = route
        bound = BoundGraph(graph.parts, self._devices, graph.bind(self._blocks), routes, is_kept)
        return lambda values: self._executions.append(
            bound.run(self._tally.label, [values[v.name] for v in graph.variables], self._limit)
        )

    async def _run_through_master(self, graph: CommandGraph, values: Mapping[str, bytes]) -> None:
        """Runs a graph a stage at a time, and moves each transfer by whatever way there is."""
        for stage in graph.stages:
            if isinstance(stage, Exchange):
                for sender, source, origin, receiver, target, to in stage.transfers:
                    there = self._blocks[receiver][slot_key(target)]
                    here = self._blocks[sender][slot_key(source)]
                    await moves.move(there, to, here, origin, self._tally.traffic)
            else:
                alone = compile_graph(
                    [Stage(stage.commands)], len(self._devices), {}, graph.outputs
                )
                runner = await self._runner(alone, is_kept=False)
                assert runner
                runner(values)

    async def _await_rounds(self) -> None:
        for execution in self._executions:
            await execution.settled()
            for member, error in execution.errors.items():
                if error is execution.error:
                    if isinstance(error, BuildError):  # users of a schedule built nothing
                        error = KernelError.of_failure(str(error), wire.BUILD_FAILED, error._ticket)
                    raise DeviceFailed(self._devices[member], error)

    async def _deliver(self, bindings: Bindings) -> None:
        """Fetches what a member writes of NumPy arrays."""
        for draft in bindings.drafts.values():
            if (home := draft.array.home) is not None and (written := draft.sure):
                there = written.within(draft.layout)
                await moves.move(home, written, draft.block, there, self._tally.traffic)

    def _lost_device(self) -> RemoteDevice | None:
        return next((device for device in self._devices if device.link.ended.done), None)

    def _commit(self) -> None:
        if lost := self._lost_device():
            assert isinstance(lost.link.ended.error, ClusterError)
            raise DeviceFailed(lost, lost.link.ended.error)
        written: dict[Any, list[Copy]] = {}
        for draft in (draft for bindings in self._bindings for draft in bindings.drafts.values()):
            if draft.array.home is None and draft.sure:
                copy = Copy(Buffer(draft.array.nbytes), draft.block, draft.layout, draft.sure)
                written.setdefault(draft.array, []).append(copy)
        for array, copies in written.items():
            array.adopt(copies)
        for execution in self._executions:
            self._tally.traffic.note_execution(execution)
        seconds = map(sum, zip(*(execution.seconds for execution in self._executions)))
        for device, work, busy in zip(self._devices, self._schedule.work, seconds):
            if work:  # a short batch may have left it none
                credit(self._job, self._tally, device, work, busy)
