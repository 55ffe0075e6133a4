"""Who this master is. Nodes are told, so that `clspan nodes --watch` can say whom they serve."""

from __future__ import annotations

import getpass
import os
import socket
import sys
from typing import Any

_program: str | None = None


def name_program(name: str) -> None:
    """Sets the program's name, for a process whose own script would say little."""
    global _program
    _program = name


def describe() -> dict[str, Any]:
    """The user, host, process and program. Arguments are left out, since they may hold secrets."""
    return {
        "user": encodable(_user()),
        "host": encodable(socket.gethostname().partition(".")[0]),
        "pid": os.getpid(),
        "program": encodable(_program or _script()),
    }


def encodable(name: str) -> str:
    """Escapes the bytes of a name that were not UTF-8, which msgpack would refuse."""
    return name.encode(errors="backslashreplace").decode()


def _user() -> str:
    try:
        return getpass.getuser()
    except (ImportError, KeyError, OSError):  # as in a container, whose user may have no name
        return ""


def _script() -> str:
    main = sys.modules.get("__main__")
    if module := getattr(getattr(main, "__spec__", None), "name", "").removesuffix("__main__"):
        return "jupyter" if module.startswith("ipykernel") else module.rstrip(".")
    script = os.path.basename(sys.argv[0]) if getattr(sys, "argv", None) else ""
    return "python" if script in ("", "-", "-c", "-m") else script
