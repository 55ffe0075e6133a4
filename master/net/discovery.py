"""Browses for nodes over zeroconf."""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Container, Coroutine
from typing import Any

from zeroconf import (  # type: ignore[attr-defined]  # some are not in its __all__
    DNSOutgoing,
    DNSPointer,
    DNSQuestion,
    DNSQuestionType,
    ServiceStateChange,
    Zeroconf,
    current_time_millis,
)
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from node import network, wire

from .addresses import Address

_QUERY, _POINTER, _INTERNET = 0, 12, 1  # DNS flags, record type and class
_FIRST_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 1.5


class Discovery:
    """Reports nodes as they announce themselves and leave.

    Calls `found(instance, name, addresses)` and `gone(instance)` in the event loop.
    """

    def __init__(
        self,
        found: Callable[[str, str, list[Address]], None],
        gone: Callable[[str], None],
        members: Container[str],
    ) -> None:
        self._found, self._gone, self._members = found, gone, members
        self._zeroconfs: list[AsyncZeroconf] = []
        self._browsers: list[AsyncServiceBrowser] = []
        self._tasks: set[asyncio.Future[None]] = set()

    def start(self) -> None:
        # A question from a port of our own is answered at once, where a multicast answer may be
        # held back for over a second. But only the shared port hears nodes that start later.
        self._spawn(self._ask(self._browse(unicast=True)))
        with contextlib.suppress(OSError):  # another program keeps that port to itself
            self._spawn(self._confine(self._browse(unicast=False)))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for browser in self._browsers:
            await browser.async_cancel()
        for zeroconf in self._zeroconfs:
            await zeroconf.async_close()

    def _browse(self, unicast: bool) -> Zeroconf:
        zeroconf = network.open_zeroconf(unicast)
        self._zeroconfs.append(AsyncZeroconf(zc=zeroconf))
        browser = AsyncServiceBrowser(
            zeroconf,
            wire.SERVICE_TYPE,
            handlers=[self._on_change],
            question_type=DNSQuestionType.QM,
        )
        self._browsers.append(browser)
        return zeroconf

    async def _confine(self, zeroconf: Zeroconf) -> None:
        await zeroconf.async_wait_for_start()
        network.hear_own_interfaces_only(zeroconf)

    async def _ask(self, zeroconf: Zeroconf) -> None:
        """Asks for nodes again and again, which also finds those whose announcement was lost.

        A node ignores a packet that it saw in the last second, and browsers' are all alike, so each
        of these has an id of its own. They list the members as known answers, so those stay quiet.
        """
        await zeroconf.async_wait_for_start()
        pause = _FIRST_PAUSE_SECONDS
        while True:
            query = DNSOutgoing(_QUERY, multicast=False, id_=1 + secrets.randbelow(0xFFFF))
            query.add_question(DNSQuestion(wire.SERVICE_TYPE, _POINTER, _INTERNET))
            for known in zeroconf.cache.get_all_by_details(wire.SERVICE_TYPE, _POINTER, _INTERNET):
                if isinstance(known, DNSPointer) and _instance(known.alias) in self._members:
                    query.add_answer_at_time(known, current_time_millis())
            zeroconf.async_send(query)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _on_change(
        self, zeroconf: Zeroconf, name: str, state_change: ServiceStateChange, **_: Any
    ) -> None:
        instance = _instance(name)
        if state_change is ServiceStateChange.Removed:
            self._gone(instance)
        else:
            self._spawn(self._look_up(zeroconf, name, instance))

    async def _look_up(self, zeroconf: Zeroconf, name: str, instance: str) -> None:
        record = AsyncServiceInfo(wire.SERVICE_TYPE, name)
        if await record.async_request(zeroconf, 3000, DNSQuestionType.QM) and record.port:
            shown = (record.properties.get(b"name") or b"").decode(errors="replace")
            addresses = [Address(host, record.port) for host in record.parsed_scoped_addresses()]
            # The port is shared, so answers meant for a browser on another interface come too.
            if not any(network.is_on_allowed_network(each.host) for each in addresses):
                return
            # Anyone can announce anything, and this name may reach a terminal.
            self._found(instance, shown if shown.isprintable() else ascii(shown), addresses)


def _instance(name: str) -> str:
    return name.partition(".")[0].removeprefix("clspan-")
