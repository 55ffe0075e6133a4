"""The `clspan` command. Each module here adds one subcommand, whose `run` returns the exit code."""

from __future__ import annotations

import argparse
import errno
import os
import sys

from node.version import VERSION

from ..errors import ClusterError
from . import bench, deploy, doctor, key, nodes
from .terminal import escape_log, escape_unencodable, printable_lines

_EXIT_CODES = "exit codes: 0 all is well, 1 something failed, 2 bad arguments, 130 interrupted"
_CLOSED_PIPE = 141  # as the shell reports SIGPIPE, for `clspan nodes | head`


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="clspan", description="Looks after a clspan cluster.", epilog=_EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"clspan {VERSION}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in deploy, key, nodes, doctor, bench:
        command.add_to(commands)
    options = parser.parse_args()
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


def _is_closed_pipe(error: Exception) -> bool:
    if os.name == "nt" and isinstance(error, OSError) and not error.filename:
        return error.errno in (errno.EPIPE, errno.EINVAL)  # Windows reports either
    return isinstance(error, BrokenPipeError)
