"""Hosts and node addresses as users write them."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from node.wire import DEFAULT_PORT

# ssh puts users and hosts into a ProxyCommand's shell line, so they hold no shell syntax. Nor do
# they start with a hyphen, as options do.
_ENTRY = re.compile(
    r"(?:(?P<user>\w[\w.@-]*)@)?"
    r"(?:\[(?P<ipv6>[\w:.%-]+)\]|(?P<host>\w[\w.-]*))"
    r"(?::(?P<port>[0-9]{1,5}))?"
)


class Address(NamedTuple):
    """Where a node listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return str(HostEntry(None, self.host, self.port))


class HostEntry(NamedTuple):
    """A `user@host:port` as the user wrote it. The port may be SSH's or the node's."""

    user: str | None
    name: str
    port: int | None

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{user}{name}:{self.port}" if self.port else f"{user}{name}"


def parse_hosts(entries: str | Iterable[str]) -> list[HostEntry]:
    """Parses entries that are separated by commas or white space. `#` starts a comment."""
    words = []
    for text in [entries] if isinstance(entries, str) else entries:
        if not isinstance(text, str):
            raise TypeError(f"a node's address is a string such as 'host:18861', not {text!r}")
        # `CLSPAN_NODES=$(cat hosts)` keeps the file's byte order mark.
        for line in text.replace("\ufeff", "").splitlines():
            words += line.partition("#")[0].replace(",", " ").split()
    return list(dict.fromkeys(map(_parse, words)))


def parse_addresses(nodes: str | Iterable[str]) -> list[Address]:
    """Parses nodes' addresses. It ignores `user@`, so that a list of SSH targets serves too."""
    addresses = (Address(host.name, host.port or DEFAULT_PORT) for host in parse_hosts(nodes))
    return list(dict.fromkeys(addresses))


def read_hosts(path: Path) -> list[HostEntry]:
    try:
        lines = path.read_text(encoding="utf-8").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    hosts = []
    for number, line in enumerate(lines, 1):
        try:
            hosts += parse_hosts(line)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return list(dict.fromkeys(hosts))


def _parse(word: str) -> HostEntry:
    user, at, place = word.rpartition("@")
    if place.count(":") > 1 and not place.startswith("["):
        place = f"[{place}]"
    try:
        match = _ENTRY.fullmatch(user + at + place)
        if not match:
            raise ValueError("write host, user@host, host:port or [IPv6]:port")
        port = int(match["port"]) if match["port"] else None
        if port is not None and not 0 < port < 65536:
            raise ValueError("the port must be from 1 to 65535")
        if match["ipv6"]:
            return HostEntry(match["user"], str(ipaddress.IPv6Address(match["ipv6"])), port)
        if match["host"].isdigit():  # the resolver would take `pi1 22` for a second address
            raise ValueError("a port follows its host after a colon, as in host:port")
        match["host"].encode("idna")  # refuses empty and overlong labels
        return HostEntry(match["user"], match["host"], port)
    except ValueError as error:
        raise ValueError(f"{word!r} is not a node's address: {error}") from None
