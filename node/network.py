"""Which of this machine's addresses clspan may use."""

from __future__ import annotations

import ipaddress
import os

import ifaddr


def allowed_addresses() -> list[str]:
    """The addresses in CLSPAN_INTERFACES. None listed means no limit."""
    words = os.environ.get("CLSPAN_INTERFACES", "").replace(",", " ").split()
    try:
        return list(dict.fromkeys(str(ipaddress.ip_address(word)) for word in words))
    except ValueError as error:
        raise ValueError(f"CLSPAN_INTERFACES must list IP addresses: {error}") from None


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


def multicast_addresses() -> list[str]:
    """Where zeroconf talks: over IPv4 wherever there is any, since records carry both kinds."""
    addresses = own_addresses()
    return [address for address in addresses if ":" not in address] or addresses
