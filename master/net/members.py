"""Keeps a link to every node that can be reached, dialling again those that cannot."""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from node.keys import ClusterKey

from ..errors import ClusterError
from .addresses import Address
from .dial import SessionSockets, dial
from .link import Link
from .outcome import Signal, report_bug, spawn, start_thread

if TYPE_CHECKING:
    from .discovery import Discovery

log = logging.getLogger("clspan")

_FIRST_RETRY_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 0.8
_REFUSED_RETRY_SECONDS = 3.0  # it answers, but with another key or protocol
_LOOK_SECONDS = 0.1  # a condition may also turn on what signals nothing here
# Any other error may come from the network, or from Dask or Spark, and may pass.
_BUGS = AssertionError, AttributeError, NameError, TypeError


@dataclass
class Contact:
    """A way to reach one node."""

    label: str
    connect: Callable[[], SessionSockets]
    wanted: bool = True
    tried: bool = False
    problem: BaseException | None = None
    identity: tuple[str, str] | None = None  # if it leads to one run of a service, and no later one

    @property
    def is_live(self) -> bool:
        return self.tried and not self.problem


class Members:
    """The nodes that the cluster knows of, and the links to those that are connected."""

    def __init__(self, on_join: Callable[[Link], None]) -> None:
        self.contacts: dict[str, Contact] = {}
        self.links: dict[str, Link] = {}  # by instance
        self.changed = Signal()
        self._on_join = on_join
        self._keepers: set[asyncio.Future[None]] = set()
        self._discovery: Discovery | None = None

    def add(self, key: str, label: str, connect: Callable[[], SessionSockets]) -> None:
        """Starts keeping a link open with `connect`, or updates the contact that has this `key`."""
        if contact := self.contacts.get(key):
            contact.label, contact.connect, contact.wanted = label, connect, True
            return
        self.contacts[key] = Contact(label, connect)
        spawn(self._keep(key), self._keepers)

    def add_listed(self, addresses: Iterable[Address], key: ClusterKey) -> None:
        for address in addresses:
            self.add(str(address), str(address), functools.partial(dial, [address], key))

    def browse(self, key: ClusterKey) -> None:
        """Adds the nodes that zeroconf finds, from now on. Raises OSError if it cannot."""
        from .discovery import Discovery  # slow to import, and often not needed

        def found(instance: str, name: str, addresses: list[Address]) -> None:
            label = f"{name} ({', '.join(map(str, addresses))})"
            self.add(instance, label, functools.partial(dial, addresses, key, instance))

        self._discovery = Discovery(found, self.withdraw, self.links)
        try:
            self._discovery.start()
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot browse for nodes ({error})") from None

    def all_tried(self) -> bool:
        return all(contact.tried for contact in self.contacts.values())

    async def until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Waits until `condition` holds, for `seconds` at most."""
        deadline = time.monotonic() + seconds
        while not condition() and (remaining := deadline - time.monotonic()) > 0:
            await self.changed.wait(min(remaining, _LOOK_SECONDS))

    def withdraw(self, key: str) -> None:
        """Stops dialling. A live link stays, since anyone can forge a zeroconf goodbye."""
        if key in self.contacts:
            self.contacts[key].wanted = False

    async def close(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        for link in list(self.links.values()):
            link.close("the cluster was closed")
        if self._discovery:
            await self._discovery.close()

    async def _keep(self, key: str) -> None:
        """Dials one contact, and dials again whenever its link ends, until it is withdrawn."""
        contact, pause = self.contacts[key], _FIRST_RETRY_SECONDS
        while contact.wanted and not self._is_replaced(contact):
            try:
                link = await self._open(contact)
            except Exception as error:
                contact.tried, contact.problem = True, error
                if isinstance(error, ClusterError):
                    pause = _REFUSED_RETRY_SECONDS
                elif isinstance(error, _BUGS):
                    contact.wanted = False  # or it would fail every call from now on
                    report_bug(error)
                self.changed.notify()
            else:
                contact.tried, contact.problem, pause = True, None, _FIRST_RETRY_SECONDS
                if key == link.description["instance"]:
                    contact.identity = link.identity
                await self._serve(link)
                contact.problem = link.ended.error
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
        del self.contacts[key]
        self.changed.notify()

    def _is_replaced(self, contact: Contact) -> bool:
        """Whether this contact's node has restarted and is connected through another contact.

        A node that was killed said no goodbye, so its record outlives its restart.
        """
        others = (other for other in self.contacts.values() if other is not contact)
        return bool(contact.identity) and any(
            other.identity == contact.identity and other.is_live for other in others
        )

    async def _open(self, contact: Contact) -> Link:
        opening = start_thread(lambda: Link(contact.connect()))
        try:
            link: Link = await opening.result()
        except asyncio.CancelledError:
            opening.when_done(lambda: opening.error or opening.value.close("no longer needed"))
            raise
        return link

    async def _serve(self, link: Link) -> None:
        """Admits a new link to the cluster, and waits for it to end."""
        instance = link.description["instance"]
        if twin := self.links.get(instance):
            link.close("it is connected at another address")
            self.changed.notify()
            await twin.ended.settled()
            return
        for other in list(self.links.values()):
            if other.identity == link.identity and other.has_missed_a_beat:
                other.close("it has restarted")  # now, so that the newcomer can have its name
        self.links[instance] = link
        link.ended.when_done(lambda: self.links.pop(instance))
        link.start()
        self._on_join(link)
        self.changed.notify()
        await link.ended.settled()
        log.warning("clspan: %s", link.ended.error)
        self.changed.notify()
