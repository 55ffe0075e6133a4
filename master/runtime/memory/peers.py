"""Moves bytes straight from a block on one node to a block on another.

The nodes keep the order. Every ticket waits only for tickets issued before it, so however far
ahead the master queues, the oldest unfinished one can always go on.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from node import wire

from ...errors import KernelError
from ...net.link import Link
from ...net.outcome import Outcome
from ...net.pipes import packed_spans
from ...net.routes import Route
from ...plan.regions import Region
from .blocks import Arrivals, Block


class Posted(NamedTuple):
    """What a device must wait for before it touches the bytes of some moves, and then do."""

    transfers: list[Outcome]
    loads: list[tuple[Any, ...]]

    @classmethod
    def joined(cls, parts: Iterable[Posted]) -> Posted:
        whole = cls([], [])
        for part in parts:
            whole.transfers.extend(part.transfers)
            whole.loads.extend(part.loads)
        return whole


def post(
    route: Route,
    target: Block,
    to: Region,
    source: Block,
    origin: Region,
    sending: Posted,
    receiving: Posted,
) -> tuple[Outcome, Outcome]:
    """Queues a move of one span that holds neither device up. The caller pins, and awaits."""
    produced = source.written
    if source.unstored:
        produced = source.device.run([("store", source.reference, packed_spans(origin))], [source])
    receive = _receive(route, target, to, target.last_use, is_awaited=True)
    send = _send(route, source, origin, produced, receive)
    sending.transfers.append(send)
    receiving.transfers.append(receive)
    if not target.device.traits.shares_host_memory:
        receiving.loads.append(("load", target.reference, packed_spans(to)))
    return send, receive


def queue(route: Route, target: Block, to: Region, source: Block, origin: Region) -> None:
    """Waits for nothing. If the bytes do not arrive, the target's `written` fails."""
    for there, here in _pieces(to, origin):
        produced, _, _ = _before_arrivals(source, here)
        if source.unstored:
            produced = source.device.run(
                [("store", source.reference, packed_spans(here))], [source]
            )
        written, last_use, regions = _before_arrivals(target, there)
        receive = _receive(route, target, there, last_use, is_awaited=True)
        send = _send(route, source, here, produced, receive)
        _track(source, here, send)
        load = _load(target, there, receive)
        target.arrivals = Arrivals(load, written, last_use, (*regions, there))
        _pin_until(send, load, target, source)


async def deliver(route: Route, target: Block, to: Region, source: Block, origin: Region) -> bool:
    """Returns whether the bytes arrived. The source is stored, and the target is not in use.

    The target's device goes on with other work meanwhile, and a failure does the block no harm.
    """
    pairs = []
    for there, here in _pieces(to, origin):
        receive = _receive(route, target, there, None, is_awaited=False)
        _track(target, there, receive)
        pairs.append((_send(route, source, here, None, receive), receive, there))
        _track(source, here, pairs[-1][0])
        _pin_until(pairs[-1][0], receive, target, source)
    try:
        for _, receive, _ in pairs:
            await receive.settled()
            if receive.error:
                return False
    finally:
        for send, receive, _ in pairs:
            if not receive.done:
                _abort(route, route.sender, send, "the move was cancelled")
                _abort(route, route.receiver, receive, "the move was cancelled")
    if not target.device.traits.shares_host_memory:
        for _, _, there in pairs:
            _load(target, there, None)
    return True


def _before_arrivals(
    block: Block, part: Region
) -> tuple[Outcome | None, Outcome | None, tuple[Region, ...]]:
    """The last write and use that bear on `part`, and the arrivals since, which all miss it.

    Edges need not wait for halos, or an exchange would pass down the line of nodes in turn.
    """
    if arrivals := block.arrivals:
        load, written, last_use, regions = arrivals
        is_latest = block.written is block.last_use is load
        if is_latest and not load.done and not any(part & other for other in regions):
            return written, last_use, regions
    return block.written, block.last_use, ()


def _receive(
    route: Route, block: Block, part: Region, last_use: Outcome | None, is_awaited: bool
) -> Outcome:
    after = [outcome.ticket for outcome, other in block.transfers.items() if part & other]
    if last_use and not last_use.done:
        after.append(last_use.ticket)
    fields = route.number, after, block.id, packed_spans(part), is_awaited
    return route.receiver.ask(wire.RECEIVE, *fields, label=_label(route))


def _send(
    route: Route, block: Block, part: Region, produced: Outcome | None, receive: Outcome
) -> Outcome:
    def pass_on_failure() -> None:
        if not (error := send.error):
            return
        if isinstance(error, KernelError) and error._kind == wire.UNDELIVERED:
            route.receiver.blame(receive, error)  # or each hop would lengthen the message
        _abort(route, route.receiver, receive, str(error))

    after = [produced.ticket] if produced and (produced.error or not produced.done) else []
    fields = route.number, after, block.id, packed_spans(part), receive.ticket
    send = route.sender.ask(wire.SEND, *fields, label=_label(route))
    send.when_done(pass_on_failure)
    return send


def _load(block: Block, part: Region, receive: Outcome | None) -> Outcome:
    """It leaves the node's memory as it is, so unlike other writers it waits for no send."""
    device = block.device
    load = "load", block.reference, packed_spans(part)
    commands = [] if device.traits.shares_host_memory else [load]
    block.written = device.run(commands, [block], awaits=[receive] if receive else ())
    return block.written


def _abort(route: Route, link: Link, transfer: Outcome, reason: str) -> None:
    if not transfer.done:
        link.tell(wire.ABORT, route.number, transfer.ticket, reason)


def _track(block: Block, part: Region, transfer: Outcome) -> None:
    block.transfers[transfer] = part
    transfer.when_done(functools.partial(block.transfers.pop, transfer, None))


def _pin_until(send: Outcome, arrival: Outcome, target: Block, source: Block) -> None:
    """The source too stays until the arrival, since its copy only seems dispensable before."""

    def unpin() -> None:
        target.unpin()
        source.unpin()

    target.pin()
    source.pin()
    send.when_done(lambda: arrival.when_done(unpin))


def _label(route: Route) -> str:
    return f"moving data from {route.sender.name} to {route.receiver.name}"


def _pieces(to: Region, origin: Region) -> Iterator[tuple[Region, Region]]:
    """Both regions, cut at the same bytes so that no piece has too many spans."""
    if max(len(to.spans), len(origin.spans)) <= wire.MAX_SPANS:
        yield to, origin
        return
    cuts = {0, to.nbytes}
    for region in to, origin:
        ends = np.cumsum(region.spans[:, 1] - region.spans[:, 0])
        cuts.update(ends[wire.MAX_SPANS - 1 :: wire.MAX_SPANS].tolist())
    edges = sorted(cuts)
    for start, stop in zip(edges, edges[1:]):
        part = Region.span(start, stop)
        yield to.select(part), origin.select(part)
