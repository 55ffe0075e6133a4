"""The executor: binds a command graph's slots, and has the nodes run it.

All that a device does goes through here, from a single fill to a training step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Protocol

from node import wire
from node.printed import add_printed

from ..errors import ClusterError
from ..net.link import Call, Link, next_ticket
from ..net.routes import Route
from ..plan.graphs import Subgraph
from ..plan.hardware import Traits
from ..plan.tasks import Source
from .pool import Lease

Routes = Mapping[tuple[int, int], Route]  # by sender and receiver

_evictions = attrgetter("evictions")
# The failure that says most comes first: one that no retry would mend, then a cause, then effects.
_FINAL = wire.TIMED_OUT, wire.CANCELLED, wire.REFUSED, wire.BAD_VALUE
_RANKS = {**dict.fromkeys(_FINAL, 0), wire.UNDELIVERED: 2}


class Member(Protocol):
    """What the executor needs of a device."""

    link: Link
    index: int
    name: str
    traits: Traits
    evictions: int  # of programs and graphs from its node, after which their numbers are stale

    def program(self, source: Source) -> int: ...

    def keep(self, part: Subgraph) -> int: ...

    def note_failure(self, error: ClusterError) -> None: ...


class Execution(Call):
    """One run of a graph. It ends when every node has reported.

    Its value is the longest time that a member spent in commands, and the commands' values.
    A step that fails spoils only the blocks that it was to write, as soon as its node reports.
    """

    __slots__ = ("blocks", "ends", "errors", "members", "nodes", "parts", "printed", "seconds")

    def __init__(
        self,
        parts: Sequence[Subgraph],
        members: Sequence[Member],
        nodes: Mapping[Link, list[int]],
        blocks: Sequence[Sequence[Lease]],
        label: str,
    ) -> None:
        Call.__init__(self, next_ticket(), label)
        self.parts, self.members, self.nodes = parts, members, nodes
        self.blocks = blocks
        self.seconds = [0.0] * len(members)  # that each spent in commands
        self.ends: dict[Link, float] = {}  # when it ended on each node that has reported
        self.errors: dict[int, ClusterError] = {}  # by member
        self.printed: dict[int, bytes] | None = None  # by member, if any kernel did

    def cancel(self) -> None:
        for link in self.nodes.keys() - self.ends.keys():
            link.tell(wire.CANCEL, [self.ticket])

    def answer(self, link: Link, value: Any, error: ClusterError | None, when: float) -> None:
        self.ends[link] = when
        if error:
            self.errors.update(dict.fromkeys(self.nodes[link], error))
        else:
            for member, seconds in zip(self.nodes[link], value[0]):
                self.seconds[member] = seconds
            if value[2]:
                self._note_failures(link, value[2])
            if value[3]:
                self.printed = self.printed or {}
                for number, text in value[3].items():
                    add_printed(self.printed, self.nodes[link][number], text)
        if len(self.ends) < len(self.nodes):
            return
        self.ended_at, self.blocks = when, ()
        if self.errors:
            # In the members' order, so that runs which inherit several errors raise the same one.
            self.settle(error=min((self.errors[n] for n in sorted(self.errors)), key=_rank))
        else:
            self.settle((max(self.seconds), value[1]))

    def _note_failures(self, link: Link, failures: Mapping[Any, Any]) -> None:
        for (number, written), failure in failures.items():
            member = self.nodes[link][number]
            device = self.members[member]
            error = link.failures.error(self.ticket, f"{self.label} on {device.name}", *failure)
            self.errors[member] = min(self.errors.get(member, error), error, key=_rank)
            device.note_failure(error)
            for slot in written:
                self.blocks[member][slot].spoil(self.ticket, error)


class BoundGraph:
    """A graph with devices, blocks and routes in its slots. Running it again encodes nothing."""

    def __init__(
        self,
        parts: Sequence[Subgraph],
        members: Sequence[Member],
        blocks: Sequence[Sequence[Lease]],
        routes: Routes,
        is_kept: bool = False,
    ) -> None:
        """`blocks` are for each member's slots. The nodes remember a graph that `is_kept`."""
        self._parts, self._members, self._routes, self._is_kept = parts, members, routes, is_kept
        self._nodes: dict[Link, list[int]] = {}
        self._blocks = blocks
        self._used: list[Lease] = []
        self._written: list[Lease] = []
        self._computed: list[Lease] = []
        for member, (device, part, own) in enumerate(zip(members, parts, blocks)):
            self._nodes.setdefault(device.link, []).append(member)
            self._used += [own[slot] for slot in part.used]
            self._written += [own[slot] for slot in part.written]
            if not device.traits.shares_host_memory:
                self._computed += [own[slot] for slot in part.computed]
        self._encode()

    def run(
        self, label: str, scalars: Sequence[bytes] = (), limit: float | None = None
    ) -> Execution:
        """Queues a run. `limit` is the most seconds that one stage of launches may take."""
        if list(map(_evictions, self._members)) != self._evictions:
            self._encode()
        execution = Execution(self._parts, self._members, self._nodes, self._blocks, label)
        Lease.note_run(execution, self._used, self._written, self._computed)
        # The message is a msgpack array, whose last item is each node's own.
        head = wire.pack((wire.RUN, execution.ticket, scalars, limit, None))[:-1]
        for link, tail in self._tails:
            link.submit(execution, head + tail, self._is_kept)
        return execution

    def _encode(self) -> None:
        self._tails = [
            (link, wire.pack([self._bindings(member) for member in members]))
            for link, members in self._nodes.items()
        ]
        self._evictions = list(map(_evictions, self._members))

    def _bindings(self, member: int) -> tuple[Any, ...]:
        device, part = self._members[member], self._parts[member]
        return (
            device.index,
            device.keep(part) if self._is_kept else part.steps,
            [block.reference for block in self._blocks[member]],
            [device.program(source) for source in part.programs],
            [self._routes[pair].number for pair in part.routes],
        )


def cancel(executions: Iterable[Execution]) -> None:
    for execution in executions:
        execution.cancel()


def _rank(error: ClusterError) -> int:
    return _RANKS.get(error._kind or "", 1)
