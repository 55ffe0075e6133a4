"""Keeps the node's zeroconf record current."""

from __future__ import annotations

import logging

from zeroconf import ServiceInfo, Zeroconf

from . import network, wire
from .session import Host

log = logging.getLogger("clspan")


class Announcer:
    def __init__(self, host: Host, port: int) -> None:
        self._host = host
        self._port = port
        self._addresses: list[str] = []
        self._zeroconf: Zeroconf | None = None

    def refresh(self) -> None:
        """Announces again if the addresses changed, as they do at boot and under DHCP."""
        addresses = network.own_addresses()
        if addresses == self._addresses:
            return
        self.close()
        self._addresses = addresses
        # Named by instance, since cloned SD cards share a host name.
        label = f"clspan-{self._host.instance}"
        record = ServiceInfo(
            wire.SERVICE_TYPE,
            f"{label}.{wire.SERVICE_TYPE}",
            port=self._port,
            properties={"name": self._host.name},
            server=f"{label}.local.",
            parsed_addresses=addresses,
        )
        try:
            self._zeroconf = Zeroconf(interfaces=network.multicast_addresses())
            self._zeroconf.register_service(record, cooperating_responders=True)
        except (OSError, RuntimeError) as error:
            log.warning("cannot announce over zeroconf (%s); masters must list this node", error)

    def close(self) -> None:
        if self._zeroconf:
            self._zeroconf.close()
            self._zeroconf = None
