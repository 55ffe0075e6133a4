"""Which of this machine's addresses clspan may use."""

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

_IP_MULTICAST_ALL = 49
_IPV6_MULTICAST_ALL = 29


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


def open_zeroconf(unicast: bool = False) -> Zeroconf:
    """Talks over IPv4 wherever there is any, since records carry both kinds of address."""
    from zeroconf import Zeroconf  # slow to import, and private nodes do without

    addresses = own_addresses()
    interfaces = [address for address in addresses if ":" not in address] or addresses
    zeroconf = Zeroconf(interfaces=interfaces, unicast=unicast)
    # Linux would also deliver what arrives on interfaces that only another program has joined.
    listener = getattr(zeroconf.engine, "_listen_socket", None)
    if listener and sys.platform == "linux":
        with contextlib.suppress(OSError):
            if listener.family == socket.AF_INET:
                listener.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)
            else:
                listener.setsockopt(socket.IPPROTO_IPV6, _IPV6_MULTICAST_ALL, 0)
    return zeroconf
