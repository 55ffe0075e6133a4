"""Keeps the node's zeroconf record current."""

from __future__ import annotations

import contextlib
import logging

from zeroconf import Error, ServiceInfo, Zeroconf

from . import network, wire
from .session import Host

log = logging.getLogger("clspan")


class Announcer:
    def __init__(self, host: Host, port: int) -> None:
        self._host = host
        self._port = port
        self._addresses: list[str] = []
        self._zeroconf: Zeroconf | None = None
        self._problem = ""

    def refresh(self) -> None:
        """Announces again after a failure or a change of address, as at boot and under DHCP."""
        addresses = network.own_addresses()
        if self._zeroconf and addresses == self._addresses:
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
            self._zeroconf = network.open_zeroconf()
            network.hear_own_interfaces_only(self._zeroconf)
            self._zeroconf.register_service(record, cooperating_responders=True)
        except (OSError, RuntimeError, Error) as error:
            self.close()
            if self._problem != str(error):
                self._problem = str(error)
                log.warning("cannot announce over zeroconf (%s); list this node's address", error)

    def close(self) -> None:
        zeroconf, self._zeroconf = self._zeroconf, None
        if zeroconf:
            with contextlib.suppress(OSError, Error):  # the goodbye is a courtesy
                zeroconf.close()
