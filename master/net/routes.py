"""Which nodes can send straight to which, found out by introducing them on first need."""

from __future__ import annotations

import ipaddress
import itertools
import logging
import socket
import time

from node import wire

from .addresses import Address, parse_addresses
from .link import Link
from .outcome import Outcome

log = logging.getLogger("clspan")

_PATIENCE_SECONDS = 1.0  # for a first introduction; after that, bytes go through the master
_RETRY_SECONDS = 10.0

_numbers = itertools.count(1)


class Route:
    """One connection, from one node to another. Once closed it stays closed."""

    def __init__(self, sender: Link, receiver: Link, patience: float) -> None:
        self.number = next(_numbers)
        self.sender, self.receiver = sender, receiver
        self.is_open = False
        self.closed_at: float | None = None
        self.patient_until = time.monotonic() + patience
        for link in sender, receiver:
            link.route_closers[self.number] = self.close
        self.introduction = (
            self._attach() if sender is receiver or sender.handover else self._dial()
        )
        self.introduction.when_done(self._introduced)

    @property
    def is_due_again(self) -> bool:
        return self.closed_at is not None and time.monotonic() > self.closed_at + _RETRY_SECONDS

    def close(self, reason: str) -> None:
        """Fails the route's unfinished tickets, on both nodes."""
        self.is_open, self.closed_at = False, time.monotonic()
        for link in self.sender, self.receiver:
            link.route_closers.pop(self.number, None)
            link.tell(wire.PART, self.number, reason)
        if not (self.sender.ended.done or self.receiver.ended.done):
            names = self.sender.name, self.receiver.name
            log.info("clspan: bytes from %s to %s go through the master: %s", *names, reason)

    def _dial(self) -> Outcome:
        addresses, theirs = _addresses(self.sender, self.receiver), self.receiver.description
        fields = self.number, addresses, theirs["instance"], theirs["session"]
        return self.sender.ask(wire.INTRODUCE, *fields, label="dialling")

    def _attach(self) -> Outcome:
        """Connects two ends on one machine with a socket pair, which can be used at once."""
        outcome = Outcome()
        try:
            if self.sender is self.receiver:
                self.sender.tell(wire.ATTACH, self.number, (wire.SEND, wire.RECEIVE))
            else:
                one, other = socket.socketpair()
                with one, other:
                    self._hand_over(self.sender, wire.SEND, one)
                    self._hand_over(self.receiver, wire.RECEIVE, other)
        except OSError as error:
            outcome.settle(error=error)
        else:
            outcome.settle()
        return outcome

    def _hand_over(self, link: Link, kind: str, end: socket.socket) -> None:
        assert link.handover
        socket.send_fds(link.handover, [b"\0"], [end.fileno()])
        link.tell(wire.ATTACH, self.number, (kind,))

    def _introduced(self) -> None:
        if self.introduction.error or self.closed_at is not None:
            self.close(str(self.introduction.error or "it was closed while being opened"))
        else:
            self.is_open = True


def open_route(sender: Link, receiver: Link) -> Route | None:
    """The route between two nodes, if one is open now."""
    route = sender.routes.get(receiver)
    return route if route and route.is_open else None


def may_reach(sender: Link, receiver: Link) -> bool:
    """Whether a route is worth trying. One that failed a short while ago is not."""
    if sender.ended.done or receiver.ended.done or bool(sender.handover) != bool(receiver.handover):
        return False
    route = sender.routes.get(receiver)
    return not route or route.closed_at is None or route.is_due_again


async def find_route(sender: Link, receiver: Link) -> Route | None:
    """An open route, if there is one or one can be had soon."""
    if opened := open_route(sender, receiver):
        return opened
    if not may_reach(sender, receiver):
        return None
    route: Route | None = sender.routes.get(receiver)
    if not route or route.is_due_again:
        sender.routes = {link: each for link, each in sender.routes.items() if not link.ended.done}
        route = sender.routes[receiver] = Route(sender, receiver, 0 if route else _PATIENCE_SECONDS)
    if (patience := route.patient_until - time.monotonic()) > 0:
        await route.introduction.settled(patience)
    return route if route.is_open else None


def _addresses(sender: Link, receiver: Link) -> list[Address]:
    """Where the sender should dial the receiver. A loopback address may lead elsewhere."""
    theirs, ours = (parse_addresses(link.address)[0] for link in (receiver, sender))
    if not _is_loopback(theirs.host) or _is_loopback(ours.host):
        return [theirs]
    hosts, port = receiver.description["addresses"], receiver.description["port"]
    return [*(Address(host, port) for host in hosts if not _is_loopback(host)), theirs]


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
