"""Bytes go straight from node to node, in order with launches, or else through the master."""

import contextlib
import mmap
import os
import shutil
import signal
import socket
import ssl
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from machines import Lan
from numpy.testing import assert_array_equal
from services import Service, wait_until

from master import Cluster, ClusterError, KernelError
from master.net import routes
from master.plan.graphs import Stage, compile_graph
from master.plan.patterns import ZEROS
from master.plan.regions import Region
from master.plan.tasks import Launch, Source
from master.runtime.executor import BoundGraph
from master.runtime.memory.moves import move
from master.runtime.pool import pages_of
from master.runtime.tally import Traffic
from node import wire
from node.drivers import _driver_files
from node.keys import ClusterKey

SOURCE = """
kernel void stir(global uint *x) { x[get_global_id(0)] = x[get_global_id(0)] * 5 + 1; }
kernel void spread(global uint *to, global const uint *from) {
    int i = get_global_id(0) + 1;
    to[i] = from[i - 1] * 3 + from[i] + from[i + 1] * 7 + 1;
}
kernel void hop(global uint *x) { x[get_global_id(0) << 22] += 1; }
kernel void crash(global uint *x) { x[(long)(x[0] + (1 << 30)) << 30] = 1; }
"""

span = Region.span


class Rig:
    """Drives blocks from within the engine, as operations do."""

    def __init__(self, cluster):
        self.cluster, self.devices = cluster, cluster._context.fleet.devices
        self.traffic = Traffic()  # of moves between blocks
        self._blocks = []

    def __call__(self, coroutine):
        return self.cluster._context.engine.call(lambda _: coroutine)

    async def block(self, device, values):
        block = await device.memory.allocate(values.nbytes)
        self._blocks.append(block)
        whole = span(0, values.nbytes)
        await move(block, whole, values.view(np.uint8) if values.any() else ZEROS, whole, Traffic())
        return block

    async def move(self, target, to, source, origin):
        await move(target, to, source, origin, self.traffic)

    async def read(self, block):
        values, whole = np.empty(block.nbytes, np.uint8), span(0, block.nbytes)
        await move(values, whole, block, whole, Traffic())
        return values.view(np.uint32)

    def launch(self, kernel, size, written, *read):
        launch = Launch(Source(SOURCE), kernel, (size,), (1,), (written, *read))
        graph = compile_graph([Stage({0: [launch]})], outputs=[written])
        return BoundGraph(graph.parts, [written.device], graph.slots, {}).run(kernel)

    async def ring(self, devices, steps, size=8):
        """Queues a periodic stencil. Returns its blocks, and what they will hold between halos."""
        expected = numbers(len(devices) * size)
        parts = [np.pad(part, 1) for part in expected.reshape(-1, size)]
        old = [await self.block(*pair) for pair in zip(devices, parts)]
        new = [await self.block(*pair) for pair in zip(devices, parts)]
        for _ in range(steps):
            await self.step(old, new, size)
            old, new = new, old
            expected = np.roll(expected, 1) * 3 + expected + np.roll(expected, -1) * 7 + 1
        return old, expected.reshape(-1, size)

    async def step(self, old, new, size=8):
        first, last = span(4, 8), span(4 * size, 4 * size + 4)
        before, after = span(0, 4), span(4 * size + 4, 4 * size + 8)
        for number, block in enumerate(old):
            await self.move(block, before, old[number - 1], last)
            await self.move(block, after, old[(number + 1) % len(old)], first)
        for pair in zip(new, old):
            self.launch("spread", size, *pair)

    async def check_ring(self, devices, steps):
        for block, expected in zip(*await self.ring(devices, steps)):
            assert_array_equal((await self.read(block))[1:-1], expected)

    async def free(self):
        while self._blocks:
            self._blocks.pop().unpin()


def numbers(count, seed=0):
    return np.random.default_rng(seed).integers(1 << 32, size=count, dtype=np.uint32)


def offsets(region):
    return np.concatenate([np.arange(*pair) for pair in region.spans.tolist()])


def stripes(count, width, pitch):
    starts = np.arange(count) * pitch
    return Region(np.stack([starts, starts + width], axis=1))


def connect(*services):
    return Cluster([each.address for each in services], min_nodes=len(services))


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a busy machine, a first move could otherwise go through the master."""
    monkeypatch.setattr(routes, "_PATIENCE_SECONDS", 30)


@pytest.fixture(scope="module", params=["services", "local", "own memory"])
def three_nodes(request, services):
    with contextlib.ExitStack() as stack:
        if request.param == "local":
            yield stack.enter_context(Cluster.local(3))
            return
        is_plain = request.param == "services"
        environment = None if is_plain else request.getfixturevalue("oclgrind_environment")
        third = Service("--name", "0", "--threads", 1, environment=environment)
        yield stack.enter_context(connect(*services, stack.enter_context(third)))


@pytest.fixture
def rig(three_nodes):
    rig = Rig(three_nodes)
    rig.devices = list({device.link: device for device in rig.devices}.values())
    yield rig
    rig(rig.free())
    assert rig.traffic.sent == rig.traffic.received == 0
    wait_until(lambda: not any(device.memory._in_use for device in rig.devices))


@pytest.mark.parametrize(
    ("to", "origin"),
    [
        (span(5, 6), span(0, 1)),
        (span(100, 700_100), span(0, 700_000)),
        (span(0, 5 << 20), span(8, 8 + (5 << 20))),
        (stripes(40_000, 3, 5), stripes(20_000, 6, 7)),
        (stripes(20_000, 60, 64), span(0, 1_200_000)),
    ],
    ids=["a byte", "queued", "large", "many spans", "large with many spans"],
)
def test_bytes_go_straight_there_and_back(rig, to, origin):
    count = max(to.stop, origin.stop) // 4 + 64
    near, far = numbers(count), numbers(count, seed=1)

    async def there_and_back():
        here, there = await rig.block(rig.devices[0], near), await rig.block(rig.devices[1], far)
        rig.launch("stir", 64, here)
        await rig.move(there, to, here, origin)
        rig.launch("stir", 64, there)
        await rig.move(here, origin, there, to)
        return await rig.read(here), await rig.read(there)

    results = rig(there_and_back())
    for source, start, target, end in (near, origin, far, to), (far, to, near, origin):
        source[:64] = source[:64] * 5 + 1
        target.view(np.uint8)[offsets(end)] = source.view(np.uint8)[offsets(start)]
    assert_array_equal(results, (near, far))
    assert rig.traffic.between_nodes == 2 * to.nbytes


@pytest.mark.slow
def test_a_stencil_is_queued_far_ahead(rig):
    rig(rig.check_ring(rig.devices, 300))
    assert rig.traffic.between_nodes == 300 * 6 * 4


def test_any_mix_of_moves_and_launches_keeps_its_order(rig):
    random, models = np.random.default_rng(0), [numbers(16, seed) for seed in range(6)]

    async def mix():
        blocks = [await rig.block(*pair) for pair in zip(rig.devices * 2, models)]
        for _ in range(1500):
            (a, b), (i, j, action) = random.choice(6, 2, replace=False), random.integers(10, size=3)
            if action < 6:
                await rig.move(
                    blocks[a], span(4 * i, 4 * i + 24), blocks[b], span(4 * j, 4 * j + 24)
                )
                models[a][i : i + 6] = models[b][j : j + 6]
            elif action < 9:
                rig.launch("stir", 16, blocks[a])
                models[a] = models[a] * 5 + 1
            elif i:
                fresh = numbers(1, seed=j)
                await move(blocks[a], span(0, 4), fresh.view(np.uint8), span(0, 4), Traffic())
                models[a][:1] = fresh
            else:
                assert_array_equal(await rig.read(blocks[a]), models[a])
        return [await rig.read(block) for block in blocks]

    assert_array_equal(rig(mix()), models)


def test_an_array_follows_its_launches(three_nodes):
    first, second = (three_nodes.on(node) for node in three_nodes.nodes[:2])
    array, values = first.array(numbers(64)), numbers(64)
    for view in [second, first] * 3:
        run = view.program(SOURCE).stir((64,), (1,), array)
        values = values * 5 + 1
        assert (run.bytes_sent, run.bytes_received, run.bytes_between_nodes) == (0, 0, 256)
    assert_array_equal(array, values)


@pytest.mark.slow
def test_two_devices_of_one_node(start_service, oclgrind_environment, tmp_path):
    for icd in [*_driver_files()[:1], Path(oclgrind_environment["OCL_ICD_VENDORS"])]:
        shutil.copy(icd, tmp_path)
    service = start_service("--threads", 1, environment={"OCL_ICD_VENDORS": str(tmp_path)})
    with connect(service) as cluster:
        rig = Rig(cluster)
        if len(rig.devices) < 2:
            pytest.skip("there is no driver but Oclgrind")
        rig(rig.check_ring(rig.devices, 50))
        assert rig.traffic.sent == rig.traffic.received == rig.traffic.between_nodes == 0


def test_a_crash_reaches_all_that_needed_its_result(cluster):
    rig = Rig(cluster)
    if any(device.traits.type != "cpu" for device in rig.devices):
        pytest.skip("wild writes are safe to try only on a CPU")

    async def crash_midway():
        old, new = [(await rig.ring(rig.devices, 0))[0] for _ in range(2)]
        rig.launch("crash", 1, old[0])
        for _ in range(50):
            await rig.step(old, new)
            old, new = new, old
        await rig.read(old[1])

    with pytest.raises(KernelError, match=r"another device: .*signal") as caught:
        rig(crash_midway())
    assert len(str(caught.value)) < 200
    rig(rig.free())
    rig(rig.check_ring(rig.devices, 5))
    assert rig.traffic.sent == 0


@pytest.mark.parametrize("nbytes", [64, 32 << 20], ids=["queued", "large"])
@pytest.mark.parametrize("victim", ["source", "target"])
@pytest.mark.slow
def test_a_node_killed_during_a_move_gives_an_error(services, start_service, victim, nbytes):
    doomed = start_service("--name", "doomed", "--threads", 1)
    with connect(services[0], doomed) as cluster:
        rig, whole = Rig(cluster), span(0, nbytes)
        pair = [rig(rig.block(each, np.zeros(nbytes // 4, np.uint32))) for each in rig.devices]
        target, source = pair if victim == "source" else pair[::-1]
        rig(rig.move(target, span(0, 4), source, span(0, 4)))
        rig(target.written.result())

        async def move_and_read():
            await rig.move(target, whole, source, whole)
            await rig.read(target)

        doomed.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, doomed.process.pid, os.WSTOPPED)  # or the move might be quicker
        moving = cluster.submit(rig, move_and_read())
        wait_until(lambda: source.transfers or target.transfers or not target.written.done)
        doomed.process.kill()
        with pytest.raises(ClusterError, match="doomed"):
            moving.result(8)
        wait_until(lambda: source.pins == target.pins == 1)
        rig(rig.check_ring(rig.devices[:1], 1))
        if victim == "target":
            assert not rig(rig.read(source)).any()


@pytest.mark.slow
def test_nodes_that_cannot_reach_each_other_go_through_the_master():
    with Lan() as lan:
        hub = lan.machine("10.1.0.1/24", "10.2.0.1/24")
        a = lan.machine("10.1.0.2/24").service("--name", "a")
        b = lan.machine("10.2.0.2/24").service("--name", "b")
        c = lan.machine("10.2.0.3/24").service("--name", "c")
        master = hub.master()
        addresses = [f"10.1.0.2:{a.port}", f"10.2.0.2:{b.port}", f"10.2.0.3:{c.port}"]
        master.connect(f"{addresses}, min_nodes=3")
        master("setattr(sys.modules['master.net.routes'], '_PATIENCE_SECONDS', 30)")
        master("len(x := cluster.on('a').array(np.zeros(64, np.uint32)))")
        for node, relayed in ("b", 256), ("c", 0), ("b", 0), ("a", 256):
            launch = f"(run := cluster.on({node!r}).program({SOURCE!r}).stir((64,), (1,), x))"
            traffic = master(f"{launch}.bytes_sent, run.bytes_received, run.bytes_between_nodes")
            assert traffic == [relayed, relayed, 256]
        assert master("x.get().tolist()") == [156] * 64


@pytest.mark.parametrize("lacks", ["key", "introduction"])
def test_a_stranger_gets_no_route(cluster, services, tmp_path, lacks):
    rig = Rig(cluster)
    token = rig.devices[0].link.description["session"] if lacks == "key" else "0" * 32
    context = ClusterKey(tmp_path / "other.pem" if lacks == "key" else None).client
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    plain = socket.create_connection(("127.0.0.1", services[0].port), timeout=30)
    with pytest.raises((ConnectionError, ssl.SSLError)), plain, context.wrap_socket(plain) as peer:
        wire.send_message(peer, {"protocol": wire.PROTOCOL, "session": token, "route": 1})
        wire.receive_message(peer)
    rig(rig.check_ring(rig.devices, 2))
    assert "Traceback" not in services[0].log


@pytest.mark.slow
def test_nothing_is_left_when_the_master_leaves(start_service):
    def holdings():
        processes = [psutil.Process(node.process.pid) for node in nodes]
        return [(each.num_fds(), each.num_threads(), each.children()) for each in processes]

    nodes = [start_service("--threads", 1) for _ in range(2)]
    assert all(node.port for node in nodes)
    time.sleep(0.2)
    before = holdings()
    with connect(*nodes) as cluster:
        rig = Rig(cluster)
        rig(rig.check_ring(rig.devices, 1))
        rig(rig.ring(rig.devices, 300))  # still under way
    wait_until(lambda: all(now <= then for now, then in zip(holdings(), before)), 10)
    for node in nodes:
        assert "Traceback" not in node.log and "dropped" not in node.log


def test_a_sparse_block_costs_only_its_backed_pages(services, start_service):
    def resident():
        files = Path(f"/proc/{small.process.pid}/fd").iterdir()
        return sum(f.stat().st_blocks * 512 for f in files if "memfd:clspan" in str(f.resolve()))

    small, backed = start_service("--name", "small", "--memory", "1M"), stripes(8, 8, 16 << 20)
    charge, packed, values = 8 * mmap.PAGESIZE, span(0, 64), numbers(16)
    assert pages_of(backed, mmap.PAGESIZE) == charge
    with connect(services[0], small) as cluster:
        rig = Rig(cluster)
        other, device = rig.devices[0], rig.devices[-1]
        if not device.traits.shares_host_memory:
            pytest.skip("the device has its own memory")

        async def use():
            dense = await rig.block(other, values)
            sparse = await device.memory.allocate(128 << 20, backed)
            await rig.move(sparse, backed, dense, packed)
            rig.launch("hop", 8, sparse)
            await rig.move(dense, packed, sparse, backed)
            result = await rig.read(dense)
            assert resident() == charge == (1 << 20) - device.memory.unused
            sparse.unpin()
            return result

        for _ in range(2):
            result = rig(use())
            values[::2] += 1
            assert_array_equal(result, values)
            wait_until(lambda: device.link.free_memory == 1 << 20 and not device.memory._leased)
            assert resident() == 0

        async def fill_twice():
            for _ in range(2):
                (await device.memory.allocate(128 << 20, span(0, 1 << 20))).unpin()

        rig(fill_twice())
