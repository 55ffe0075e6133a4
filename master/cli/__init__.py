"""The `clspan` command. Each module here adds one subcommand, whose `run` returns the exit code."""

from __future__ import annotations

import argparse
import errno
import importlib
import os
import sys

from node import replaced
from node.version import VERSION

from ..errors import ClusterError
from . import run
from .terminal import escape_log, escape_unencodable, printable_lines

_COMMANDS = "run", "deploy", "key", "nodes", "doctor", "bench"
_EXIT_CODES = "exit codes: 0 all is well, 1 something failed, 2 bad arguments, 130 interrupted"
_CLOSED_PIPE = 141  # as the shell reports SIGPIPE, for `clspan nodes | head`


def main() -> None:
    options = _parse(sys.argv[1:])
    replaced.restore(os.environ)  # under `clspan run`, it is still this machine that we look at
    escape_log()
    escape_unencodable()
    try:
        code = options.run(options)
        sys.stdout.flush()  # here, where a closed pipe is caught
        sys.exit(code)
    except (ClusterError, OSError, ValueError) as error:
        if not _is_closed_pipe(error):
            sys.exit(printable_lines(f"clspan: {error}"))
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit
        sys.exit(_CLOSED_PIPE)
    except KeyboardInterrupt:
        sys.exit(130)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="clspan",
        description="Runs OpenCL programs on a clspan cluster, and looks after the cluster.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=f"clspan {VERSION}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    chosen = [name for name in _COMMANDS if words[:1] == [name]]
    for name in chosen or _COMMANDS:  # importing the others would slow the start
        importlib.import_module(f".{name}", __name__).add_to(commands)
    if chosen != ["run"]:
        return parser.parse_args(words, argparse.Namespace(program=[]))
    ours, program = run.split_arguments(words[1:])
    return parser.parse_args(["run", *ours], argparse.Namespace(program=program))


def _is_closed_pipe(error: Exception) -> bool:
    if os.name == "nt" and isinstance(error, OSError) and not error.filename:
        return error.errno in (errno.EPIPE, errno.EINVAL)  # Windows reports either
    return isinstance(error, BrokenPipeError)
