"""The `clspan` command. Each module here adds one subcommand, whose `run` returns the exit code."""

from __future__ import annotations

import argparse
import errno
import importlib
import os
import re
import sys

from node import replaced
from node.version import VERSION

from ..errors import ClusterError
from ..net import identity
from . import node, run
from .terminal import escape_log, escape_unencodable, printable_lines

_COMMANDS = "run", "deploy", "key", "node", "nodes", "doctor", "bench"
_EXIT_CODES = "exit codes: 0 all is well, 1 something failed, 2 bad arguments, 130 interrupted"
_CLOSED_PIPE = 141  # as the shell reports SIGPIPE, for `clspan nodes | head`


def main() -> None:
    if sys.argv[1:2] == ["node"]:  # the service has its own options, log and exit codes
        return node.serve(sys.argv[2:])
    options = _parse(sys.argv[1:])
    identity.name_program(_program_name(options))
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


def _program_name(options: argparse.Namespace) -> str:
    """What nodes call this master: the program of `clspan run`, or else the subcommand."""
    if not options.program:
        return f"clspan {options.command}"
    program, *arguments = map(os.path.basename, options.program)
    scripts = (word for word in arguments if re.fullmatch(r"\S+\.py", word))
    return str(next(scripts, program) if program.startswith("python") else program)


def _is_closed_pipe(error: Exception) -> bool:
    if os.name == "nt" and isinstance(error, OSError) and not error.filename:
        return error.errno in (errno.EPIPE, errno.EINVAL)  # Windows reports either
    return isinstance(error, BrokenPipeError)
