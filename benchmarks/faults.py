"""Seeded runs of loops while nodes, workers and links fail, and while Ctrl-C is pressed."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np
import psutil
from lab import Host, Lab
from measure import IS_TINY, print_text, report
from survival import HANG_SECONDS, mend
from workloads import WORKLOADS, Arrays, Workload

from master import Cluster, ClusterError


def chosen_seeds(text: str) -> range:
    """Reads a range such as `0:200`, or one seed."""
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


SEEDS = chosen_seeds(os.environ.get("FAULT_SEEDS", "0:2" if IS_TINY else "0:1000"))
LABS = int(os.environ.get("FAULT_LABS", 1 if IS_TINY else 6))  # since much of a run is waiting
_LEAD_SECONDS = 0.04  # the loop runs for this long before each event, and rests until then


class WrongResult(Exception):
    pass


class CtrlC:
    """Interrupts the main thread, but only while that is inside clspan."""

    def __init__(self) -> None:
        self._is_allowed = False
        signal.signal(signal.SIGINT, self._handle)

    def press(self) -> None:
        os.kill(os.getpid(), signal.SIGINT)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._is_allowed = True
            yield
        finally:
            self._is_allowed = False

    def _handle(self, *_: object) -> None:
        if self._is_allowed:
            self._is_allowed = False
            raise KeyboardInterrupt


class CheckedLoop:
    """Runs a workload in rounds, and compares what it reads with NumPy's values."""

    def __init__(self, kind: type[Workload], cluster: Cluster, seed: int) -> None:
        self._work = kind(cluster, np.random.default_rng(seed))
        self._values = self._work.start()
        self._work.restart(self._values)
        self._t = self.interrupts = 0

    def round(self, ctrl_c: CtrlC) -> None:
        work, first, result = self._work, self._t, None
        count = work.numbers.integers(1, work.most_steps + 1)
        with contextlib.suppress(KeyboardInterrupt), ctrl_c.allowed():
            for _ in range(count):
                work.step(self._t)
                self._t += 1
            result = work.read(work.latest(self._t - 1))
        for t in range(first, self._t):
            self._values = work.after(self._values, t)
        if result is None:
            self._resume()
        else:
            self._compare(work.latest(self._t - 1), result, self._values)

    def check_all(self) -> None:
        for number in range(len(self._values)):
            self._compare(number, self._work.read(number), self._values)
        self._work.cluster.finish()

    def _resume(self) -> None:
        """After Ctrl-C, each array has all or none of the last step, or says it was cancelled."""
        work = self._work
        self.interrupts += 1
        for number in range(len(self._values)):
            with self._maybe_cancelled():
                result = work.read(number)
                self._compare(number, result, self._values, work.after(self._values, self._t))
        with self._maybe_cancelled():
            work.cluster.finish()
        work.restart(self._values)

    @contextlib.contextmanager
    def _maybe_cancelled(self) -> Iterator[None]:
        try:
            yield
        except ClusterError as error:
            if not (self._work.is_queued and "cancelled" in str(error)):
                raise

    def _compare(self, number: int, result: np.ndarray, *possible: Arrays) -> None:
        limit = self._work.tolerance
        if not any(np.allclose(result, values[number], rtol=0, atol=limit) for values in possible):
            raise WrongResult(f"array {number} differs from NumPy's after {self._t} steps")


class Event(NamedTuple):
    seconds: float
    name: str
    action: Callable[[], None]


def signal_workers(node: Host, number: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for worker in node.processes[1:]:
            worker.send_signal(number)


def schedule(lab: Lab, ctrl_c: CtrlC, dice: random.Random) -> list[Event]:
    """Chooses a run's faults. One node stays up, and within the master's reach."""

    def node_faults(node: Host) -> dict[str, tuple[Callable[[], None], Callable[[], None]]]:
        others, moves = [each for each in lab.nodes if each is not node], dice.random() < 0.5
        return {
            "kill": (lambda: lab.kill(node), lambda: lab.restart(node, moves, wait=False)),
            "freeze": (lambda: lab.freeze(node), lambda: lab.thaw(node)),
            "cut": (lambda: lab.cut(node), lambda: lab.reconnect(node)),
            "part from master": (lambda: lab.partition([node], [lab.master]), lab.heal),
            "part from nodes": (lambda: lab.partition([node], others), lab.heal),
        }

    def fault(node: Host, when: float) -> Iterator[Event]:
        undone = when + dice.choice([0.2, 1, 3]) * dice.uniform(1, 1.3)
        kind = dice.choices(["node", "kill worker", "stop worker", "Ctrl-C"], [5, 2, 1, 2])[0]
        if kind == "node":
            name, (begin, end) = dice.choice(list(node_faults(node).items()))
            yield Event(when, f"{name}: {node.name}", begin)
            if dice.random() < 0.5:
                yield Event(undone, "undo", end)
        elif kind == "kill worker":
            yield Event(when, f"{kind}: {node.name}", lambda: signal_workers(node, signal.SIGKILL))
        elif kind == "stop worker":
            yield Event(when, f"{kind}: {node.name}", lambda: signal_workers(node, signal.SIGSTOP))
            # To the master it is a kernel that takes long, which may be waited for.
            yield Event(undone, "undo", lambda: signal_workers(node, signal.SIGCONT))
        else:
            yield Event(when, kind, ctrl_c.press)

    victims, events, when = dice.sample(lab.nodes, dice.choice([1, 2])), [], _LEAD_SECONDS
    for node in victims:
        when += dice.uniform(0, 0.1)
        events += fault(node, when)
        # The next comes at once, during the recovery, or as a silence is noticed.
        when += dice.choice([0, 0, 0.3, 3])
    return sorted(events, key=lambda event: event.seconds)


def run_seed(lab: Lab, cluster: Cluster, ctrl_c: CtrlC, seed: int) -> Counter[str]:
    """Repeats a workload until all its faults have happened, and then twice more."""

    def inflict() -> None:
        started = time.monotonic()
        try:
            for event in events:
                if (rest := started + event.seconds - time.monotonic()) > 0.2:
                    is_due.clear()
                    time.sleep(rest - _LEAD_SECONDS)
                is_due.set()
                time.sleep(max(started + event.seconds - time.monotonic(), 0))
                event.action()
        finally:
            is_due.set()

    dice, is_due, counts = random.Random(seed), threading.Event(), Counter[str]()
    kind, events = dice.choice(WORKLOADS), schedule(lab, ctrl_c, dice)
    story = ", ".join(f"{event.seconds:.2f} s {event.name}" for event in events)
    if len(SEEDS) == 1:
        print(f"seed {seed}: {kind.__name__}; {story}", file=sys.stderr)
    try:
        with ThreadPoolExecutor(1) as thread:
            loop = CheckedLoop(kind, cluster, seed)
            for _ in range(dice.choice([0, 2, 2, 2])):  # most faults meet a loop that repeats
                loop.round(ctrl_c)
            faults = thread.submit(inflict)
            while is_due.wait() and not faults.done():
                loop.round(ctrl_c)
            faults.result()
        for _ in range(2):
            loop.round(ctrl_c)
        loop.check_all()
        counts.update(right=1, interrupted=loop.interrupts)
    except Exception as error:
        verdict = "wrong" if isinstance(error, WrongResult) else "raised"
        print(f"seed {seed} {verdict}: {kind.__name__}; {story}", file=sys.stderr)
        traceback.print_exc()
        counts[verdict] = 1
    return counts


def split_for(seed: int) -> str:
    return "always" if seed % 4 else "auto"


def serve_seeds(orders: Connection) -> None:
    """Runs the seeds that it is sent. It is a process of its own, so that a hang can be ended."""
    logging.getLogger("clspan").setLevel(logging.ERROR)
    os.environ.setdefault("CLSPAN_CACHE_SIZE", "1G")  # all the labs' workers share one limit
    ctrl_c = CtrlC()
    with Lab(3, "100mbit", duty=0.25) as lab, contextlib.ExitStack() as stack:
        cluster = stack.enter_context(lab.cluster(split=(split := "always")))
        for kind in set(WORKLOADS):  # or compiling, in every lab at once, might be taken for a hang
            CheckedLoop(kind, cluster, 0).round(ctrl_c)
        orders.send("ready")
        while (seed := orders.recv()) is not None:
            faulthandler.dump_traceback_later(HANG_SECONDS - 1)
            if split != split_for(seed):
                split = split_for(seed)
                stack.close()
                cluster = stack.enter_context(lab.cluster(split=split))
            counts = run_seed(lab, cluster, ctrl_c, seed)
            if counts["right"]:
                mend(lab, cluster)
            orders.send(counts)


def watch(seeds: list[int]) -> Counter[str]:
    """Gives a lab seeds from the shared list, and replaces it after a run that is not right."""
    counts, spawning = Counter[str](), multiprocessing.get_context("spawn")
    while seeds:
        orders, theirs = spawning.Pipe()
        process = spawning.Process(target=serve_seeds, args=[theirs], daemon=True)
        process.start()
        theirs.close()
        with contextlib.ExitStack() as stack:
            stack.callback(process.join)
            stack.callback(process.kill)
            orders.recv()
            with contextlib.suppress(IndexError):  # another lab took the last seed
                while True:
                    orders.send(seed := seeds.pop(0))
                    counts += (latest := await_run(orders, seed))
                    if not latest["right"]:
                        break
    return counts


def await_run(orders: Connection, seed: int) -> Counter[str]:
    try:
        if orders.poll(HANG_SECONDS):
            return orders.recv()
        verdict = "hung"
    except EOFError:
        verdict = "raised"
    print(f"seed {seed} {verdict}", file=sys.stderr)
    return Counter([verdict])


def seeded_runs() -> None:
    with Lab(1) as lab, lab.cluster() as cluster:  # makes the key and tunes, once
        cluster.matmul(*np.ones((2, 400, 400), np.float32))
    seeds = sorted(SEEDS, key=split_for)  # so that a lab seldom needs another cluster
    with ThreadPoolExecutor(LABS) as threads:
        counts = sum(threads.map(watch, [seeds] * min(LABS, len(seeds))), Counter[str]())
    summary = ", ".join(f"{counts[each]} {each}" for each in ("right", "wrong", "raised", "hung"))
    title = f"emulated: {len(SEEDS):,} runs with faults: those not right"
    report(title, summary, "", len(SEEDS) - counts["right"], "<= 0")
    print_text(f"Ctrl-C interrupted {counts['interrupted']} calls.")
