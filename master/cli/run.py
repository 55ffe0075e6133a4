"""`clspan run`: runs an OpenCL program, unchanged, with the cluster as its only device."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from ..errors import ClusterError, NoNodesError
from . import terminal

if TYPE_CHECKING:
    from ..cluster import Cluster
    from ..opencl.session import LaunchListener

_DETAILS = (
    "Everything from PROGRAM on is the program's. Without --nodes or --local, the nodes are those "
    "in CLSPAN_NODES, else those on the network, else one on this machine. Exits as the program "
    "does, or with 127 if it is not found, 126 if it cannot be executed, or 1 if the cluster "
    "cannot be opened."
)
_WITHOUT_VALUE = "--report", "--help", "-h"
_MOST_LOCAL_NODES = 256


def add_to(commands: Any) -> None:
    about = "run an OpenCL program, unchanged, with the cluster as its device"
    parser: argparse.ArgumentParser = commands.add_parser(
        "run",
        help=about,
        description=f"{about[0].upper()}{about[1:]}.",
        epilog=_DETAILS,
        usage="%(prog)s [OPTIONS] [--] PROGRAM [ARGUMENT ...]",
        allow_abbrev=False,
    )
    add, add_place = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_place(
        "--nodes",
        type=_node_list,
        action="append",
        metavar="LIST",
        help="host, host:port or [IPv6]:port, with commas",
    )
    add_place(
        "--local",
        type=_count(1, _MOST_LOCAL_NODES),
        metavar="N",
        help="start N nodes on this machine",
    )
    add("--min-nodes", type=_count(0), metavar="N", help="wait until there are N nodes")
    add("--devices", choices=["cpu", "gpu", "accelerator"], help="use only devices of this type")
    add(
        "--split",
        choices=["auto", "always"],
        default="auto",
        help="always: use every device, even where that is slower",
    )
    add("--type", choices=["cpu", "gpu"], help="what the device says that it is")
    add("--report", action="store_true", help="at the end, a table of kernels on standard error")
    add("--report-json", metavar="FILE", help="the same, as JSON in this file")
    parser.set_defaults(run=run, refuse=parser.error)


def split_arguments(words: list[str]) -> tuple[list[str], list[str]]:
    """Divides the words after `run` into our options and the program's command line.

    argparse would look at the program's options too, and drop a `--` from among them.
    """
    end = 0
    while end < len(words) and words[end].startswith("-"):
        if words[end] == "--":
            return words[:end], words[end + 1 :]
        has_value = words[end] not in _WITHOUT_VALUE and "=" not in words[end]
        end += 2 if has_value and words[end + 1 : end + 2] != ["--"] else 1
    return words[:end], words[end:]


def run(options: argparse.Namespace) -> NoReturn:
    if not options.program:
        options.refuse("name the program to run")
    if options.local and (options.min_nodes or 0) > options.local:
        options.refuse(f"--min-nodes {options.min_nodes} is more than --local {options.local}")
    from ..opencl import library

    library.check_machine()
    from . import run_program  # it needs Linux

    try:
        code = _run(options)
    except run_program.CannotExecute as error:
        _say(f"clspan: {error}")
        code = error.code
    run_program.end_as(code)


def _run(options: argparse.Namespace) -> int:
    """Returns the program's exit code, or minus its signal."""
    from . import run_program

    path = run_program.find(options.program[0])
    given = run_program.given_environment()
    # Until the program starts, this process mostly imports. These two make that quicker.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    from ..opencl.report import KernelReport
    from . import run_report

    json_file = None if options.report_json is None else run_report.open_file(options.report_json)
    descriptors = run_program.Descriptors()
    report = KernelReport()
    on_launch = report.add if options.report or json_file else None
    with _serving(options, given, on_launch) as environment:
        code = run_program.run(path, options.program, environment, descriptors)
    if options.report:
        _say(run_report.as_text(report))
    try:
        if json_file:
            run_report.write_json(report, json_file)
    except ClusterError as error:
        _say(f"clspan: {error}")
        return code or 1
    return code


@contextlib.contextmanager
def _serving(
    options: argparse.Namespace, given: dict[str, str], on_launch: LaunchListener | None
) -> Iterator[dict[str, str]]:
    """Opens the cluster and serves it as a device. Gives the environment that leads there."""
    from ..opencl import environment, library, warm_up

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(environment.private_folder())
        settings = environment.for_program(given, folder, library.build(folder))
        cluster = _open_cluster(options)
        stack.callback(cluster._shut_down)  # which abandons the work that programs have left
        warm_up.start_workers(cluster._context)
        from ..opencl.server import DriverServer  # while the workers start

        server = DriverServer(
            cluster._context, environment.socket_path(folder), options.type, on_launch
        )
        stack.callback(_close, server.close)
        warm_up.start_parser()
        gc.freeze()  # modules are never garbage, so collections need not look at them
        gc.enable()
        yield settings


def _open_cluster(options: argparse.Namespace) -> Cluster:
    from ..cluster import Cluster

    warnings.showwarning = lambda message, *_, **__: _say(f"clspan: {message}")
    shared = {"min_nodes": options.min_nodes, "devices": options.devices, "split": options.split}
    try:
        if options.local:
            return Cluster.local(options.local, **shared)
        return Cluster(options.nodes and ",".join(options.nodes), **shared)
    except NoNodesError as error:
        raise NoNodesError(str(error).replace("`devices=`", "--devices")) from None


def _close(close: Callable[[], None]) -> None:
    """The program's exit code and the report matter more than a cluster that has failed."""
    with contextlib.suppress(ClusterError):
        close()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # nobody reads standard error any more
        print(terminal.printable_lines(text), file=sys.stderr, flush=True)


def _node_list(word: str) -> str:
    terminal.addresses(word)
    return word


def _count(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(word: str) -> int:
        if word.isdecimal() and least <= int(word) <= (most or int(word)):
            return int(word)
        limit = f"from {least} to {most}" if most else f"of {least} or more"
        raise argparse.ArgumentTypeError(f"give a number {limit}, not {word!r}")

    return parse
