"""The command-line options, error reporting and handling of Ctrl-C that the samples share.

A sample imports this first, so that Ctrl-C is quiet while the slow libraries load too.
"""

from __future__ import annotations

import os
import signal
import sys

INTERRUPTED = 128 + signal.SIGINT


def on_ctrl_c(handler: Callable[..., object]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a script's background job
        signal.signal(signal.SIGINT, handler)


def end_at_once(*_: object) -> None:
    """Raises nothing, since a library that is loading may report an exception as its own fault."""
    os._exit(INTERRUPTED)


# A test or a benchmark that imports a sample keeps its own Ctrl-C.
if os.path.dirname(os.path.realpath(__file__)) == os.path.dirname(
    os.path.realpath(getattr(sys.modules["__main__"], "__file__", os.devnull))
):
    on_ctrl_c(end_at_once)

import argparse  # noqa: E402
import threading  # noqa: E402
import time  # noqa: E402
import warnings  # noqa: E402
from collections.abc import Callable  # noqa: E402

from master import Cluster, ClusterError  # noqa: E402

TIDYING_SECONDS = 5


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def address(text: str) -> str:
    """--nodes takes every word after it, so a file there would be looked up as a host."""
    if "/" in text or ("." in text and os.path.isfile(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a host; put files before --nodes")
    return text


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--nodes", nargs="+", type=address, metavar="HOST[:PORT]", help="default: find them")
    add("--local", type=positive, metavar="N", help="start N nodes on this machine")


def connect(options: argparse.Namespace, split: str = "always") -> Cluster:
    """With `split="auto"`, the cluster leaves out a node that saves no time.

    Nodes asked for with --local always share the work, since they are there to show a split.
    """
    if options.local:
        return Cluster.local(options.local, split="always")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no clspan node was found")
        cluster = Cluster(options.nodes, split=split)
    if any(node.address != "local" for node in cluster.nodes):
        return cluster
    if split == "auto":
        print("The network has no node, so one starts on this machine.", file=sys.stderr)
        return cluster
    cluster.close()
    print("The network has no node, so two start on this machine.")
    return Cluster.local(2, split="always")


class Interruption:
    """Raises KeyboardInterrupt once, so that nodes, jobs and temporary files are tidied away.

    Another Ctrl-C ends the program only if the tidying has had its time.
    """

    def __init__(self) -> None:
        self.since: float | None = None

    def __call__(self, *_: object) -> None:
        if self.since is None:
            self.since = time.monotonic()
            raise KeyboardInterrupt
        if time.monotonic() > self.since + TIDYING_SECONDS:
            end_at_once()

    def repeat_if_lost(self, lost: sys.UnraisableHookArgs) -> None:
        """Python prints and drops an exception that is raised while a finalizer runs."""
        if lost.exc_type is KeyboardInterrupt:
            self.since = None
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        elif self.since is None:  # later ones come from objects that Ctrl-C left half made
            sys.__unraisablehook__(lost)


def run_main(main: Callable[[], None]) -> None:
    """Reports a fault of the cluster or of the user's input in one line, and Ctrl-C in none."""
    if hasattr(sys.stdout, "reconfigure"):  # on Windows, a pipe's code page lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    interruption = Interruption()
    sys.unraisablehook = interruption.repeat_if_lost
    try:
        try:
            on_ctrl_c(interruption)
            main()
        finally:
            if interruption.since is None:
                on_ctrl_c(end_at_once)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ClusterError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    finally:
        if interruption.since is not None:  # whatever a library has made of the exception
            sys.exit(INTERRUPTED)
