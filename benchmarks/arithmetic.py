"""Arithmetic on cluster arrays: a solver beside pyopencl.array, and a formula beside NumPy."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from comparison import comparison
from contender import Configurations, Work, local_cluster, only
from measure import CORES, IS_TINY, judge, print_row, report, services

SIDE, ITERATIONS = (256, 2) if IS_TINY else (2048, 20)
FORMULA_SIZE = 1 << (16 if IS_TINY else 24)
LAB_NODES, LAB_ITERATIONS = (2, 2) if IS_TINY else (4, 100)
LAB_ROUNDS = int(os.environ.get("ROUNDS", "1" if IS_TINY else "3"))
_REFERENCE_DUTY = 0.5  # below full duty a node counts CPU time, as the lab's nodes do
LOCAL_SIZES = None, (SIDE, 1), (256, 1), (64, 4)
STENCIL = """
kernel void stencil(global const float *u, global float *v, int side)
{
    const int x = get_global_id(0), y = get_global_id(1), i = y * side + x;
    float sum = 4 * u[i];
    if (x > 0) sum -= u[i - 1];
    if (x < side - 1) sum -= u[i + 1];
    if (y > 0) sum -= u[i - side];
    if (y < side - 1) sum -= u[i + side];
    v[i] = sum;
}
"""
# In OpenCL C, and as NumPy is quickest at it: in place, with no new array.
FORMULAS: dict[str, Callable[..., Any]] = {
    "a * b + c * d - e": lambda y, t, a, b, c, d, e: np.subtract(
        np.add(np.multiply(a, b, y), np.multiply(c, d, t), y), e, y
    ),
    "a * exp(-b) + sqrt(c * d) / e": lambda y, t, a, b, c, d, e: np.add(
        np.multiply(a, np.exp(np.negative(b, y), y), y),
        np.divide(np.sqrt(np.multiply(c, d, t), t), e, t),
        y,
    ),
}


def solve(
    b: Any, stencil: Callable[[Any, Any], object], dot: Any, iterations: int, done: Any
) -> Any:
    """Conjugate gradients, for any kind of array. `done` is given the result of each call."""
    x, r, p, q = done(b * 0), b.copy(), b.copy(), b.copy()
    square = done(dot(r, r))
    for _ in range(iterations):
        done(stencil(p, q))
        alpha = done(square / done(dot(p, q)))
        x += done(alpha * p)
        done(x)
        r -= done(alpha * q)
        done(r)
        previous, square = square, done(dot(r, r))
        p = done(r + done(done(square / previous) * p))
    return x


def on_cluster(cluster: Any, charges: np.ndarray) -> Callable[..., Any]:
    """Gives a solver, which takes a count of iterations and a list for the runs of its calls."""
    kernel, b = cluster.program(STENCIL).stencil, cluster.array(charges)

    def solver(iterations: int, runs: list[Any] | None = None) -> Any:
        def done(result: Any) -> Any:
            if runs is not None:
                runs.append(cluster.last_run)
            return result

        stencil = functools.partial(kernel, (SIDE, SIDE), None)
        x = solve(b, lambda p, q: stencil(p, q, SIDE), cluster.matmul, iterations, done)
        cluster.finish()
        return x

    return solver


def solver_in_clspan(_: Any, charges: np.ndarray) -> Configurations:
    solver = on_cluster(local_cluster(), charges)
    return only(Work(functools.partial(solver, ITERATIONS), lambda x: x.get()))


def solver_in_pyopencl(found: Any, charges: np.ndarray) -> Configurations:
    os.environ.update(found.environment)
    import pyopencl as cl
    import pyopencl.array as cla
    from pyopencl.tools import ImmediateAllocator, MemoryPool

    device = cl.get_platforms()[found.platform].get_devices()[found.device]
    queue = cl.CommandQueue(cl.Context([device]))
    kernel = cl.Program(queue.context, STENCIL).build().stencil
    b = cla.to_device(queue, charges, MemoryPool(ImmediateAllocator(queue)))

    def configure(local: tuple[int, int] | None, fetches: bool, _: int) -> Work:
        def stencil(p: Any, q: Any) -> None:
            kernel(queue, (SIDE, SIDE), local, p.data, q.data, np.int32(SIDE))

        def run(iterations: int) -> Any:
            dot = (lambda u, v: cla.dot(u, v).get()[()]) if fetches else cla.dot
            x = solve(b, stencil, dot, iterations, lambda result: result)
            queue.finish()
            return x

        return Work(
            functools.partial(run, ITERATIONS), lambda x: x.get(), functools.partial(run, 5)
        )

    return {
        f"local size {local}, scalars on the {'host' if fetches else 'device'}": functools.partial(
            configure, local, fetches
        )
        for local in LOCAL_SIZES
        for fetches in (True, False)
        if not local or np.prod(local) <= device.max_work_group_size
    }


def _charges() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(SIDE**2, np.float32)


def solver() -> None:
    from node.drivers import find_devices

    found = SimpleNamespace(**find_devices(CORES, None)[0][0]._asdict())
    with comparison("pyopencl", threads=[CORES]) as sides:
        outcome = sides.measure(solver_in_clspan, solver_in_pyopencl, found, _charges())
    ours, theirs = outcome.results
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)
    outcome.show(
        f"an iteration of conjugate gradients, {SIDE}²",
        lambda seconds: f"{seconds / ITERATIONS * 1e3:.1f} ms",
        ">= 1.0",
    )


def solver_in_the_lab() -> None:
    from lab import Lab, duty_for
    from scaling import GFLOPS, bound

    from master import Cluster

    def unsplit() -> tuple[np.ndarray, float]:
        runs: list[Any] = []
        x = alone(LAB_ITERATIONS, runs).get()
        # A median, so that a stall does not loosen the bound. Two runs precede the loop.
        each = np.reshape([run.kernel_seconds for run in runs[2:]], (LAB_ITERATIONS, -1)).sum(1)
        return x, float(np.median(each)) * LAB_ITERATIONS * _REFERENCE_DUTY

    charges, rounds = _charges(), []
    with (
        services(1, "--threads", 1, "--duty", _REFERENCE_DUTY) as addresses,
        Cluster(addresses) as reference,
        Lab(LAB_NODES, "1gbit", gflops=GFLOPS) as lab,
        lab.cluster() as cluster,
    ):
        alone, together = on_cluster(reference, charges), on_cluster(cluster, charges)
        alone(2), together(5)
        for _ in range(LAB_ROUNDS):  # in turns, so that both meet the same noise
            (expected, core_seconds), runs = unsplit(), list[Any]()
            started = time.perf_counter()
            x = together(LAB_ITERATIONS, runs).get()
            seconds = time.perf_counter() - started
            np.testing.assert_array_equal(x, expected)
            least, origin = bound(lab, core_seconds / (LAB_NODES * duty_for(GFLOPS)), 0, x.nbytes)
            moved = sum(r.bytes_sent + r.bytes_received + r.bytes_between_nodes for r in runs)
            busy = sum(run.kernel_seconds for run in runs) / seconds
            rounds.append((least / seconds, seconds, origin, busy, moved / LAB_ITERATIONS))
    efficiency, seconds, origin, busy, _ = statistics.median_low(rounds)
    title = f"emulated: {LAB_ITERATIONS} iterations, {SIDE}², {LAB_NODES} nodes, 1gbit"
    cells = {"work": title, "clspan": f"{seconds:.1f} s", "beside": origin}
    spread = ", ".join(f"{each[0]:.2f}" for each in rounds)
    print_row({**cells, "efficiency": f"{efficiency:.2f} of {spread}", "in kernels": f"{busy:.2f}"})
    judge(title, efficiency, ">= 0.8")
    moved = max(each[-1] for each in rounds)
    percent = 100 * moved / charges.nbytes
    report("bytes of an iteration, in %", f"{moved:,.0f} B", "a vector", percent, "<= 2")


def _operands() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {name: random.random(FORMULA_SIZE, np.float32) + 0.5 for name in "abcde"}


def formula_in_clspan(text: str) -> Configurations:
    cluster = local_cluster()
    arrays = {name: cluster.array(values) for name, values in _operands().items()}

    def run() -> Any:
        result = cluster.evaluate(text, **arrays)
        cluster.finish()
        return result

    return only(Work(run, lambda y: y.get()))


def formula_in_numpy(text: str) -> Configurations:
    arrays = _operands()
    y, t = np.empty((2, FORMULA_SIZE), np.float32)
    names = {**arrays, "exp": np.exp, "sqrt": np.sqrt}
    return {
        "as written": lambda _: Work(lambda: eval(text, names)),
        "in place": lambda _: Work(lambda: FORMULAS[text](y, t, **arrays)),
    }


def formula() -> None:
    with comparison("numpy", threads=[CORES]) as sides:
        for text in FORMULAS:
            outcome = sides.measure(formula_in_clspan, formula_in_numpy, text)
            np.testing.assert_allclose(*outcome.results, 1e-5, 1e-6)
            outcome.show(f"`{text}`", lambda seconds: f"{seconds * 1e3:.1f} ms", ">= 2")
