"""Which of this machine's addresses clspan may use, and sockets on them."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from typing import TYPE_CHECKING

import ifaddr

if TYPE_CHECKING:
    from zeroconf import Zeroconf

_MULTICAST_ALL = (0, 49), (41, 29)  # Linux's level and option, for IPv4 and IPv6


def allowed_addresses() -> list[str]:
    """The addresses in CLSPAN_INTERFACES. None listed means no limit."""
    words = os.environ.get("CLSPAN_INTERFACES", "").replace(",", " ").split()
    try:
        addresses = list(dict.fromkeys(map(ipaddress.ip_address, words)))
    except ValueError as error:
        raise ValueError(f"CLSPAN_INTERFACES must list IP addresses: {error}") from None
    if any(address.is_unspecified for address in addresses):  # nobody could dial what we announce
        raise ValueError("CLSPAN_INTERFACES takes no wildcard; unset it to use every address")
    return list(map(str, addresses))


def own_addresses() -> list[str]:
    """The allowed addresses, or else all of this machine's that another could dial."""
    if allowed := allowed_addresses():
        return allowed
    found = {
        ipaddress.ip_address(ip.ip if isinstance(ip.ip, str) else ip.ip[0])
        for adapter in ifaddr.get_adapters()
        for ip in adapter.ips
    }
    usable = (ip for ip in found if not (ip.is_loopback or (ip.version == 6 and ip.is_link_local)))
    return sorted(map(str, usable)) or ["127.0.0.1"]


def is_on_allowed_network(host: str) -> bool:
    """Whether the address shares a subnet with one that is allowed."""
    if not (allowed := allowed_addresses()):
        return True
    networks = (
        ipaddress.ip_network(
            (ip.ip if isinstance(ip.ip, str) else ip.ip[0], ip.network_prefix), False
        )
        for adapter in ifaddr.get_adapters()
        for ip in adapter.ips
    )
    address, own = ipaddress.ip_address(host), list(map(ipaddress.ip_address, allowed))
    return any(address in each and any(ip in each for ip in own) for each in networks)


def listen(addresses: list[str], port: int) -> list[socket.socket]:
    """Listens on one port at each address, or everywhere if there are none. Port 0 picks one."""
    if not addresses:
        if socket.has_dualstack_ipv6():
            return [socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)]
        addresses = ["0.0.0.0"]
    listeners: list[socket.socket] = []
    for address in addresses:
        family, *_, target = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        listeners.append(socket.create_server(target, family=family))
        port = listeners[0].getsockname()[1]
    return listeners


def open_zeroconf(unicast: bool = False) -> Zeroconf:
    """Talks over IPv4 wherever there is any, since records carry both kinds of address."""
    from zeroconf import Zeroconf  # slow to import, and private nodes do without

    addresses = own_addresses()
    interfaces = [address for address in addresses if ":" not in address] or addresses
    return Zeroconf(interfaces=interfaces, unicast=unicast)


def hear_own_interfaces_only(zeroconf: Zeroconf) -> None:
    """Linux also delivers multicast from interfaces that only another program has joined.

    Call this once `zeroconf` has started.
    """
    if sys.platform == "linux":
        for reader in zeroconf.engine.readers:
            for option in _MULTICAST_ALL:
                with contextlib.suppress(OSError):  # it is for the other kind of address
                    reader.sock.setsockopt(*option, 0)
