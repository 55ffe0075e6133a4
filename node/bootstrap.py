"""Runs a module of this folder as part of the package `node`, wherever the folder was copied."""

from __future__ import annotations

if __name__ == "__main__":
    import _signal  # type: ignore[import-not-found]  # loaded already, unlike `signal`

    # First of all, or Ctrl-C during the imports would print a traceback. See signals.py.
    if _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler:
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)

import ctypes
import importlib
import importlib.util
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
NEEDS_UNIX = "nodes need Linux or another Unix, so on Windows they run only inside WSL"


def can_run_nodes() -> bool:
    """False on Windows, where a master imports only those modules that it shares with nodes."""
    try:
        importlib.import_module("fcntl")
    except ImportError:
        return False
    return os.name == "posix"


def command(module: str) -> list[str]:
    """The command line that runs `module.main()` in a new process."""
    return [sys.executable, str(Path(__file__).resolve()), module]


def end_with_parent(parent: int) -> None:
    """For a process that may be stuck in a driver when the one that started it is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        raise SystemExit


def run(module: str, *arguments: object) -> None:
    """Calls `module.main` with the arguments."""
    if not can_run_nodes():
        sys.exit(f"clspan: {NEEDS_UNIX}")
    folder = Path(__file__).resolve().parent
    if folder.stat().st_uid != os.geteuid():  # under sudo, the owner could not delete our files
        sys.dont_write_bytecode = True
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location("node", folder / "__init__.py")
    assert spec is not None
    sys.modules["node"] = importlib.util.module_from_spec(spec)
    try:
        main = importlib.import_module(f"node.{module}").main
    except ModuleNotFoundError as error:
        sys.exit(f"{error}. Run: {sys.executable} -m pip install -r {folder / 'requirements.txt'}")
    main(*arguments)


if __name__ == "__main__":
    run(sys.argv.pop(1))
