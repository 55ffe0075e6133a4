"""Node addresses as users write them."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterable
from typing import NamedTuple

from node.wire import DEFAULT_PORT

_WITH_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_addresses(nodes: str | Iterable[str]) -> list[Address]:
    """Entries are separated by commas or white space; `#` starts a comment."""
    words = []
    for text in [nodes] if isinstance(nodes, str) else nodes:
        if not isinstance(text, str):
            raise TypeError(f"a node's address is a string such as 'host:18861', not {text!r}")
        words += re.sub(r"#.*", "", text).replace(",", " ").split()
    return list(dict.fromkeys(map(_parse, words)))


def _parse(word: str) -> Address:
    place = word.rpartition("@")[2]  # so that a list of SSH targets serves too
    if place.count(":") > 1 and not place.startswith("["):
        place = f"[{place}]"
    try:
        match = _WITH_PORT.fullmatch(place)
        if not match:
            raise ValueError("write host, host:port or [IPv6]:port")
        port = int(match["port"] or DEFAULT_PORT)
        if not 0 < port < 65536:
            raise ValueError("the port must be from 1 to 65535")
        if match["ipv6"]:
            return Address(str(ipaddress.IPv6Address(match["ipv6"])), port)
        match["host"].encode("idna")  # refuses empty and overlong labels
        return Address(match["host"], port)
    except ValueError as error:
        raise ValueError(f"{word!r} is not a node's address: {error}") from None
