"""Builds that are interrupted, crash, run away or find the disk full."""

import itertools
import json

import numpy as np
import pytest
from farm import kill_worker_during
from numpy.testing import assert_array_equal

from master import Cluster, KernelError
from master.ops.gemm import candidates

pytestmark = pytest.mark.heavy

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"


def nth(name, *numbers):
    """Chooses these of the runs that end with the named command, counting from 0."""
    count = itertools.count()
    return lambda _, commands: commands[-1][0] == name and next(count) in numbers


def multiply(cluster):
    a = np.arange(64, dtype=np.float32).reshape(8, 8)
    assert_array_equal(cluster.matmul(a, a), a @ a)


def convolve(cluster):
    x, w = np.ones((1, 2, 6, 6), np.float32), np.ones((3, 2, 3, 3), np.float32)
    assert_array_equal(cluster.conv2d(x, w), np.full((1, 3, 4, 4), 18))


def bump(cluster):
    values = cluster.zeros(8, np.int32)
    cluster.program(SOURCE).bump((8,), (1,), values)
    assert_array_equal(values, 1)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["describe", "launch"])
@pytest.mark.parametrize("job", [multiply, convolve, bump])
def test_a_worker_killed_as_it_compiles_costs_only_time(services, monkeypatch, job, command):
    with Cluster([services[0].address]) as cluster:
        job(cluster)  # so that it is tuned
    struck = kill_worker_during(monkeypatch, services[0], nth(command, 0))
    with Cluster([services[0].address]) as cluster:
        job(cluster)
    assert "signal 9" in str(struck[0].error)


@pytest.mark.slow
def test_a_build_that_always_crashes_is_tried_three_times(services, monkeypatch):
    struck = kill_worker_during(monkeypatch, services[0], nth("describe", *range(9)))
    with Cluster([services[0].address]) as cluster, pytest.raises(KernelError, match="signal 9"):
        cluster.matmul(*np.ones((2, 8, 8), np.float32))
    assert len(struck) == 3


@pytest.mark.slow
def test_killed_workers_drop_no_variant_from_the_tuning(services, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    builds, launches = nth("describe", 0), nth("launch", 0, 5)
    struck = kill_worker_during(monkeypatch, services[0], lambda *it: builds(*it) or launches(*it))
    with Cluster([services[0].address]) as cluster:
        multiply(cluster)
        (device,) = cluster._context.fleet.devices
    assert len(struck) == 3
    (file,) = (tmp_path / "tuning").iterdir()
    rates = json.loads(file.read_text())
    assert list(rates) == [each.name for each in candidates(device.traits, np.dtype("f4"))]
    assert all(rates.values())
    assert "cannot use" not in caplog.text


@pytest.mark.slow
def test_a_variant_that_kept_crashing_is_timed_later(services, monkeypatch, tmp_path):
    def tune():
        with Cluster([services[0].address]) as cluster:
            multiply(cluster)
        (file,) = (tmp_path / "tuning").iterdir()
        return json.loads(file.read_text())

    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    kill_worker_during(monkeypatch, services[0], nth("describe", 0, 1, 2))
    first, second = tune(), tune()
    assert len(second) == len(first) + 1
    assert first.items() < second.items()
