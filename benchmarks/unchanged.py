"""Starts ordinary OpenCL programs, on the plain driver or under `clspan run`."""

from __future__ import annotations

import contextlib
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from measure import ROUNDS, TREE

from proof.plain import plain_driver

TIMED_CALLS = Path(__file__).with_name("timed_calls.c")
QUEUED, WAITING, READING = range(3)  # its paces
_SETTLE_SECONDS, _ANSWER_SECONDS = 0.2, 60


class Launcher(NamedTuple):
    """How a program is started."""

    prefix: list[str]
    settings: dict[str, str]
    report: Path | None = None

    def run(self, *command: Any) -> tuple[str, str]:
        """Returns the program's standard output, and its standard error."""
        with self.start(*command, stderr=subprocess.PIPE) as process:
            printed, errors = process.communicate()
        assert process.returncode == 0, f"{command} ended with {process.returncode}:\n{errors}"
        return printed, errors

    def start(self, *command: Any, stderr: int | None = None) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [*self.prefix, *map(str, command)],
            env={**os.environ, **self.settings},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def kernels(self) -> list[dict[str, Any]]:
        """The last run's report, which must show that nodes did its work."""
        assert self.report
        kernels = json.loads(self.report.read_text())["kernels"]
        assert kernels and all(kernel["work"] for kernel in kernels), kernels
        return kernels


def plain(**settings: str) -> Launcher:
    return Launcher([], {**plain_driver().environment, **settings})


@contextlib.contextmanager
def clspan_run(
    *options: Any, prefix: Sequence[str] = (), script: Sequence[Any] = ("-m", "master.cli")
) -> Iterator[Launcher]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, *script, "run", *options, "--report-json", report]
        launcher = Launcher([*prefix, *map(str, command), "--"], {"PYTHONPATH": str(TREE)}, report)
        yield launcher
        launcher.kernels()


@contextlib.contextmanager
def compiled(source: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, source.stem)
        subprocess.run(["cc", "-O2", source, "-o", program, "-lOpenCL", "-lm"], check=True)
        yield program


class TimedCalls:
    """A running timed_calls.c, which describes the work that it can be asked for."""

    def __init__(self, launcher: Launcher, program: Path) -> None:
        self.process = launcher.start(program)

    def platform(self) -> str:
        """Waits until it is ready. Call it once, first."""
        return self.process.stdout.readline().strip()

    def __call__(self, work: str, count: int = 0, pace: int = 0) -> float:
        print(work, count, pace, file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], _ANSWER_SECONDS)[0], f"{work} hangs"
        answer = self.process.stdout.readline()
        assert answer, f"the program ended with status {self.process.wait()}"
        return float(answer)

    def __enter__(self) -> TimedCalls:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(BrokenPipeError, subprocess.TimeoutExpired):
            self.process.communicate(timeout=20)
        self.process.kill()
        self.process.wait()


def in_turns(*contenders: Callable[[], float]) -> list[float]:
    """The median of the seconds that each one returns, after a turn that warms it up."""

    def settled(contender: Callable[[], float]) -> float:
        time.sleep(_SETTLE_SECONDS)
        return contender()

    turns = [[settled(contender) for contender in contenders] for _ in range(ROUNDS + 1)]
    return [statistics.median(own) for own in zip(*turns[1:])]
