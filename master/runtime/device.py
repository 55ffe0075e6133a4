"""A device on a node: its memory, the programs and graphs that it keeps, and its queue."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

from node import wire

from ..errors import BuildError, ClusterError, KernelError
from ..net.link import Link
from ..net.outcome import Outcome
from ..plan.graphs import RUN_SPANS, Command, Stage, Subgraph, compile_graph
from ..plan.hardware import Device, Traits
from ..plan.tasks import ALIGNMENT, OUTPUT, Derived, Known, Launch, Local, Source
from .executor import BoundGraph, Execution
from .pool import Lease, Memory

_PROGRAMS_KEPT = 256
_GRAPHS_KEPT, _GRAPH_BYTES_KEPT = 512, 8 << 20
_BUILD_ATTEMPTS = 3
_PREPARE_BYTES = 256 << 10
_FINAL = wire.BUILD_FAILED, wire.BAD_GROUP
# Enough to keep a device busy. What is queued further ahead is planned on stale rates.
_RUNS_AHEAD, _SECONDS_AHEAD = 2, 0.3
_WRITES_AHEAD = 256  # their bytes take the node's memory while they wait


class Block(Lease):
    """Memory that is leased on one device."""

    __slots__ = ("device",)

    def __init__(self, device: RemoteDevice, number: int, size: int, is_sparse: bool) -> None:
        super().__init__(device.memory, number, size, is_sparse)
        self.device = device

    @property
    def error(self) -> BaseException | None:
        """Why the contents cannot be used, if they cannot."""
        if self.failure:
            return self.failure
        loss = self.device.loss
        if loss and self.unstored and self.written and self.written.ticket < loss._ticket:
            return loss
        return self.device.link.ended.error


class RemoteDevice:
    record: Device  # set by `rename`
    name: str

    def __init__(self, link: Link, index: int) -> None:
        self.link = link
        self.index = index
        self.traits = Traits(**link.description["devices"][index])
        # Where a sub-buffer may start, in bytes. A page suits any driver that does not say.
        bits = self.traits.queries.get("mem_base_addr_align", 8 << 12)
        self.alignment = max(bits // 8, ALIGNMENT)
        self.duty: float = link.description["duty"]
        self.nominal_speed = self.traits.nominal_speed * self.duty
        capacity = min(link.memory, self.traits.global_memory)
        self.memory: Memory[Block] = Memory(
            link, index, capacity, self.traits.shares_host_memory, self._new_block
        )
        self.loss: KernelError | None = None  # of the device's own memory, when a worker ended
        self.lagging: Outcome | None = None  # a task that others did, and it has not ended
        self.memos: dict[Any, Any] = {}  # what operations have learnt about it
        self.derived: dict[Derived, Any] = {}  # the lasting ones, by what makes them
        self.evictions = 0  # of programs and graphs
        self._backlog: deque[tuple[Outcome, float]] = deque()  # with expected seconds
        self._writes: deque[Outcome] = deque()
        self._refusals: dict[int, dict[tuple[str, Any], ClusterError]] = {}  # by program
        self._programs: dict[Source, int] = {}  # least recently used first
        self._graphs: dict[int, int] = {}  # their sizes by number, oldest first
        self._graph_bytes = 0
        self._descriptions: dict[int, Outcome] = {}
        self._program_ids = itertools.count()

    def rename(self) -> None:
        """Takes its name from its node's present one."""
        traits, siblings = self.traits, self.link.description["devices"][: self.index]
        number = sum(sibling["type"] == traits.type for sibling in siblings)
        self.name = f"{self.link.name}/{traits.type}{number}"
        self.record = Device(
            name=self.name,
            node=self.link.name,
            platform=traits.platform,
            type=traits.type,
            memory=self.memory.capacity,
            max_work_group_size=traits.max_work_group_size,
            preferred_vector_width=traits.preferred_vector_width,
            model=traits.model,
            driver=traits.driver,
        )

    def program(self, source: Source) -> int:
        """The number by which the node knows a program. It is sent if the node lacks it."""
        number = self._programs.pop(source, None)
        if number is None:
            number = next(self._program_ids)
            check = source.check and _encode_check(source.check())
            self.link.tell(wire.DEFINE, self.index, number, source.text, source.options, check)
            if len(self._programs) >= _PROGRAMS_KEPT:
                oldest = self._programs.pop(next(iter(self._programs)))
                self._descriptions.pop(oldest, None)
                self._refusals.pop(oldest, None)
                self.link.ask(wire.FORGET, self.index, oldest)
                self.evictions += 1
        self._programs[source] = number
        return number

    def keep(self, part: Subgraph) -> int:
        """The number by which the node knows this part of a graph. It is sent if need be."""
        graphs, forgotten = self._graphs, []
        if part.number not in graphs:
            while len(graphs) >= _GRAPHS_KEPT or self._graph_bytes > _GRAPH_BYTES_KEPT:
                forgotten.append(next(iter(graphs)))
                self._graph_bytes -= graphs.pop(forgotten[-1])
                self.evictions += 1
            graphs[part.number] = len(part.steps)
            self._graph_bytes += len(part.steps)
            self.link.tell(wire.KEEP, self.index, part.number, part.steps, forgotten)
        return part.number

    def run(self, commands: Sequence[Command], label: str = "moving data") -> Execution:
        """Queues commands whose buffers are blocks, as a graph of one stage."""
        graph = compile_graph([Stage({0: commands})])
        return BoundGraph(graph.parts, [self], graph.slots, {}).run(label)

    def run_in_turn(self, commands: Sequence[Command]) -> Execution:
        """Queues any number of commands on one block, in as many runs as messages require.

        Returns the last run, which fails if any does.
        """
        step = RUN_SPANS // wire.MAX_SPANS
        return [self.run(commands[n : n + step]) for n in range(0, len(commands) or 1, step)][-1]

    def note_write(self, outcome: Outcome) -> bool:
        """Counts a queued write that nobody need wait for. Returns whether too many are ahead."""
        while self._writes and self._writes[0].done:
            self._writes.popleft()
        self._writes.append(outcome)
        return len(self._writes) > _WRITES_AHEAD

    def note_queued(self, execution: Execution, seconds: float) -> None:
        """Counts a run that nobody waits for towards the device's backlog."""
        self._backlog.append((execution, seconds))

    def congestion(self) -> Outcome | None:
        """If the backlog is too long, an unfinished run to wait for. Runs cost least in bursts."""
        ahead = self._backlog
        while ahead and ahead[0][0].done:
            ahead.popleft()
        is_full = len(ahead) >= _RUNS_AHEAD and len(ahead) * ahead[-1][1] > _SECONDS_AHEAD
        if not is_full:
            return None
        middle = ahead[(len(ahead) - 1) // 2][0]
        return ahead[0][0] if middle.done else middle  # a run on more devices may end later

    @property
    def is_lagging(self) -> bool:
        return bool(self.lagging and not self.lagging.done)

    def has_built(self, source: Source) -> bool:
        outcome = self._descriptions.get(self._programs.get(source, -1))
        return bool(outcome and outcome.done and not outcome.error)

    @property
    def has_refused(self) -> bool:
        return bool(self._refusals)

    def refusal(self, launch: Launch) -> ClusterError | None:
        """Why it will not run this kernel with this local size, if that is known."""
        known = self._refusals.get(self._programs.get(launch.source, -1), {})
        return known.get((launch.kernel, launch.local_size))

    def note_refusal(self, launch: Launch, error: BaseException | None) -> None:
        """Remembers a launch's failure if it is sure to recur, as a full disk's is not."""
        if isinstance(error, (BuildError, KernelError)) and error._kind in _FINAL:
            known = self._refusals.setdefault(self.program(launch.source), {})
            # A copy, since the error's traceback would keep the call's arrays alive.
            known[launch.kernel, launch.local_size] = type(error)(str(error))

    def note_failure(self, error: ClusterError) -> None:
        if isinstance(error, KernelError) and error._kind == wire.LOST:
            self.loss = error

    async def build(self, source: Source) -> dict[str, Any]:
        """Builds a program, and returns what the driver says of each kernel.

        A build whose worker dies is tried again, since the worker may have been killed from
        outside. A BuildError, which includes a build past the node's limits, is final.
        """
        for _ in range(_BUILD_ATTEMPTS):
            number = self.program(source)
            outcome = self._descriptions.get(number)
            if not outcome or isinstance(outcome.error, KernelError):
                outcome = self.run([Command("describe", (source,))], "compiling")
                self._descriptions[number] = outcome
            await outcome.settled()
            if not (isinstance(outcome.error, KernelError) and outcome.error._kind == wire.CRASHED):
                break
        assert outcome
        _, (kernels,) = await outcome.result()
        return dict(kernels)

    def _new_block(self, number: int, size: int, is_sparse: bool) -> Block:
        block = Block(self, number, size, is_sparse)
        if not is_sparse and size >= _PREPARE_BYTES and self.traits.shares_host_memory:
            # Its pages are mapped while its bytes are on their way, so it is not marked as in use.
            self.run([Command("prepare", (number, size))])
        return block


def _encode_check(launches: Sequence[Launch]) -> tuple[Any, Any]:
    """A known-answer check as it travels: its buffers' contents, and launches that index them."""
    contents: list[tuple[Any, ...]] = []
    encoded: list[tuple[Any, ...]] = []
    references: dict[Known | Derived, tuple[int]] = {}

    def encode(launch: Launch, output: tuple[int] | None) -> None:
        arguments = [output if each is OUTPUT else value_of(each) for each in launch.arguments]
        encoded.append((*launch[1:4], launch.global_offset, arguments))

    def value_of(argument: Any) -> Any:
        if not isinstance(argument, (Known, Derived)):
            return argument.nbytes if type(argument) is Local else argument
        if argument not in references:
            references[argument] = (len(contents),)
            if isinstance(argument, Known):
                contents.append((argument.before, argument.after, argument.tolerance))
            else:
                contents.append((b"\xff" * argument.nbytes, None, None))  # NaNs, to show up if read
                encode(argument.launch, references[argument])
        return references[argument]

    for launch in launches:
        encode(launch, None)
    return contents, encoded
