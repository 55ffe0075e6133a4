"""The command-line options and error reporting that several samples share."""

import argparse
import sys
import warnings
from collections.abc import Callable

from master import Cluster, ClusterError


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_cluster_options(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--nodes", nargs="+", metavar="HOST[:PORT]", help="default: find them")
    where.add_argument("--local", type=positive, metavar="N", help="start N nodes on this machine")


def connect(options: argparse.Namespace, split: str = "always") -> Cluster:
    """With `split="auto"`, the cluster leaves out a node that saves no time.

    Nodes asked for with --local always share the work, since they are there to show a split.
    """
    if options.local:
        return Cluster.local(options.local, split="always")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "no clspan node was found")
        cluster = Cluster(options.nodes, split=split)
    if split == "auto" or any(node.address != "local" for node in cluster.nodes):
        return cluster
    cluster.close()
    print("The network has no node, so two start on this machine.")
    return Cluster.local(2, split="always")


def run_main(main: Callable[[], None]) -> None:
    """Reports a fault of the cluster or of the user's input in one line."""
    if hasattr(sys.stdout, "reconfigure"):  # on Windows, a pipe's code page lacks most letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
    except (ClusterError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
