"""One side of a comparison, in a new process of its own with empty caches.

A *setup* is a function that the process calls with a row's inputs. It imports its library, so that
the cold time includes that, and returns its configurations by name. Each of those takes a number of
threads, and returns the `Work` to time.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
from measure import IS_TINY, TREE, services

from history import checkout  # isort: skip  (measure makes it importable)

_TURN_SECONDS = 0.1  # briefer work is repeated for this long
# Left to itself, glibc returns large arrays to the system, and each call pays to map them again.
_PEER_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
# These would hold a peer to an old kernel or to fewer threads.
_PEER_HANDICAPS = ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]
_PEER_HANDICAPS += [f"{library}_NUM_THREADS" for library in ("OPENBLAS", "OMP", "MKL")]

RESOURCES = contextlib.ExitStack()  # what setups keep open until their process ends


class Work(NamedTuple):
    run: Callable[[], Any]
    read: Callable[[Any], Any] = lambda result: result  # untimed: makes it a result to check
    trial: Callable[[], Any] | None = None  # a short form of a long run, for choosing and warming


Configurations = dict[str, Callable[[int], Work]]
Setup = Callable[..., Configurations]


def only(work: Work) -> Configurations:
    return {"": lambda threads: work}


@functools.cache
def local_cluster(nodes: int = 1) -> Any:
    from master import Cluster

    return RESOURCES.enter_context(Cluster.local(nodes))


@functools.cache
def tls_cluster(nodes: int = 1, split: str = "auto") -> Any:
    """One service with every core, or several with one each."""
    from master import Cluster

    addresses = RESOURCES.enter_context(services(nodes, *(["--threads", 1] * (nodes > 1))))
    return RESOURCES.enter_context(Cluster(addresses, min_nodes=nodes, split=split))


class Timer:
    """Lives in the contender's process."""

    def __init__(self) -> None:
        self._result: Any = None

    def begin(self, setup: Setup, inputs: Sequence[Any], threads: int) -> float:
        """Seconds until the first result, in the first configuration."""
        started = time.perf_counter()
        self._configurations = setup(*inputs)
        self._work = next(iter(self._configurations.values()))(threads)
        self._result = self._work.run()
        return time.perf_counter() - started

    def choose(self, threads: Sequence[int]) -> tuple[str, int]:
        """Takes up the fastest configuration, and then the fastest number of threads for it."""

        @functools.cache
        def seconds(name: str, count: int) -> float:
            work = self._configurations[name](count)
            return min(_turn(work.trial or work.run)[0] for _ in range(2))

        name = _least(list(self._configurations), lambda name: seconds(name, threads[0]))
        count = _least(threads, lambda count: seconds(name, count))
        if seconds.cache_info().currsize:
            self._work = self._configurations[name](count)
        (self._work.trial or self._work.run)()
        return name, count

    def turn(self) -> float:
        self._result = None  # so that its memory can be used again, as in a loop
        seconds, self._result = _turn(self._work.run)
        return seconds

    def usage(self) -> tuple[float, float]:
        """Runs the work once. Returns the seconds that passed, and this process's CPU seconds."""
        wall, cpu = time.perf_counter(), time.process_time()
        self._result = self._work.run()
        return time.perf_counter() - wall, time.process_time() - cpu

    def result(self) -> Any:
        return self._work.read(self._result)

    def versions(self, packages: Sequence[str]) -> str:
        from threadpoolctl import threadpool_info

        found = [f"{name} {metadata.version(name)}" for name in packages]
        for pool in threadpool_info() if "numpy" in packages else ():
            if pool["user_api"] == "blas":
                found.append(
                    f"{pool['internal_api']} {pool['version']} ({pool.get('architecture')})"
                )
        return ", ".join(dict.fromkeys(found))


def _least(options: Sequence[Any], key: Callable[[Any], float]) -> Any:
    return min(options, key=key) if len(options) > 1 else options[0]


def _turn(run: Callable[[], Any]) -> tuple[float, Any]:
    """Seconds for each call, and the last result. Of several, the first only wakes the threads."""
    times = [time.perf_counter()]
    while True:
        result = run()
        times.append(time.perf_counter())
        if IS_TINY or times[-1] - times[0] > _TURN_SECONDS:
            times = times[len(times) > 2 :]
            return (times[-1] - times[0]) / (len(times) - 1), result
        del result


def _serve(orders: Connection) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for the tables
    timer = Timer()
    with RESOURCES:
        while order := orders.recv():
            orders.send(getattr(timer, order[0])(*order[1:]))
            for package in filter(None, map(sys.modules.get, ["master", "node"])):
                assert TREE in Path(package.__file__).parents, f"{package} is not from {TREE}"


@contextlib.contextmanager
def contender(is_peer: bool, **settings: str) -> Iterator[Callable[..., Any]]:
    """Gives a function that calls a method of the process's `Timer`, by name.

    A peer is suspended between calls, since its idle threads may spin. clspan's do not, and its
    nodes would take a suspended master for lost.
    """

    def signal_all(action: str) -> None:
        for each in [root, *root.children(recursive=True)] if is_peer else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(each, action)()

    def call(*order: Any) -> Any:
        signal_all("resume")
        orders.send(order)
        answer = orders.recv()
        signal_all("suspend")
        return answer

    orders, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=[theirs])
    with tempfile.TemporaryDirectory() as cache:
        with mock.patch.dict(os.environ, {**(_PEER_SETTINGS if is_peer else {}), **settings}):
            for name in _PEER_HANDICAPS if is_peer else ():
                os.environ.pop(name, None)
            if not IS_TINY:
                os.environ["XDG_CACHE_HOME"] = cache
                os.environ.pop("POCL_CACHE_DIR", None)
            process.start()
        theirs.close()
        root = psutil.Process(process.pid)
        try:
            call("versions", [])  # returns once Python has started
            yield call
        finally:
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                signal_all("resume")
                orders.send(None)
            process.join(20)
            process.kill()


@contextlib.contextmanager
def earlier(commit: str) -> Iterator[Callable[..., Any]]:
    """A contender whose master and services are those of an earlier commit."""
    with checkout(commit) as tree:
        settings = {"BENCHMARK_TREE": str(tree), "PYTHONPATH": str(tree)}
        with contender(False, **settings) as side:
            yield side
