"""What the Slurm and HTCondor samples share: their options, and the work that they do."""

import argparse
import contextlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from dask.utils import parse_bytes
from distributed import Client, Security
from options import positive

from master import Cluster


def size(text: str) -> str:
    if parse_bytes(text) < 1 << 28:
        raise argparse.ArgumentTypeError(f"{text!r} is too little; give a size such as 4GiB")
    return text


def job_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("-n", "--size", type=positive, default=2048, help="of the matrices (default: %(default)s)")
    add("--jobs", "--nodes", type=positive, default=2, help="a node each (default: %(default)s)")
    add("--cores", type=positive, default=1, help="per job (default: %(default)s)")
    add("--memory", type=size, default="2GiB", help="per job (default: %(default)s)")
    add("--gpus", type=positive, help="per job (default: none)")
    add("--wait", type=positive, default=600, help="seconds to queue for (default: %(default)s)")
    add("--host", help="this machine's address, as the jobs reach it (default: Dask's guess)")
    return parser


def rehearse(queue, *command: str) -> None:
    """Has the scheduler check the job, since dask-jobqueue hangs when one is refused."""
    if not shutil.which(command[0]):
        sys.exit(f"error: {command[0]} was not found. Run this where you can submit jobs.")
    done = subprocess.run(command, input=queue.job_script(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"error: the job was refused: {done.stderr.strip()}")


@contextlib.contextmanager
def dask_key() -> Iterator[str]:
    """Names a one-off key in this folder. Without one, anyone could run code in the jobs."""
    made = Security.temporary()
    with tempfile.NamedTemporaryFile("w", prefix="dask-", suffix=".pem", dir=".") as file:
        file.write(made.tls_worker_key + made.tls_worker_cert)
        file.flush()
        yield Path(file.name).name


def common_settings(options: argparse.Namespace, key: str) -> dict:
    """The arguments that every dask-jobqueue cluster takes."""
    roles = "client", "scheduler", "worker"
    files = {f"tls_{role}_{part}": key for role in roles for part in ("key", "cert")}
    return {
        "cores": options.cores,
        "memory": options.memory,
        "processes": 1,  # one node drives all of a job's cores and GPUs
        "security": Security(require_encryption=True, tls_ca_file=key, **files),
        "scheduler_options": {"host": options.host, "dashboard_address": "127.0.0.1:0"},
    }


def multiply(queue, options: argparse.Namespace) -> None:
    """Submits the jobs, and checks a product that they all had a share of."""
    n = options.size
    a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32)
    with Client(queue) as client:
        queue.scale(jobs=options.jobs)
        with Cluster.from_dask(
            client, min_nodes=options.jobs, timeout=options.wait, split="always"
        ) as cluster:
            for device in cluster.devices:
                print(f"{device.name}: {device.model}")
            c = cluster.matmul(a, b)
            print(cluster.last_run)
    expected = a @ b
    error = np.abs(c - expected).max() / np.abs(expected).max()
    if not error < 1e-4:
        sys.exit(f"WRONG: the product differs from NumPy's by {error:.1e} of its largest value")
    print(f"OK: matches NumPy to {error:.1e} of the largest value")
