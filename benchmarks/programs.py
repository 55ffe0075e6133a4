"""The unchanged programs that benchmarks run, their sizes, and the plain driver's results.

Each prints a checksum, and on standard error the time of its launches and reads. At full size
each has some seconds of work for one core, which is about a minute in the lab.
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from measure import IS_TINY, TREE
from unchanged import Launcher, plain

from proof.packages import ProofError, from_pypi

CG_SIDE = 256 if IS_TINY else 2048
# float32 sums of up to some thousands of terms, in another order.
SUMS_TOLERANCE = 1e-4


class Outcome(NamedTuple):
    """What a run of a program gave."""

    printed: str
    sums: np.ndarray | None
    seconds: float  # by its own clock

    def check(self, expected: Outcome) -> None:
        assert self.printed == expected.printed, f"{self.printed} is not {expected.printed}"
        if expected.sums is not None:
            np.testing.assert_allclose(self.sums, expected.sums, SUMS_TOLERANCE)


class Program(NamedTuple):
    title: str
    command: Sequence[Any]
    warm_up: Sequence[Any]  # has the drivers compile the same kernels, with little work
    saves_sums: bool = False  # with `--save`, since they are not the same bits in every run

    def run(self, launcher: Launcher) -> Outcome:
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "sums.npy")
            printed, errors = launcher.run(*self.command, *["--save", file] * self.saves_sums)
            sums = np.load(file) if self.saves_sums else None
        return Outcome(printed, sums, float(re.search(r"(?m)^([\d.]+) seconds", errors)[1]))

    def on_the_plain_driver(self) -> Outcome:
        return self.run(plain(PYOPENCL_CTX="0"))


def sample(name: str) -> list[Any]:
    return [sys.executable, TREE / "samples" / name]


def caller_of(package: str, *dependencies: str) -> list[Any]:
    """The command of the program that calls a package. Packages are fetched, and not installed."""
    try:
        folders = [str(from_pypi(name)) for name in (package, *dependencies)]
    except ProofError as error:
        raise unittest.SkipTest(f"{package} cannot be had: {error}") from None
    script = Path(__file__).with_name(f"calls_{package}.py")
    return ["env", f"PYTHONPATH={os.pathsep.join(folders)}", sys.executable, script]


def nbody() -> Program:
    bodies, steps = (512, 1) if IS_TINY else (32768, 4)
    command = [*sample("opencl_nbody.py"), bodies]
    title = f"opencl_nbody.py, {bodies} bodies, {steps} steps"
    return Program(title, [*command, steps], [*command, 1])


def conjugate_gradients(iterations: int) -> Program:
    command = [*sample("opencl_cg.py"), CG_SIDE]
    title = f"opencl_cg.py, {CG_SIDE}², {iterations} iterations"
    return Program(title, [*command, iterations], [*command, 1])


def photons() -> Program:
    count, few = (4096, 2048) if IS_TINY else (1 << 19, 1 << 14)
    command = sample("opencl_photons.py")
    title = f"opencl_photons.py, {count} photons"
    return Program(title, [*command, count], [*command, few], saves_sums=True)


def cylinders() -> Program:
    side, points, few = (32, 5, 2) if IS_TINY else (160, 35, 8)
    command = [*caller_of("sasmodels"), side]
    title = f"sasmodels' cylinder, {side}² pixels, {points} radii by {points} lengths"
    return Program(title, [*command, points], [*command, few])


def non_local_means() -> Program:
    width, height, few = (128, 64, 64) if IS_TINY else (2048, 1024, 144)
    command = [*caller_of("gputools", "reikna", "funcsigs"), width]
    return Program(f"gputools' nlm2, {width} x {height}", [*command, height], [*command, few])
