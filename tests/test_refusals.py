"""Launches that a driver refuses, although the master had no objection."""

import copy

import numpy as np
import pytest
from farm import commands_of
from numpy.testing import assert_array_equal
from services import Service

from master import Cluster, KernelError
from master.runtime.executor import BoundGraph
from node import wire

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"
REASON = r"a work-group of 16 is too large: its limit is 12 \(INVALID_WORK_"


@pytest.fixture(scope="module")
def small(oclgrind_environment):
    environment = {**oclgrind_environment, "OCLGRIND_MAX_WGSIZE": "12"}
    with Service("--name", "small", "--devices", "oclgrind", environment=environment) as service:
        yield service


@pytest.fixture
def both(services, small):
    with Cluster([services[0].address, small.address], min_nodes=2, split="always") as cluster:
        yield cluster


@pytest.mark.parametrize("resident", [False, True])
def test_the_others_run_it_and_the_refusal_is_remembered(both, resident):
    bump, x = both.program(SOURCE).bump, np.arange(64, dtype=np.int32)
    x = both.array(x) if resident else x
    first = [bump((64,), (16,), x) for _ in range(3)]
    assert_array_equal(x, np.arange(64) + 3)
    assert first[0].retries
    later = bump((64,), (16,), x)
    assert not later.retries
    for run in first[0], later:
        assert [name.partition("/")[0] for name in run.work] == ["a"]
        assert "a work-group of 16 is too large: its limit is 12" in str(run.left_out)
    assert len(bump((64,), (4,), x).work) == 2
    assert_array_equal(x, np.arange(64) + 5)


def test_when_all_refuse_the_reason_is_raised(both):
    view = both.on("small")
    bump, x = view.program(SOURCE).bump, np.arange(64, dtype=np.int32)
    for _ in range(2):
        with pytest.raises(KernelError, match=REASON):
            bump((64,), (16,), x)
    assert_array_equal(x, np.arange(64))


def test_queued_launches_that_all_refuse_raise_the_reason(small):
    with Cluster([small.address]) as cluster:
        bump = cluster.program(SOURCE).bump
        arrays = [cluster.array(np.arange(64, dtype=np.int32)) for _ in range(4)]
        for run in [bump((64,), (16,), x) for x in arrays[1:]]:
            with pytest.raises(KernelError, match=REASON):
                run.wait()
        bump((64,), (4,), arrays[0])
        assert_array_equal(arrays[0], np.arange(64) + 1)


def test_a_refused_repeat_goes_to_another_device(services, monkeypatch):
    with Cluster([each.address for each in services], min_nodes=2) as cluster:
        bump, x = cluster.program(SOURCE).bump, cluster.zeros(64, np.int32)
        for _ in range(3):
            (usual,) = bump((64,), (16,), x).work
        run = BoundGraph.run

        def misfit(graph, *arguments):
            """Has the usual device run the launch in one huge work-group."""
            part = copy.copy(graph._parts[0])
            commands = commands_of(part)
            if graph._members[0].name == usual and commands and commands[0][0] == "launch":
                (stage,), huge = wire.unpack(part.steps), (1 << 20,)
                launch = *commands[0][:4], huge, huge, None
                part.steps = wire.pack([(*stage[:-1], wire.pack([launch]))])
                graph = BoundGraph([part], graph._members, graph._blocks, {})
            return run(graph, *arguments)

        monkeypatch.setattr(BoundGraph, "run", misfit)
        refused = bump((64,), (16,), x)
        assert refused.retries
        assert usual not in refused.work
        assert not bump((64,), (16,), x).retries
        assert_array_equal(x, 5)


def test_a_group_that_lacks_registers_is_named(start_service, tmp_path):
    """The specification lets a driver refuse such a group with OUT_OF_RESOURCES."""
    (tmp_path / "sitecustomize.py").write_text("""
import sys
if sys.argv[1:2] == ["worker"]:
    import pyopencl as cl
    class Refusal(cl.Error):
        code, routine = cl.status_code.OUT_OF_RESOURCES, "clEnqueueNDRangeKernel"
        def __str__(self):
            return "OUT_OF_RESOURCES"
    def refuse(*_):
        raise Refusal
    cl.enqueue_nd_range_kernel = refuse
""")
    service = start_service(environment={"PYTHONPATH": str(tmp_path)})
    with Cluster([service.address]) as cluster:
        bump, x = cluster.program(SOURCE).bump, np.zeros(1 << 16, np.int32)
        with pytest.raises(KernelError, match=r"of 65536 is too large.*\(OUT_OF_RESOURCES\)"):
            bump(x.shape, x.shape, x)
        with pytest.raises(KernelError, match="OUT_OF_RESOURCES") as caught:
            bump(x.shape, (1,), x)
        assert "work-group" not in str(caught.value)
