"""An exception in the master's own thread reaches a caller, with its traceback."""

import traceback

import numpy as np
import pytest
from farm import cut
from numpy.testing import assert_array_equal
from services import wait_until

from master import Cluster, ClusterError
from master.net import members
from master.net.addresses import parse_addresses
from master.runtime import fleet
from master.runtime.executor import BoundGraph
from master.runtime.queue import sequencer
from master.runtime.recovery import journal
from node.keys import ClusterKey

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"


def faulty(*_, kind=ZeroDivisionError):
    raise kind("a bug")


def assert_raises_the_bug(call, *arguments, kind=ZeroDivisionError):
    with pytest.raises(kind) as caught:
        call(*arguments)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == "faulty"


@pytest.fixture
def alone(services):
    with Cluster([services[0].address]) as cluster:
        yield cluster


class NoException(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ZeroDivisionError, NoException, SystemExit, GeneratorExit])
def test_a_predicate_that_raises_for_a_newcomer_fails_the_calls(services, kind):
    first, second = (each.address for each in services)
    with Cluster(
        [first], devices=lambda device: device.node == "a" or faulty(kind=kind)
    ) as cluster:
        bump, x = cluster.program(SOURCE).bump, cluster.zeros(8, np.int32)
        view, context = cluster.on("a"), cluster._context
        for _ in range(2):
            bump((8,), (1,), x).wait()

        async def join(_):
            context.fleet.members.add_listed(parse_addresses(second), ClusterKey())

        context.engine.call(join)
        wait_until(lambda: len(context.fleet.members.links) == 2)
        for values in x, x, np.zeros(8, np.int32):
            assert_raises_the_bug(lambda each: bump((8,), (1,), each).wait(), values, kind=kind)
        assert_array_equal(view.array([1, 2]), [1, 2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ZeroDivisionError, GeneratorExit])
def test_a_predicate_that_raises_in_a_replay_fails_the_arrays(services, kind):
    faults = []
    with Cluster(
        [services[0].address], devices=lambda _: not faults or faulty(kind=kind)
    ) as cluster:
        x = cluster.zeros(8, np.int32)
        cluster.program(SOURCE).bump((8,), (1,), x).wait()
        faults.append(kind)
        cut(cluster, "a")
        with pytest.raises(kind):
            x.get()


@pytest.mark.parametrize("resident", [False, True])
def test_a_callbacks_bug_is_no_lost_node_and_strands_nobody(alone, monkeypatch, resident):
    bump, run, woken = alone.program(SOURCE).bump, BoundGraph.run, []
    x = alone.zeros(8, np.int32) if resident else np.zeros(8, np.int32)
    bump((8,), (1,), x).wait()
    links = list(alone._context.fleet.members.links.values())

    def run_with_bug(*arguments, **options):
        patch.undo()  # moves are graphs too, and each further bug would be kept for `finish`
        outcome = run(*arguments, **options)
        outcome.when_done(faulty)
        outcome.when_done(lambda: woken.append(True))
        return outcome

    with monkeypatch.context() as patch:
        patch.setattr(BoundGraph, "run", run_with_bug)
        assert_raises_the_bug(lambda: bump((8,), (1,), x).wait())
    assert woken
    assert not any(link.ended.done for link in links)
    bump((8,), (1,), y := np.zeros(8, np.int32))
    assert_array_equal(y, 1)


def test_a_bug_while_no_call_runs_is_raised_by_finish(alone, caplog):
    alone._context.engine._loop.post(faulty, None)
    wait_until(lambda: "internal error" in caplog.text)
    assert_raises_the_bug(alone.finish)
    alone.finish()


def test_a_bug_in_ending_an_operation_stops_the_cluster(services, monkeypatch):
    monkeypatch.setattr(sequencer, "CANCEL_SECONDS", 0.1)
    with pytest.raises(ClusterError, match="stopped by") as caught:  # noqa: SIM117
        with Cluster([services[0].address]) as cluster:
            monkeypatch.setattr(journal.Journal, "leave", faulty)
            assert_raises_the_bug(cluster.zeros(8).get)
            wait_until(lambda: cluster._context.engine._sequencer.failure)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_bug_in_taking_in_a_node_is_raised(services, monkeypatch):
    monkeypatch.setattr(fleet.Fleet, "_join", faulty)
    assert_raises_the_bug(Cluster, [services[0].address])


def test_a_bug_in_dialling_is_raised(services, monkeypatch):
    monkeypatch.setattr(members, "dial", lambda: None)
    with pytest.raises(TypeError, match="positional argument"):
        Cluster([services[0].address])
