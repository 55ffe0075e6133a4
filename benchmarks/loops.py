"""Loops of short queued calls, beside the first release. Both sides run this file's code.

For a profiler, `python benchmarks/loops.py wave 8` runs one loop alone, on that many services.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from typing import Any, NamedTuple

import numpy as np
from comparison import NOTES
from contender import RESOURCES, Configurations, Work, contender, earlier, only, tls_cluster
from measure import IS_TINY, ROUNDS, judge, print_row, print_text, private_settings

from history import FIRST_RELEASE  # isort: skip  (measure makes it importable)

SOURCE = """
kernel void wave(global const float *old, global const float *u, global float *v, int n, float t)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1)
        v[i] = t;
    else
        v[i] = 0.25f * (u[i - 1] + u[i + 1] + u[i - n] + u[i + n]) + u[i] - old[i];
}

kernel void record(global const float *old, global const float *u, global float *v, int n,
                   global float *h, int t)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1)
        v[i] = 0;
    else
        v[i] = 0.25f * (u[i - 1] + u[i + 1] + u[i - n] + u[i + n]) + u[i] - old[i];
    if (x == n / 2 && y == n / 2) h[t] = u[i];
}

kernel void red_black(global const float *old, global const float *u, global float *v, int n, int t)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * n + x;
    if (x == 0 || y == 0 || x == n - 1 || y == n - 1 || ((x + y + t) & 1))
        v[i] = u[i];
    else
        v[i] = 0.25f * (u[i - 1] + u[i + 1] + u[i - n] + u[i + n]) + (old[i] - u[i]) / 8;
}

kernel void eliminate(global float *a, int n, int k)
{
    const int x = get_global_id(0), y = get_global_id(1);
    if (x > k && y > k) a[y * n + x] -= a[y * n + k] / a[k * n + k] * a[k * n + x];
}
"""
SIZE = 256  # of a stencil's grid


class Loop:
    """A loop on cluster arrays, checked by a NumPy twin. Each turn goes on from the last."""

    steps: int  # in a turn
    tolerance = 1e-3

    def __init__(self, cluster: Any) -> None:
        self.cluster, self.done = cluster, 0
        self.steps = int(os.environ.get("STEPS", 6 if IS_TINY else self.steps))
        self.total = self.steps * (ROUNDS + 1)
        self.program = cluster.program(SOURCE)
        self.twins = [np.float32(each) for each in self.start(np.random.default_rng(0))]
        self.arrays = [cluster.array(twin) for twin in self.twins]

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        raise NotImplementedError

    def step(self, t: int) -> None:
        raise NotImplementedError

    def step_in_numpy(self, t: int) -> None:
        raise NotImplementedError

    def turn(self) -> None:
        for t in range(self.done, self.done + self.steps):
            self.step(t)
        self.cluster.finish()
        self.done += self.steps

    def check(self, _: object = None) -> int:
        """Compares the arrays with NumPy's. Returns how many devices shared the last step."""
        devices = len(self.cluster.last_run.work)
        for t in range(self.done):
            self.step_in_numpy(t)
        for array, twin in zip(self.arrays, self.twins):
            np.testing.assert_allclose(array.get(), twin, atol=self.tolerance * abs(twin).max())
        return devices


def around(u: np.ndarray) -> np.ndarray:
    return np.float32(0.25) * (u[1:-1, :-2] + u[1:-1, 2:] + u[:-2, 1:-1] + u[2:, 1:-1])


def rotate(arrays: list[Any]) -> None:
    arrays[:3] = arrays[1], arrays[2], arrays[0]


class Wave(Loop):
    """A stencil with three arrays in rotation, whose edge follows the time."""

    steps = 1050  # so that each turn pays for a checkpoint

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        return list(random.random((3, SIZE, SIZE)))

    def step(self, t: int) -> None:
        self.program.wave((SIZE, SIZE), None, *self.arrays, SIZE, t / self.total)
        rotate(self.arrays)

    def step_in_numpy(self, t: int) -> None:
        self.spread_in_numpy(t / self.total)

    def spread_in_numpy(self, edge: float) -> None:
        old, u, v = self.twins[:3]
        v[:] = edge
        v[1:-1, 1:-1] = around(u) + u[1:-1, 1:-1] - old[1:-1, 1:-1]
        rotate(self.twins)


class Record(Wave):
    """The wave, with its middle recorded in `h[t]`."""

    steps = 100

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        return [*super().start(random), np.zeros(self.total)]

    def step(self, t: int) -> None:
        self.program.record((SIZE, SIZE), None, *self.arrays[:3], SIZE, self.arrays[3], t)
        rotate(self.arrays)

    def step_in_numpy(self, t: int) -> None:
        self.twins[3][t] = self.twins[1][SIZE // 2, SIZE // 2]
        self.spread_in_numpy(0)


class RedBlack(Wave):
    """A stencil that changes only the cells where `x + y + t` is even."""

    steps = 40

    def step(self, t: int) -> None:
        self.program.red_black((SIZE, SIZE), None, *self.arrays, SIZE, t)
        rotate(self.arrays)

    def step_in_numpy(self, t: int) -> None:
        old, u, v = self.twins
        is_even = (np.indices(u.shape).sum(0) + t)[1:-1, 1:-1] % 2 == 0
        v[:] = u
        v[1:-1, 1:-1][is_even] = (around(u) + (old - u)[1:-1, 1:-1] / 8)[is_even]
        rotate(self.twins)


class Elimination(Loop):
    """An LU factorisation in place. The matrix has so many rows that no pivot comes twice."""

    steps = 80
    tolerance = 1e-6

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        n = (self.total // SIZE + 1) * SIZE
        return [random.standard_normal((n, n)) + 4 * n**0.5 * np.eye(n)]

    def step(self, t: int) -> None:
        (a,) = self.arrays
        self.program.eliminate(a.shape, None, a, a.shape[0], t)

    def step_in_numpy(self, t: int) -> None:
        (a,) = self.twins
        a[t + 1 :, t + 1 :] -= np.outer(a[t + 1 :, t] / a[t, t], a[t, t + 1 :])


class Products(Loop):
    """`x = x @ w`. The factor is orthogonal, so the values neither grow nor fade."""

    steps = 300

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        return [random.standard_normal((64, 64)), np.linalg.qr(random.random((64, 64)))[0]]

    def step(self, t: int) -> None:
        self.arrays[0] = self.arrays[0] @ self.arrays[1]

    def step_in_numpy(self, t: int) -> None:
        self.twins[0] = self.twins[0] @ self.twins[1]


class Convolutions(Loop):
    """`x = conv2d(x, w)`. The filters are zero but for their middles, which are orthogonal."""

    steps = 300

    def start(self, random: np.random.Generator) -> list[np.ndarray]:
        filters = np.zeros((8, 8, 3, 3))
        filters[:, :, 1, 1] = np.linalg.qr(random.random((8, 8)))[0]
        return [random.standard_normal((1, 8, 16, 16)), filters]

    def step(self, t: int) -> None:
        self.arrays[0] = self.cluster.conv2d(*self.arrays, padding=1)

    def step_in_numpy(self, t: int) -> None:
        self.twins[0] = np.einsum("nchw,fc->nfhw", self.twins[0], self.twins[1][:, :, 1, 1])


def prepare(kind: type[Loop], count: int, split: str) -> Configurations:
    loop = kind(tls_cluster(count, split))
    return only(Work(loop.turn, lambda _: (loop.steps, loop.check())))


class Step(NamedTuple):
    """The median cost of one step, in seconds, and how many devices shared the last."""

    wall: float
    cpu: float
    devices: int


def measure(kind: type[Loop], count: int, split: str) -> list[Step]:
    """Times the loop here and in the first release, in turns, after one turn that warms it up."""
    with contender(False) as ours, earlier(FIRST_RELEASE) as release:
        sides = ours, release
        for side in sides:
            side("begin", prepare, (kind, count, split), 1)
        turns = [[side("usage") for side in sides] for _ in range(ROUNDS)]
        results = [side("result") for side in sides]
    NOTES[f"The release is commit {FIRST_RELEASE}. Figures are medians of {ROUNDS}."] = None
    return [
        Step(*(statistics.median(seconds) / steps for seconds in zip(*own)), devices)
        for own, (steps, devices) in zip(zip(*turns), results)
    ]


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} µs"


def compare_cpu(work: str, kind: type[Loop], count: int, target: str = "") -> float:
    ours, release = measure(kind, count, "always")
    assert ours.devices == count, f"{work}: only {ours.devices} of {count} devices had a share"
    cells = {"work": work, "master's CPU": microseconds(ours.cpu)}
    cells |= {"the release's": microseconds(release.cpu), "ratio": f"{release.cpu / ours.cpu:.1f}"}
    cells["elapsed; the release's"] = f"{microseconds(ours.wall)}; {microseconds(release.wall)}"
    print_row(cells)
    if target:
        judge(work, release.cpu / ours.cpu, target)
    return ours.cpu


def stencil_steps() -> None:
    few, some, many = (2, 3, 4) if IS_TINY else (2, 8, 16)
    cpu = {
        count: compare_cpu(f"a step on {count} services", Wave, count, ">= 15" * (count == some))
        for count in (few, some, many)
    }
    growth = cpu[many] / cpu[few]
    print_text(f"On {many} services, the master's CPU time is {growth:.2f} times that on {few}.")
    judge(f"the master's CPU time on {many} services over that on {few}", growth, "<= 2")


def new_scalars() -> None:
    compare_cpu("`h[t] = ...`", Record, 3, ">= 5")
    compare_cpu("`(x + y + t) & 1`", RedBlack, 3, ">= 5")
    compare_cpu("elimination with a new `k`", Elimination, 3, ">= 5")


def chains() -> None:
    works = {"a product, n=64": Products, "1 x 8 x 16², 8 filters of 3²": Convolutions}
    for name, kind in works.items():
        for count in 1, 3:
            ours, release = (side.wall for side in measure(kind, count, "auto"))
            work = f"{name}, {count} service{'s' * (count > 1)}"
            cells = {"clspan": microseconds(ours), "the release": microseconds(release)}
            print_row({"work": work, **cells, "ratio": f"{release / ours:.1f}"})
            judge(work, release / ours, ">= 5")


def alone(name: str, count: str) -> None:
    kinds = Wave, Record, RedBlack, Elimination, Products, Convolutions
    kind = {each.__name__.lower(): each for each in kinds}[name]
    with RESOURCES:
        loop = kind(tls_cluster(int(count), "auto" if kind in kinds[-2:] else "always"))
        for _ in range(ROUNDS + 1):
            started = np.array([time.perf_counter(), time.process_time()])
            loop.turn()
            wall, cpu = ([time.perf_counter(), time.process_time()] - started) / loop.steps
            print(f"a step: {microseconds(wall)}, and {microseconds(cpu)} of the master's CPU")
        print(f"The result is right. Devices in the last step: {loop.check()}.")


if __name__ == "__main__":
    with private_settings():
        alone(*sys.argv[1:])
