"""Moves bytes between any two places: the master's memory, and blocks on devices."""

from __future__ import annotations

import time
from typing import NamedTuple, Union

import numpy as np

from node import patterns

from ...net.outcome import Outcome, in_thread
from ...net.pipes import THREAD_BYTES, Bytes, SharedPipe, copy_bytes
from ...net.routes import Route, find_route, may_reach
from ...plan import graphs
from ...plan.graphs import Command, Exchange, Stage, Transfer, packed_spans, span_commands
from ...plan.patterns import Pattern
from ...plan.regions import Region
from ..device import Block, RemoteDevice
from ..executor import BoundGraph, Execution
from ..losses import is_loss
from ..tally import Traffic

# Up to this much rides on the control connection, in order with the launches and with no wait.
INLINE_BYTES = 32 << 10
# Up to this much is only queued between nodes. More would hold up the receiving device too long.
QUEUED_BYTES = 1 << 20
_RELAY_BYTES = 16 << 20

Place = Union[Block, Bytes, Pattern]


class Queued(NamedTuple):
    """Work on a block that a node has in hand."""

    block: Block
    outcome: Outcome


async def move(
    target: Block | Bytes, to: Region, source: Place, origin: Region, traffic: Traffic
) -> None:
    """Moves bytes from `origin` in one place to `to` in another. The caller pins both blocks."""
    if not isinstance(target, Block):
        if isinstance(source, Block):
            await _download(source, origin, target, to, traffic)
        elif to.nbytes < THREAD_BYTES:
            move_on_master(target, to, source, origin)
        else:
            await in_thread(lambda: move_on_master(target, to, source, origin))
    elif isinstance(source, np.ndarray):
        await _upload(target, to, source, origin, traffic)
    elif isinstance(source, Pattern) or source.device is target.device:
        target.device.run_in_turn(commands(target, to, source, origin, traffic))
    elif to:
        for there, here in to.paired_pieces(origin, graphs.RUN_SPANS):
            if not await hand_on(target, there, source, here, traffic, may_queue=True):
                await _relay(target, there, source, here, traffic)
                traffic.between_nodes += here.nbytes * (
                    source.device.link is not target.device.link
                )


def travels(target: Block | Bytes, source: Place) -> bool:
    """Whether a move is between two nodes, or between a node and the master."""
    to, origin = (each.device.link if type(each) is Block else None for each in (target, source))
    return to is not origin and type(source) is not Pattern


def move_on_master(target: Bytes, to: Region, source: Bytes | Pattern, origin: Region) -> None:
    """`move`, between two places that are not on devices."""
    if isinstance(source, Pattern):
        for part, unit in source.fills(to, origin):
            patterns.repeat(target, part.spans.tolist(), unit)
    else:
        copy_bytes(target, to, source, origin)


def commands(
    target: Block, to: Region, source: Place, origin: Region, traffic: Traffic
) -> list[Command]:
    """The commands that move a pattern, bytes on the target's own device, or a few from here."""
    if isinstance(source, Block):
        return graphs.copy_commands(target, to, source, origin)
    if isinstance(source, Pattern):
        fills = source.fills(to, origin)
        return [each for part, unit in fills for each in span_commands("fill", target, part, unit)]
    content = np.empty(to.nbytes, np.uint8)
    copy_bytes(content, Region.span(0, to.nbytes), source, origin)
    traffic.sent += to.nbytes
    return [Command("write", (target, packed_spans(to), content.tobytes()))]


def queue_read(
    block: Block, there: Region, memory: Bytes, here: Region, traffic: Traffic
) -> Execution:
    """Queues a read of a few bytes. They are in `memory` by the time that it is seen to end."""

    def deliver() -> None:
        if not execution.error:
            content = np.frombuffer(execution.value[1][0], np.uint8)
            copy_bytes(memory, here, content, Region.span(0, there.nbytes))
            traffic.received += there.nbytes

    execution = _read(block, there)
    execution.when_done(deliver)
    return execution


def all_ended(queued: list[Queued]) -> Outcome:
    """Ends when all this work has. If any fails, it has the error of that work's block."""
    ended, waiting = Outcome(), len(queued)

    def note_end() -> None:
        nonlocal waiting
        if not (waiting := waiting - 1):
            errors = [block.error or each.error for block, each in queued if each.error]
            ended.settle(error=max(errors, key=is_loss, default=None))

    for _, outcome in queued:
        outcome.when_done(note_end)
    if not queued:
        ended.settle()
    return ended


async def hand_on(
    target: Block, to: Region, source: Block, origin: Region, traffic: Traffic, may_queue: bool
) -> bool:
    """Moves bytes straight between two devices. Returns False if they must come another way."""
    if not (route := await find_route(source.device.link, target.device.link)):
        return False
    started, is_far = time.perf_counter(), source.device.link is not target.device.link
    if may_queue and to.nbytes <= QUEUED_BYTES:
        # It waits on the nodes for a time that the master cannot see, so only its end is known.
        seconds = to.nbytes / target.device.link.pipe.bytes_per_second
        _start_transfer(route, target, to, source, origin, is_awaited=True).when_done(
            lambda: traffic.note(target.device, "relay", time.perf_counter() - seconds, to.nbytes)
        )
    elif await _deliver(route, target, to, source, origin):
        traffic.note(target.device, "relay", started, to.nbytes)
    else:
        return False
    traffic.between_nodes += to.nbytes * is_far
    return True


def fill(block: Block, part: Region, pattern: bytes) -> None:
    """Gives the part the bytes that it would get if the pattern filled all the block."""
    block.device.run_in_turn(span_commands("fill", block, part, pattern))


async def changes(block: Block, part: Region, original: Block, distance: int) -> Region:
    """Covers the bytes of `part` that differ from the original's, which lie `distance` on."""
    for each, region in (block, part), (original, part.shifted(distance)):
        if each.unstored:
            await store(each, region)
    commands = span_commands("changes", block, part, original, distance)
    _, found = await block.device.run(commands).result()
    return Region(np.frombuffer(b"".join(found), "<i8"))


def reaches(source: RemoteDevice, target: RemoteDevice) -> bool:
    """Whether bytes can be expected to go from one to the other without passing the master."""
    return source is target or may_reach(source.link, target.link)


async def store(block: Block, part: Region) -> None:
    """Waits until the node's memory holds this part of the block's present contents."""
    if block.unstored:
        written = block.written
        await block.device.run_in_turn(span_commands("store", block, part)).result()
        if part.nbytes == block.nbytes and block.written is written:
            block.note_stored()
    elif block.written:
        await block.written.settled()
    if error := block.error:
        raise error


async def _await_users(block: Block) -> None:
    for user in [block.last_use, *block.transfers]:
        if user:
            await user.settled()


async def _upload(
    block: Block, there: Region, memory: Bytes, here: Region, traffic: Traffic
) -> None:
    device, started = block.device, time.perf_counter()
    if there.nbytes <= INLINE_BYTES:
        device.run(commands(block, there, memory, here, traffic))
    else:
        await _await_users(block)
        started = time.perf_counter()
        with device.link.in_use():
            await device.link.pipe.upload(block.reference, there, memory, here)
        if not device.traits.shares_host_memory:
            device.run_in_turn(span_commands("load", block, there))
        traffic.sent += there.nbytes
    traffic.note(device, "upload", started, there.nbytes)


def _read(block: Block, there: Region) -> Execution:
    return block.device.run([Command("read", (block, packed_spans(there)))])


async def _download(
    block: Block, there: Region, memory: Bytes, here: Region, traffic: Traffic
) -> None:
    device, started = block.device, time.perf_counter()
    is_at_hand = isinstance(device.link.pipe, SharedPipe) and not block.unstored
    if there.nbytes <= INLINE_BYTES and not (is_at_hand and block.written and block.written.done):
        _, (content,) = await _read(block, there).result()
        copy_bytes(memory, here, np.frombuffer(content, np.uint8), Region.span(0, there.nbytes))
    else:
        await store(block, there)
        started = time.perf_counter()
        with device.link.in_use():
            await device.link.pipe.download(block.reference, there, memory, here)
    traffic.received += there.nbytes
    traffic.note(device, "download", started, there.nbytes)


def _start_transfer(
    route: Route, target: Block, to: Region, source: Block, origin: Region, is_awaited: bool
) -> Execution:
    """Runs a graph of one transfer. If it `is_awaited`, the target's device waits for the bytes.

    Otherwise that device goes on meanwhile, and a failure does the block no harm.
    """
    exchange = Exchange([Transfer(0, source, origin, 1, target, to)])
    graph = graphs.compile_graph([exchange, Stage({1: []}, [exchange] * is_awaited)], 2)
    bound = BoundGraph(graph.parts, [source.device, target.device], graph.slots, {(0, 1): route})
    execution = bound.run(f"moving data from {source.device.name}")
    target.pin_until(execution)
    source.pin_until(execution)  # its copy only seems dispensable before the arrival
    return execution


async def _deliver(route: Route, target: Block, to: Region, source: Block, origin: Region) -> bool:
    """Moves bytes between devices, and returns whether they arrived.

    It waits for both blocks here rather than on the nodes, which leaves the route free meanwhile.
    """
    await store(source, origin)
    if isinstance(pipe := source.device.link.pipe, SharedPipe):  # one copy, from arena to arena
        with source.device.link.in_use():
            memory = pipe.view(source.reference)
        await _upload(target, to, memory, origin, Traffic())
        return not source.error  # a node that ended may have taken its pages with it
    await _await_users(target)
    execution = _start_transfer(route, target, to, source, origin, is_awaited=False)
    try:
        await execution.settled()
    finally:
        execution.cancel()
    if error := target.device.link.ended.error:
        raise error
    if not (execution.error or target.device.traits.shares_host_memory):
        target.device.run_in_turn(span_commands("load", target, to))
    return not execution.error


async def _relay(
    target: Block, to: Region, source: Block, origin: Region, traffic: Traffic
) -> None:
    staging = np.empty(min(to.nbytes, _RELAY_BYTES), np.uint8)
    for start in range(0, to.nbytes, _RELAY_BYTES):
        part = Region.span(start, min(start + _RELAY_BYTES, to.nbytes))
        here = Region.span(0, part.nbytes)
        await _download(source, origin.select(part), staging, here, traffic)
        await _upload(target, to.select(part), staging, here, traffic)
