"""Browses for nodes over zeroconf."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from zeroconf import DNSQuestionType, ServiceStateChange, Zeroconf
from zeroconf.asyncio import AsyncServiceBrowser, AsyncServiceInfo, AsyncZeroconf

from node import network, wire

from .addresses import Address


class Discovery:
    """Calls `found(instance, name, addresses)` and `gone(instance)` in the event loop."""

    def __init__(
        self, found: Callable[[str, str, list[Address]], None], gone: Callable[[str], None]
    ) -> None:
        self._found, self._gone = found, gone
        self._zeroconfs: list[AsyncZeroconf] = []
        self._browsers: list[AsyncServiceBrowser] = []
        self._lookups: set[asyncio.Future[None]] = set()

    def start(self) -> None:
        # A question from a port of our own is answered at once, where a multicast answer may be
        # held back for over a second. But only the shared port hears nodes that start later.
        for unicast in (True, False):
            zeroconf = AsyncZeroconf(interfaces=network.multicast_addresses(), unicast=unicast)
            self._zeroconfs.append(zeroconf)
            browser = AsyncServiceBrowser(
                zeroconf.zeroconf,
                wire.SERVICE_TYPE,
                handlers=[self._on_change],
                question_type=DNSQuestionType.QM,
            )
            self._browsers.append(browser)

    async def close(self) -> None:
        for lookup in self._lookups:
            lookup.cancel()
        for browser in self._browsers:
            await browser.async_cancel()
        for zeroconf in self._zeroconfs:
            await zeroconf.async_close()

    def _on_change(
        self, zeroconf: Zeroconf, name: str, state_change: ServiceStateChange, **_: Any
    ) -> None:
        instance = name.partition(".")[0].removeprefix("clspan-")
        if state_change is ServiceStateChange.Removed:
            self._gone(instance)
        else:
            lookup = asyncio.ensure_future(self._look_up(zeroconf, name, instance))
            self._lookups.add(lookup)
            lookup.add_done_callback(self._lookups.discard)

    async def _look_up(self, zeroconf: Zeroconf, name: str, instance: str) -> None:
        record = AsyncServiceInfo(wire.SERVICE_TYPE, name)
        if await record.async_request(zeroconf, 3000, DNSQuestionType.QM) and record.port:
            shown = (record.properties.get(b"name") or b"").decode(errors="replace")
            addresses = [Address(host, record.port) for host in record.parsed_scoped_addresses()]
            # Anyone can announce anything, and this name may reach a terminal.
            self._found(instance, shown if shown.isprintable() else ascii(shown), addresses)
