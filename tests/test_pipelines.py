"""Models that are too large for one device, on real services."""

import asyncio
import collections
import contextlib
import dataclasses
import gc
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import assert_close, run_onnx_runtime, write
from services import Service, wait_until
from torch import nn

from master import Cluster
from master.net import routes
from master.net.pipes import SocketPipe
from master.nn import load_onnx
from master.nn.forward import ForwardJob
from master.ops.builtin import Tuned
from master.runtime.execute.pipeline import PipelineRun
from master.runtime.memory import buffer
from node.drivers import _driver_files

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
def cluster():
    """Three small nodes, and one that has room for any of the models."""
    with contextlib.ExitStack() as stack:
        memories = {**dict.fromkeys("abc", SMALL), "large": "64M"}
        services = [stack.enter_context(Service(*options(*each))) for each in memories.items()]
        yield stack.enter_context(connect(services, split="always"))


@pytest.fixture
def three(cluster):
    return cluster.on("a", "b", "c")


@pytest.fixture(autouse=True)
def even_start(monkeypatch):
    """Frees earlier models, and fixes the speeds, which would follow this machine's load."""
    gc.collect()
    monkeypatch.setattr(SocketPipe, "bytes_per_second", 1e9)
    monkeypatch.setattr(Tuned, "rate", 2e10)
    monkeypatch.setattr(ForwardJob, "observe", lambda *_: None)


def options(name, memory=SMALL):
    return "--name", name, "--threads", 1, "--memory", memory


def choosing(view):
    """Makes a view use only the devices that pay, as a cluster does by default."""
    scope = dataclasses.replace(view._context.scope, always_split=False)
    view._context = dataclasses.replace(view._context, scope=scope)
    return view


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
    # Two nodes need the tied one, and one may pass it to the other.
    assert WEIGHTS - MATRIX <= weights_sent(checked(model, path, x), x) <= WEIGHTS
    for shape in (1, 1), (9, 40), (3, 5):
        assert weights_sent(checked(model, path, x := numbers(*shape, WIDTH)), x) == 0


class Transformer(nn.Module):
    """Every block reads the mask, and the last layer reads the embedding again."""

    def __init__(self, width=160):
        super().__init__()
        self.embedding = nn.Embedding(500, width)
        self.attention = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(6))
        self.perceptrons = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 640), nn.GELU(), nn.Linear(640, width)
            )
            for _ in range(6)
        )

    def forward(self, tokens, mask):
        x = self.embedding(tokens)
        for attention, perceptron in zip(self.attention, self.perceptrons):
            queries, keys, values = attention(x).chunk(3, -1)
            x = x + (queries @ keys.transpose(1, 2) / 12 + mask[:, None]).softmax(-1) @ values
            x = x + perceptron(x)
        return x @ self.embedding.weight.T, x


@pytest.mark.filterwarnings("ignore")
def test_a_transformer_at_any_batch_and_length(three, tmp_path):
    def inputs(*shape):
        return torch.randint(500, shape), -9 * torch.rand(shape)

    torch.manual_seed(0)
    module, path, names = Transformer().eval(), tmp_path / "model.onnx", ["tokens", "mask"]
    axes = {name: {0: "n", 1: "length"} for name in names}
    torch.onnx.export(
        module, inputs(2, 3), path, input_names=names, dynamic_axes=axes, dynamo=False
    )
    model = load_onnx(path, three)
    for turn, shape in enumerate([(1, 6), (30, 20), (1, 1), (2, 40)]):
        tokens, mask = given = inputs(*shape)
        for ours, expected in zip(model.predict(tokens.numpy(), mask.numpy()), module(*given)):
            assert_close(ours, expected.detach().numpy())
        assert len(three.last_run.work) == 3
        # Each length has a few small constants of its own, and the smallest weight is far larger.
        assert not turn or three.last_run.bytes_sent < tokens.nbytes + 3 * mask.nbytes + 500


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


def test_convolutions_with_branches(three, tmp_path):
    """Blocks whose halves are joined, so that a stage may end with a value half written."""
    nodes, constants, last = [("Conv", "x stem", "h")], {"stem": numbers(192, 3, 1, 1)}, "h"
    for n in range(5):
        for half in "ab":
            constants[f"w{half}{n}"] = numbers(96, 192, 3, 3, seed=2 * n + (half == "a")) / 60
            nodes.append(("Conv", f"{last} w{half}{n}", f"{half}{n}", {"pads": [1] * 4}))
        nodes += [
            ("Concat", f"a{n} b{n}", f"c{n}", {"axis": 1}),
            ("Add", f"c{n} {last}", last := f"h{n}"),
        ]
    path = write(tmp_path / "cnn.onnx", [*nodes, ("Relu", last, "y")], ("n", 3, 6, 6), constants)
    model = load_onnx(path, three)
    assert len(checked(model, path, numbers(1, 3, 6, 6)).work) == 3
    assert checked(model, path, x := numbers(45, 3, 6, 6)).bytes_sent == x.nbytes


def test_threads_share_one_cut(three, path):
    model, inputs = load_onnx(path, three), [numbers(n, WIDTH) for n in (1, 500, 30)]
    runs = [each.result() for each in [three.submit(checked, model, path, x) for x in inputs]]
    assert sum(map(weights_sent, runs, inputs)) == WEIGHTS


@pytest.mark.parametrize("nodes", ["a b c", "a large"])
def test_by_default_no_node_is_sent_a_weight_twice(cluster, path, nodes, monkeypatch):
    """Whichever devices pay here. One that has room for all the model must not stream it."""
    uploads = collections.Counter()

    async def move(target, to, source, origin, traffic, original=buffer.move):
        if isinstance(source, np.ndarray) and len(source) in (MATRIX, 4 * WIDTH):
            uploads[target.device, id(source)] += to.nbytes / len(source)
        await original(target, to, source, origin, traffic)

    monkeypatch.setattr(buffer, "move", move)
    model = load_onnx(path, choosing(cluster.on(*nodes.split())))
    for samples in 2, 2000, 3, 2000, 20:
        checked(model, path, numbers(samples, WIDTH))
    assert len(uploads) >= 2 * LAYERS and max(uploads.values()) == pytest.approx(1)


def test_spare_devices_form_a_second_pipeline(cluster, tmp_path):
    nodes = [("MatMul", "x v", "a"), ("Relu", "a", "b"), ("MatMul", "b w", "y")]
    constants = {"v": numbers(WIDTH, 1152), "w": numbers(1152, WIDTH)}
    path = write(tmp_path / "two.onnx", nodes, ("n", WIDTH), constants)
    model = load_onnx(path, cluster)
    assert len(checked(model, path, numbers(200, WIDTH)).work) == 4
    for samples, devices in (1, 2), (77, 4):
        run = checked(model, path, x := numbers(samples, WIDTH))
        assert (run.bytes_sent, len(run.work)) == (x.nbytes, devices)


def test_nodes_come_and_go(start_service, path, monkeypatch):
    """Three become four in a call, three in a call, two between calls, and too few in a call."""

    async def run_stage(run, *arguments, original=PipelineRun._run_stage):
        while delivered and len(run._states) == 3 and not run._has_newcomer:
            await asyncio.sleep(0.02)  # so that the call outlasts its joining
        await original(run, *arguments)

    first, second, third, late = services = [start_service(*options(name)) for name in "abcd"]
    addresses, x = [each.address for each in services], numbers(3000, WIDTH)
    late.process.send_signal(signal.SIGSTOP)
    with pytest.warns(UserWarning, match="left out"):
        cluster = Cluster(addresses, min_nodes=3, split="always")
    with cluster:
        model, few = load_onnx(path, cluster), x[:9]
        with monkeypatch.context() as patch:
            delivered = on_delivery(patch, 1, lambda: late.process.send_signal(signal.SIGCONT))
            patch.setattr(PipelineRun, "_run_stage", run_stage)
            run = checked(model, path, x)
        assert len(run.work) == 4 and not run.retries and sum(map(len, delivered)) == len(x)
        assert weights_sent(run, x) <= 1.5 * WEIGHTS

        delivered = on_delivery(monkeypatch, 3, first.process.kill)
        assert checked(model, path, x).retries
        assert [batch.start for batch in delivered].count(0) == 1  # it did not start again
        run = checked(model, path, few)
        assert weights_sent(run, few) == 0 and nodes_of(run) == {"b", "c", "d"}

        second.process.kill()
        wait_until(lambda: len(cluster.nodes) == 2)
        assert 0 < weights_sent(checked(model, path, few), few) <= WEIGHTS * 2 / 3
        assert weights_sent(checked(model, path, few), few) == 0

        on_delivery(monkeypatch, 2, third.process.kill)
        assert checked(model, path, x[:1200]).retries
        assert checked(model, path, few).bytes_sent > WEIGHTS / 3  # they stream


def test_two_devices_of_one_node(start_service, oclgrind_environment, tmp_path):
    """They share its memory. One of them has its own besides, as a GPU has."""
    vendors = tmp_path / "vendors"
    vendors.mkdir()
    for icd in [*_driver_files()[:1], Path(oclgrind_environment["OCL_ICD_VENDORS"])]:
        shutil.copy(icd, vendors)
    nodes = [("MatMul", f"h{n} w{n}", f"h{n + 1}") for n in range(8)]
    nodes = [("Identity", "x", "h0"), *nodes, ("Identity", "h8", "y")]
    constants = {f"w{n}": numbers(128, 128, seed=n) / 11 for n in range(8)}
    path = write(tmp_path / "small.onnx", nodes, ("n", 128), constants)
    service = start_service("--memory", "1M", environment={"OCL_ICD_VENDORS": str(vendors)})
    with connect([service], split="always") as cluster:
        if len(cluster.devices) < 2:
            pytest.skip("there is no driver but Oclgrind")
        model = load_onnx(path, cluster)
        assert len(checked(model, path, numbers(2, 128)).work) == 2
        run = checked(model, path, x := numbers(3, 128))
        assert (run.bytes_sent, run.bytes_between_nodes, len(run.work)) == (x.nbytes, 0, 2)
