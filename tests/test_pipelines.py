"""Models that are too large for one device, on real services."""

import contextlib
import gc
import os
import signal

import numpy as np
import pytest
from networks import assert_close, run_onnx_runtime, write
from services import Service, wait_until

from master import Cluster
from master.net import routes
from master.nn import load_onnx
from master.runtime.execute.pipeline import PipelineRun

pytestmark = pytest.mark.slow

WIDTH, LAYERS = 384, 12
MATRIX = 4 * WIDTH * WIDTH
WEIGHTS = LAYERS * (MATRIX + 4 * WIDTH)  # 6.8 MiB
SMALL = "4M"  # holds five layers while the last is packed, or six with little to spare


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def perceptron(path, shape=("n", WIDTH), is_tied=False):
    """Each layer adds to the one before. The first's result and the input are read at the end."""
    nodes, constants, last = [], {}, "x"
    for n in range(LAYERS):
        constants[f"w{n}"] = numbers(WIDTH, WIDTH, seed=n) / 40
        constants[f"b{n}"] = numbers(WIDTH, seed=n) / 10
        matrix = "w0" if is_tied and n == LAYERS - 1 else f"w{n}"
        nodes += [
            ("MatMul", f"{last} {matrix}", f"p{n}"),
            ("Add", f"p{n} b{n}", f"q{n}"),
            ("Relu", f"q{n}", f"r{n}"),
            ("Add", f"r{n} {last}", last := f"h{n}"),
        ]
    nodes += [("Mul", f"{last} h0", "gated"), ("Add", "gated x", "y")]
    return write(path, nodes, shape, constants)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return perceptron(tmp_path_factory.mktemp("pipelines") / "model.onnx")


@pytest.fixture(scope="module")
def small():
    with contextlib.ExitStack() as stack:
        options = "--threads", 1, "--memory", SMALL
        yield [stack.enter_context(Service("--name", name, *options)) for name in "abc"]


@pytest.fixture(scope="module")
def three(small):
    with connect(small) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def earlier_models_are_gone():
    gc.collect()


def connect(services, **options):
    return Cluster([each.address for each in services], min_nodes=len(services), **options)


def checked(model, path, x):
    """Predicts, and returns the report."""
    assert_close(model.predict(x), run_onnx_runtime(path, np.asarray(x)))
    return model._context.per_thread.last_run


def weights_sent(run, x):
    """The input goes to the first stage and the last."""
    return run.bytes_sent - 2 * x.nbytes


def nodes_of(run):
    return {name.partition("/")[0] for name in run.work}


def on_delivery(monkeypatch, count, action):
    """Calls `action` in the runtime's thread, once so many micro-batches are done."""
    delivered = []

    def note(run, batch, original=PipelineRun._note_delivered):
        original(run, batch)
        delivered.append(batch)
        if len(delivered) == count:
            action()

    monkeypatch.setattr(PipelineRun, "_note_delivered", note)
    return delivered


def test_no_weight_is_sent_twice(three, path):
    model, x = load_onnx(path, three), numbers(1, WIDTH)
    first = checked(model, path, x)
    assert weights_sent(first, x) == WEIGHTS and len(first.work) == 3
    for turn, samples in enumerate([300, 1, 7, 2500, 64]):
        # Rates that are far off must not move the cut.
        model._memo.speeds.update(
            {d: 5.0 ** ((turn + n) % 3) for n, d in enumerate(devices(three))}
        )
        run = checked(model, path, x := numbers(samples, WIDTH))
        assert weights_sent(run, x) == 0 and run.bytes_received == x.nbytes
        assert run.bytes_between_nodes == 2 * 2 * x.nbytes  # two values, at each of two cuts
        assert run.work == pytest.approx(first.work, abs=0.02) and not run.retries


def devices(cluster):
    return cluster._context.fleet.devices


def test_other_lengths_and_a_tied_weight(three, tmp_path):
    path = perceptron(tmp_path / "tied.onnx", ("n", "length", WIDTH), is_tied=True)
    model, x = load_onnx(path, three), numbers(2, 5, WIDTH)
    assert weights_sent(checked(model, path, x), x) == WEIGHTS  # the tied one goes to two nodes
    for shape in (1, 1), (9, 40), (3, 5):
        assert weights_sent(checked(model, path, x := numbers(*shape, WIDTH)), x) == 0


def test_cluster_arrays_as_input(three, path):
    model, x = load_onnx(path, three), numbers(100, WIDTH)
    model.predict(x)
    for _ in range(2):
        run = checked(model, path, three.array(x))
        assert run.bytes_sent <= 2 * x.nbytes
    assert weights_sent(checked(model, path, x), x) == 0


def test_stages_work_at_once_and_progress_is_told(three, path, monkeypatch):
    fractions, busy = [], []

    def note(run, samples, original=PipelineRun._note_progress):
        original(run, samples)
        fractions.append(run._tally.fraction_done)
        busy.append(sum(each.free.qsize() < each.stage.depth for each in run._states.values()))

    monkeypatch.setattr(PipelineRun, "_note_progress", note)
    checked(load_onnx(path, three), path, numbers(3000, WIDTH))
    assert fractions == sorted(fractions) and len(set(fractions)) > 10
    assert (fractions[0], fractions[-1]) == (0, pytest.approx(1)) and max(busy) == 3


def test_ctrl_c_leaves_the_weights_where_they_are(three, path, monkeypatch):
    model = load_onnx(path, three)
    delivered = on_delivery(monkeypatch, 2, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model.predict(np.zeros((50_000, WIDTH), "f"))
    assert weights_sent(checked(model, path, x := numbers(40, WIDTH)), x) == 0
    assert sum(map(len, delivered)) < 50_000
    del model
    gc.collect()
    wait_until(lambda: not any(device.memory._in_use for device in devices(three)))


def test_without_routes_activations_pass_the_master(three, path, monkeypatch):
    monkeypatch.setattr(routes, "open_route", lambda *_: None)
    monkeypatch.setattr(routes, "may_reach", lambda *_: False)
    run = checked(load_onnx(path, three), path, x := numbers(200, WIDTH))
    assert run.bytes_between_nodes == 4 * x.nbytes == run.bytes_received - x.nbytes
    assert weights_sent(run, x) == WEIGHTS + run.bytes_between_nodes


def test_lost_nodes(small, start_service, path, monkeypatch):
    """Four nodes become three in a call, two between calls, and then too few."""
    doomed = [start_service("--name", name, "--threads", 1, "--memory", SMALL) for name in "xyz"]
    with connect([small[0], *doomed], split="always") as cluster:
        model, x = load_onnx(path, cluster), numbers(4000, WIDTH)
        assert len(checked(model, path, x[:9]).work) == 4
        delivered = on_delivery(monkeypatch, 8, doomed[0].process.kill)
        run = checked(model, path, x)
        assert run.retries and sum(map(len, delivered)) < 1.2 * len(x)
        run = checked(model, path, x[:50])
        assert weights_sent(run, x[:50]) == 0 and nodes_of(run) == {"a", "y", "z"}

        doomed[1].process.kill()
        wait_until(lambda: len(cluster.nodes) == 2)
        assert weights_sent(checked(model, path, x[:50]), x[:50]) <= WEIGHTS / 2
        assert weights_sent(checked(model, path, x[:9]), x[:9]) == 0

        delivered.clear()
        on_delivery(monkeypatch, 3, doomed[2].process.kill)
        assert checked(model, path, x[:600]).retries
        assert checked(model, path, x[:9]).bytes_sent > WEIGHTS / 3  # they stream
