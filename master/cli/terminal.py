"""What the subcommands that look at nodes share: their options, and safe text and tables."""

from __future__ import annotations

import argparse
import ctypes
import io
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any

from ..display.markup import printable
from ..net.addresses import Address, parse_addresses

_WINDOWS_STANDARD_OUTPUT, _WINDOWS_ESCAPE_CODES = -11, 0x4


def add_command(commands: Any, name: str, about: str, details: str) -> argparse.ArgumentParser:
    """Adds a subcommand that takes nodes and `--json`."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=about, description=f"{about[0].upper()}{about[1:]}.", epilog=details
    )
    parser.add_argument(
        "nodes",
        nargs="*",
        type=addresses,
        metavar="NODE",
        help="host, host:port or [IPv6]:port (default: CLSPAN_NODES, else those on the network)",
    )
    parser.add_argument("--json", action="store_true", help="print only JSON on standard output")
    return parser


def listed_nodes(options: argparse.Namespace) -> list[Address]:
    """The nodes named as arguments, or else in CLSPAN_NODES. An empty list means discovery."""
    if options.nodes:
        return list(dict.fromkeys(address for word in options.nodes for address in word))
    try:
        return parse_addresses(os.environ.get("CLSPAN_NODES", ""))
    except ValueError as error:
        raise ValueError(f"in CLSPAN_NODES, {error}") from None


def addresses(word: str) -> list[Address]:
    """Reads an argument that lists nodes."""
    try:
        listed = parse_addresses(word)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not listed:  # as from an unset shell variable, which must not mean every node
        raise argparse.ArgumentTypeError(f"{word!r} names no node")
    return listed


def add_seconds(parser: argparse.ArgumentParser, flag: str, default: int, about: str) -> None:
    """Adds an option that is a number of seconds."""
    text = f"{about} (default: {default})"
    parser.add_argument(flag, type=_seconds, default=default, metavar="SECONDS", help=text)


def _seconds(word: str) -> float:
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not 0 < value <= 3600:
        raise argparse.ArgumentTypeError(f"give seconds above 0 and up to 3600, not {word!r}")
    return value


def at_least(least: int, most: float = math.inf) -> Callable[[str], int]:
    """The type of an option that is a whole number."""

    def whole_number(word: str) -> int:
        if not (word.isdecimal() and least <= int(word) <= most):
            limits = f"from {least} to {most}" if most < math.inf else f"of {least} or more"
            raise argparse.ArgumentTypeError(f"give a whole number {limits}, not {word!r}")
        return int(word)

    return whole_number


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


class _Escaping(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def escape_log() -> None:
    """Escapes control characters in the library's warnings, which hold nodes' own names."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Escaping())
    logging.getLogger("clspan").handlers[:] = [handler]


def escape_unencodable() -> None:
    """Makes standard output escape the letters that its encoding lacks.

    On Windows, output to a file or pipe is in a code page that lacks most letters.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def allow_escape_codes() -> None:
    """Turns on ANSI escape codes in Windows's console, which ignores them by default."""
    if sys.platform == "win32":
        kernel32, mode = ctypes.WinDLL("kernel32"), ctypes.c_ulong()
        kernel32.GetStdHandle.restype = ctypes.c_void_p
        console = ctypes.c_void_p(kernel32.GetStdHandle(_WINDOWS_STANDARD_OUTPUT))
        if kernel32.GetConsoleMode(console, ctypes.byref(mode)):
            kernel32.SetConsoleMode(console, mode.value | _WINDOWS_ESCAPE_CODES)


def table(rows: Sequence[Sequence[object]], numeric: Container[int] = ()) -> str:
    """Formats rows as aligned text. The columns that are `numeric` are set to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if column in numeric else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in cells
    )


def print_json(report: object, indent: int | None = 2) -> None:
    print(json.dumps(report, indent=indent), flush=True)
