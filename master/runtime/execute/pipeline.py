"""Passes micro-batches through pipelines of devices, whose weights stay where they are.

A stage is one command graph, which its node keeps. Bytes go on to the next stage once the graph has
ended, while the device computes on the next micro-batch. So no transfer waits on a route, which all
the devices of a node share.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Hashable, Iterator

from ...errors import ClusterError
from ...net.outcome import Outcome, together
from ...plan.pipelines import StageGraph, to_hold_first
from ...plan.regions import Region
from ...plan.tasks import Port, Scratch
from ..device import Block, RemoteDevice
from ..executor import BoundGraph, Execution, cancel
from ..memory import moves
from ..pool import reservation
from ..tally import Tally
from .job import DeviceFailed, Job, Pipeline, PipelinePlan, PipelineStage, blame, credit
from .workspace import Bindings, Workspace, holds

_NEWCOMER_SECONDS = 0.1  # between looks for one

Blocks = dict[Hashable, Block]  # by slot key


class _StageState:
    """A stage's blocks on its device, and what it has done."""

    def __init__(self, stage: PipelineStage, workspace: Workspace) -> None:
        self.stage, self.device, self.workspace = stage, stage.device, workspace
        self.bindings = Bindings({})
        self.free: asyncio.Queue[Blocks] = asyncio.Queue()  # a set for each micro-batch to come
        self.entry = asyncio.Lock()  # micro-batches come in one at a time, so the first comes soon
        self.work = self.seconds = 0.0

    async def hold_present(self) -> None:
        """Pins the weights that the device has, so that nothing which is brought evicts them."""
        device, weights = self.device, self.stage.needs.weights
        present = to_hold_first(weights, lambda each: holds(device, each.argument), self.stage.room)
        await self.workspace.bind([each.argument for each in present], self.bindings, [])

    async def load(self) -> None:
        """Brings the other weights, and then takes the working memory."""
        (weights, shared, own, _), blocks = self.stage.needs, self.bindings.blocks
        missing = [each.argument for each in weights if each.argument not in blocks]
        await self.workspace.bind(missing, self.bindings, [])
        blocks.update(await self._allocate("shared", shared))
        for number in range(self.stage.depth):
            self.free.put_nowait(await self._allocate(number, own))

    async def _allocate(self, group: Hashable, sizes: dict[Hashable, int]) -> Blocks:
        bindings = Bindings({})
        scratch = [Scratch((group, key), size) for key, size in sizes.items()]
        await self.workspace.bind(scratch, bindings, [])
        return dict(zip(sizes, bindings.blocks.values()))


class PipelineRun:
    """One attempt. What it has delivered when it fails or stops early stays done."""

    def __init__(
        self,
        job: Job,
        plan: PipelinePlan,
        workspace: Callable[[RemoteDevice], Workspace],
        tally: Tally,
        limit: float | None,
    ) -> None:
        self._job, self._plan, self._tally, self._limit = job, plan, tally, limit
        self._states = {
            stage.device: _StageState(stage, workspace(stage.device))
            for pipeline in plan.pipelines
            for stage in pipeline.stages
        }
        self._running: set[Execution] = set()
        self._done = plan.samples.start  # all samples before this one are delivered
        self._delivered: dict[int, int] = {}  # the stop of each later micro-batch, by its start
        self._progress = float(self._done)  # in samples, with parts of those under way
        self._has_newcomer = False

    async def run(
        self, usable: Callable[[], list[RemoteDevice]], considered: set[RemoteDevice]
    ) -> bool:
        """Returns False if the rest must be planned again, for a device not yet `considered`."""
        states = self._states.values()
        needs = {each.device.memory: each.stage.needs.memory(each.stage.depth) for each in states}
        watcher = asyncio.ensure_future(self._await_newcomer(usable, considered))
        self._note_progress(0)
        try:
            async with reservation(needs):
                try:
                    for state in states:
                        await blame(state.device, state.hold_present())
                    await together(blame(state.device, state.load()) for state in states)
                    await together(map(self._feed, self._plan.pipelines))
                finally:
                    self._close()
        except DeviceFailed as failure:
            raise self._cause_of(failure) from None
        finally:
            watcher.cancel()
        return self._done == self._plan.samples.stop

    async def _await_newcomer(
        self, usable: Callable[[], list[RemoteDevice]], considered: set[RemoteDevice]
    ) -> None:
        """Gets a new device ready while the others work, and then lets the pipelines run empty."""
        while not self._has_newcomer:
            await asyncio.sleep(_NEWCOMER_SECONDS)
            for device in set(usable()) - considered:
                considered.add(device)
                with contextlib.suppress(ClusterError):
                    await self._job.admit(device)
                    self._has_newcomer = True

    async def _feed(self, pipeline: Pipeline) -> None:
        states, batches = [self._states[s.device] for s in pipeline.stages], iter(pipeline.batches)
        at_once = min(sum(stage.depth for stage in pipeline.stages), len(pipeline.batches))
        await together(self._pass_each(states, batches) for _ in range(at_once))

    async def _pass_each(self, states: list[_StageState], batches: Iterator[range]) -> None:
        """Takes micro-batches from `batches`, and sees each one through all the stages."""
        while True:
            blocks = await states[0].free.get()
            if self._has_newcomer or not (batch := next(batches, None)):
                states[0].free.put_nowait(blocks)
                return
            before: tuple[_StageState, Blocks] | None = None
            for state in states:
                blocks = await state.free.get() if before else blocks
                await blame(state.device, self._run_stage(state, blocks, batch, before))
                self._note_progress(len(batch) / len(states))
                before = state, blocks
            states[-1].free.put_nowait(blocks)
            self._note_delivered(batch)

    async def _run_stage(
        self,
        state: _StageState,
        blocks: Blocks,
        batch: range,
        before: tuple[_StageState, Blocks] | None,
    ) -> None:
        """Brings a micro-batch from the stage `before`, computes, and fetches any outputs."""
        graph, traffic = state.stage.graphs[len(batch)], self._tally.traffic
        async with state.entry:
            if before:
                sender, theirs = before
                for key, nbytes in sender.stage.graphs[len(batch)].live.items():
                    part = Region.span(0, nbytes)
                    await moves.move(blocks[key], part, theirs[key], part, traffic)
                sender.free.put_nowait(theirs)
            for port, nbytes in graph.inputs.items():
                part = _samples(batch, nbytes)
                await self._plan.ports[port].fill(blocks[Port, port], part, part, traffic)
            slots = graph.graph.bind([{**state.bindings.blocks, **blocks}])
            bound = BoundGraph(graph.graph.parts, [state.device], slots, {}, is_kept=True)
            scalars = [variable.value for variable in graph.graph.variables]
            execution = self._track(bound.run(self._tally.label, scalars, self._limit))
        async with self._fetching(graph, blocks, batch):
            await execution.result()
            for key in (*graph.live, *((Port, port) for port in graph.outputs)):
                blocks[key].note_stored()  # all that is of any use, by the graph's last step
        traffic.note_execution(execution)
        state.work += graph.work
        state.seconds += execution.seconds[0]

    @contextlib.asynccontextmanager
    async def _fetching(
        self, graph: StageGraph, blocks: Blocks, batch: range
    ) -> AsyncIterator[None]:
        """Fetches a stage's outputs, once the body has waited for them to be computed.

        A small one is read in the device's queue, so it is asked for before later work gets there.
        """
        reads: list[Outcome] = []
        large, traffic = [], self._tally.traffic
        for port, nbytes in graph.outputs.items():
            home, block = self._plan.ports[port].home, blocks[Port, port]
            assert home is not None
            here, there = _samples(batch, nbytes), Region.span(0, nbytes)
            if nbytes <= moves.INLINE_BYTES:
                reads.append(self._track(moves.queue_read(block, there, home, here, traffic)))
            else:
                large.append((home, here, block, there))
        yield
        for read in reads:
            await read.result()
        for output in large:
            await moves.move(*output, traffic)

    def _track(self, execution: Execution) -> Execution:
        self._running.add(execution)
        execution.when_done(lambda: self._running.remove(execution))
        return execution

    def _note_progress(self, samples: float) -> None:
        self._progress += samples
        fraction = self._progress / self._plan.samples.stop
        self._tally.fraction_done = max(fraction, self._tally.fraction_done or 0)

    def _note_delivered(self, batch: range) -> None:
        self._delivered[batch.start] = batch.stop
        while self._done in self._delivered:
            self._done = self._delivered.pop(self._done)
        self._plan.note_done(self._done)

    def _cause_of(self, failure: DeviceFailed) -> DeviceFailed:
        """A lost node fails its neighbours' transfers too, and they may be the first to say so."""
        for device in self._states:
            if isinstance(error := device.link.ended.error, ClusterError):
                return DeviceFailed(device, error)
        return failure

    def _close(self) -> None:
        cancel(list(self._running))
        for device, state in self._states.items():
            state.workspace.close(state.bindings)
            if state.work:
                credit(self._job, self._tally, device, state.work, state.seconds)


def _samples(batch: range, nbytes: int) -> Region:
    """Where in its array a micro-batch lies, if it has so many bytes."""
    start = batch.start * (nbytes // len(batch))
    return Region.span(start, start + nbytes)
