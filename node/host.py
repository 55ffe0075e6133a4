"""Sizes up this machine."""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import sys
import uuid

from .arena import Budget
from .drivers import find_devices
from .network import allowed_addresses
from .session import Host

log = logging.getLogger("clspan")


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def default_memory() -> int:
    """Three quarters of RAM, and no more than a 32-bit process can map."""
    ram = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(ram * 3 // 4, sys.maxsize * 3 // 4)


def survey(
    name: str, port: int, devices: str | None, threads: int, memory: int, duty: float = 1.0
) -> Host:
    found, problems = find_devices(threads, devices)
    for problem in problems:
        log.info("skipped: %s", problem)
    for number, device in enumerate(found):
        log.info("device %d: %s", number, device)
    # Cloned SD cards share everything but the network adapter's address.
    identity = repr((uuid.getnode(), allowed_addresses(), port)) if port else name
    tag = hashlib.sha256(identity.encode()).hexdigest()[:6]
    return Host(name, tag, secrets.token_hex(8), found, Budget(memory), duty)
