"""Sizes up this machine."""

from __future__ import annotations

import atexit
import contextlib
import errno
import hashlib
import logging
import os
import secrets
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

from . import caches, grants
from .activity import NodeActivity
from .arena import Budget
from .drivers import find_devices
from .limits import Limits
from .network import allowed_addresses
from .session import Host

log = logging.getLogger("clspan")


def default_memory() -> int:
    """Three quarters of the RAM that is ours, and no more than a 32-bit process can map."""
    return min(grants.memory(), sys.maxsize) * 3 // 4


def choose_cache() -> None:
    """Gives drivers a cache folder that they can write: without one, PoCL lists no device."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.geteuid() == 0 and os.stat(_nearest_existing(cache)).st_uid:
        # `sudo -E` keeps the user's home, where root's files would break the user's own programs.
        cache = os.path.expanduser("~root/.cache")
    os.environ["XDG_CACHE_HOME"] = cache
    try:
        caches.check()
        if not os.access(_nearest_existing(cache), os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cache)
    except OSError as error:
        log.info(
            "cannot write and lock files in %s (%s), so compiled kernels are kept only until this "
            "node stops",
            os.environ.pop("POCL_CACHE_DIR", None) or cache,
            error.strerror,
        )
        os.environ["XDG_CACHE_HOME"] = temporary = tempfile.mkdtemp(prefix="clspan-")
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)


def _nearest_existing(path: str) -> Path:
    whole = Path(path).absolute()
    return next(part for part in (whole, *whole.parents) if os.path.exists(part))


def _hardware_address() -> str:
    """The one thing that cloned SD cards do not share.

    `uuid.getnode` is the last resort: it can differ with which adapters are up, or be random.
    """
    adapters = []
    for folder in Path("/sys/class/net").glob("*"):
        with contextlib.suppress(OSError):
            is_made_up = (folder / "addr_assign_type").read_text().strip() != "0"
            address = (folder / "address").read_text().strip()
            if address.strip("0:"):
                adapters.append((not (folder / "device").exists(), is_made_up, address))
    return min(adapters)[-1] if adapters else "" if sys.platform == "linux" else str(uuid.getnode())


def survey(
    name: str, port: int, devices: str | None, threads: int, memory: int, duty: float = 1.0
) -> Host:
    Limits.from_environment()  # a malformed limit stops the node now, not each session
    found, problems = find_devices(threads, devices)
    for problem in problems:
        log.info("skipped: %s", problem)
    for device in found:
        log.info("device %d: %s", device.number, device)
        if defect := device.traits["defect"]:
            log.warning("warning: %s has a faulty driver. %s.", name, defect)
    identity = repr((_hardware_address(), allowed_addresses(), port)) if port else name
    tag = hashlib.sha256(identity.encode()).hexdigest()[:6]
    instance, activity = secrets.token_hex(8), NodeActivity(len(found))
    return Host(name, tag, instance, found, Budget(memory), duty, activity)
