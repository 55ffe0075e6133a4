"""A Spark application's executors.

A brief job starts the nodes, which then hold none of Spark's task slots. A task cannot be sent to a
given executor, so the job has more tasks than there are slots, and runs again if it misses one.
"""

from __future__ import annotations

import importlib
import os
import socket
import threading
import time
from collections.abc import Collection
from typing import Any

_TASK_SECONDS = 0.2  # so that one executor cannot take every task
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0


class SparkExecutors:
    def __init__(self, session: Any) -> None:
        try:
            self._spark = session.sparkContext
        except (AttributeError, NotImplementedError):
            kind = f"{type(session).__module__}.{type(session).__name__}"
            raise TypeError(
                f"from_spark takes a SparkSession that is not Spark Connect's, not {kind}"
            ) from None
        if self._spark._jsc is None:
            raise ValueError("the Spark session has been stopped")
        self._lock = threading.Lock()
        self._places: dict[str, dict[str, Any] | None] = {}  # None once it has been handed out
        self._due, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    def current(self, tag: str, pem: str) -> Collection[str]:
        with self._lock:
            if len(self._places) >= len(self._cores()):
                self._due, self._pause = 0, _FIRST_PAUSE_SECONDS
            elif time.monotonic() > self._due:
                try:
                    self._sweep(tag, pem)
                finally:
                    self._due = time.monotonic() + self._pause
                    self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            return list(self._places)

    def start_node(self, worker: str, tag: str, pem: str) -> dict[str, Any]:
        with self._lock:
            if worker in self._places and not self._places[worker]:
                del self._places[worker]
                self._sweep(tag, pem)
            if not (place := self._places.get(worker)):
                raise ConnectionError("its executor is gone, or has no free slot")
            self._places[worker] = None
            return place

    def _cores(self) -> list[int]:
        """Lists each executor's cores.

        Spark lists the driver too, which has some only in local mode.
        """
        listed = self._spark._jsc.sc().statusStore().executorList(True)
        return [cores for n in range(listed.size()) if (cores := listed.apply(n).totalCores())]

    def _sweep(self, tag: str, pem: str) -> None:
        """Runs a Spark job whose tasks start a node on each executor that they land on."""
        if not (cores := self._cores()):
            return
        spark, tasks = self._spark, 2 * sum(cores)
        spark.setJobDescription("start clspan nodes")
        module, pause = __name__, _TASK_SECONDS

        def start(_: int) -> tuple[str, dict[str, Any]]:
            """Runs as a task. Being nested, it is pickled whole, so it runs without clspan."""
            try:
                place = importlib.import_module(module).start_here(tag, pem, min(cores))
            except ImportError as error:
                place = {"error": f"install clspan where the executor runs ({error})"}
            time.sleep(pause)
            return f"executor {os.getppid()} on {socket.gethostname()}", place

        for worker, place in spark.parallelize(range(tasks), tasks).map(start).collect():
            if self._places.get(worker, True):
                self._places[worker] = place


def start_here(tag: str, pem: str, cores: int) -> dict[str, Any]:
    """Starts a node beside this executor if it has none, and says where it listens."""
    from pyspark import SparkFiles, TaskContext

    from node.hosted import Request, ensure

    owner = os.getppid()  # the executor, or the daemon that forks its Python workers
    record = os.path.join(SparkFiles.getRootDirectory(), f"clspan-{tag}-{owner}")
    gpus = TaskContext.get().resources().get("gpu")
    environment = {"CUDA_VISIBLE_DEVICES": ",".join(gpus.addresses)} if gpus else None
    return ensure(Request(pem, record, owner, f"executor-{owner}", cores), environment)
