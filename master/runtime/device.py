"""A device on a node: its programs, and its in-order queue of commands."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from node import wire

from ..errors import BuildError, ClusterError, KernelError
from ..net.link import Link
from ..net.outcome import Outcome
from ..plan.hardware import Device, Traits
from ..plan.tasks import ALIGNMENT, OUTPUT, Derived, Known, Launch, Local, Origin, Source, Window
from .memory.blocks import Block, Memory

_PROGRAMS_KEPT = 256
_BUILD_ATTEMPTS = 3
_FINAL = wire.BUILD_FAILED, wire.BAD_GROUP
_NO_WINDOWS: Mapping[Window, int] = {}


class RemoteDevice:
    record: Device  # set by `rename`
    name: str

    def __init__(self, link: Link, index: int) -> None:
        self.link = link
        self.index = index
        self.traits = Traits(**link.description["devices"][index])
        self.duty: float = link.description["duty"]
        self.nominal_speed = self.traits.nominal_speed * self.duty
        self.memory = Memory(self, min(link.memory, self.traits.global_memory))
        self.loss: KernelError | None = None  # of the device's own memory, when a worker ended
        self.lagging: Outcome | None = None  # a task that others did, and it has not ended
        self.memos: dict[Any, Any] = {}  # what operations have learnt about it
        self.derived: dict[Derived, Any] = {}  # the lasting ones, by what makes them
        self.updates: deque[tuple[Outcome, float]] = deque()  # lately queued; expected seconds
        self._refusals: dict[int, dict[tuple[str, Any], ClusterError]] = {}  # by program
        self._programs: dict[Source, int] = {}  # least recently used first
        self._descriptions: dict[int, Outcome] = {}
        self._program_ids = itertools.count()

    def rename(self) -> None:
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
        self._programs[source] = number
        return number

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

    async def build(self, source: Source) -> dict[str, Any]:
        """Builds a program, and returns what the driver says of each kernel.

        A build whose worker dies is tried again, since the worker may have been killed from
        outside. A BuildError, which includes a build past the node's limits, is final.
        """
        for _ in range(_BUILD_ATTEMPTS):
            number = self.program(source)
            outcome = self._descriptions.get(number)
            if not outcome or isinstance(outcome.error, KernelError):
                outcome = self.run([("describe", number)], label=f"compiling on {self.name}")
                self._descriptions[number] = outcome
            await outcome.settled()
            if not (isinstance(outcome.error, KernelError) and outcome.error._kind == wire.CRASHED):
                break
        assert outcome
        _, (kernels,) = await outcome.result()
        return dict(kernels)

    def run(
        self,
        commands: Sequence[tuple[Any, ...]],
        reads: Iterable[Block] = (),
        writes: Sequence[Block] = (),
        label: str = "",
        limit: float | None = None,
        awaits: Iterable[Outcome] = (),
    ) -> Outcome:
        """Queues commands. The node skips them if what they use came from a batch that failed.

        It holds them back until the transfers that it `awaits`, and those of `writes`, have ended.
        """
        transfers = [transfer.ticket for transfer in awaits]
        for block in writes:
            if block.transfers:
                transfers += (transfer.ticket for transfer in block.transfers)
                block.transfers.clear()  # from now on `last_use` stands for them
        blocks = [*reads, *writes]
        after = {
            block.written.ticket
            for block in blocks
            if block.written and (block.unstored or not block.written.done or block.written.error)
        }
        label = label or f"moving data on {self.name}"
        fields = self.index, transfers, tuple(after), limit, commands
        outcome = self.link.ask(wire.RUN, *fields, label=label)
        for block in blocks:
            block.last_use = outcome
        for block in writes:
            block.written = outcome
        if not self.traits.shares_host_memory:
            outcome.when_done(lambda: self._notice_loss(outcome.error))
        return outcome

    def compute(
        self,
        commands: Sequence[tuple[Any, ...]],
        reads: Iterable[Block],
        writes: Sequence[Block],
        label: str = "",
        limit: float | None = None,
        awaits: Iterable[Outcome] = (),
    ) -> Outcome:
        """`run`, for commands whose results stay in the device's own memory if it has one."""
        outcome = self.run(commands, reads, writes, label, limit, awaits)
        for block in writes:
            block.unstored = not self.traits.shares_host_memory
        return outcome

    def cancel(self, outcomes: Iterable[Outcome]) -> None:
        if tickets := [outcome.ticket for outcome in outcomes if not outcome.done]:
            self.link.tell(wire.CANCEL, self.index, tickets)

    def _notice_loss(self, error: BaseException | None) -> None:
        if isinstance(error, KernelError) and error._kind == wire.LOST:
            self.loss = error


def encode_launch(
    launch: Launch, reference: Callable[[Any], Any], starts: Mapping[Window, int] = _NO_WINDOWS
) -> tuple[Any, ...]:
    """`starts` says where in its array each window's block starts."""
    arguments = [
        argument
        if argument is None or type(argument) is bytes
        else argument.nbytes
        if type(argument) is Local
        else (starts[argument.window] // ALIGNMENT).to_bytes(4, "little")
        if type(argument) is Origin
        else reference(argument)
        for argument in launch.arguments
    ]
    return launch.kernel, launch.global_size, launch.local_size, launch.global_offset, arguments


def _encode_check(launches: Sequence[Launch]) -> tuple[Any, Any]:
    contents: list[tuple[Any, ...]] = []
    encoded: list[tuple[Any, ...]] = []
    references: dict[Known | Derived, tuple[int]] = {}

    def reference(buffer: Known | Derived) -> tuple[int]:
        if buffer not in references:
            own = references[buffer] = (len(contents),)
            if isinstance(buffer, Known):
                contents.append((buffer.before, buffer.after, buffer.tolerance))
            else:
                contents.append((b"\xff" * buffer.nbytes, None, None))  # NaNs, to show up if read
                fill = encode_launch(buffer.launch, lambda a: own if a is OUTPUT else reference(a))
                encoded.append(fill)
        return references[buffer]

    for launch in launches:
        encoded.append(encode_launch(launch, reference))
    return contents, encoded
