"""A node on each platform shares jobs with a node on this machine's own CPU and driver."""

import math
import re
import shutil

import numpy as np
import pyopencl as cl
import pytest
import torch
from cases import case
from pythons import python_on
from services import ROOT, Service
from torch_twins import assert_alike, loss_of, twin_of

from master import Cluster, nn
from master.plan.balancer import Patience
from master.runtime.execute import scheduler

pytestmark = pytest.mark.timeout(1800)

# What each platform's device must say of itself, lest a test pass on the wrong driver.
DEVICES = {
    "aarch64": r"cpu .*cortex-a72; Portable Computing Language 6\.",
    "armhf": r"cpu .*; Portable Computing Language 6\.",
    "intel": r"cpu .*; Intel\(R\) OpenCL ",
    "rusticl": r"gpu llvmpipe.*; rusticl ",
    "pocl6": r"cpu .*; Portable Computing Language 6\.",
    "pocl7": r"cpu .*; Portable Computing Language 7\.",
}


@pytest.fixture(scope="module", params=map(case, DEVICES))
def platform(request):
    return request.param


@pytest.fixture(scope="module")
def cluster(platform, tmp_path_factory):
    """The guest is `python3 service.py` in a copy of node/, with nothing else of the checkout."""
    python, folder = python_on(platform), tmp_path_factory.mktemp(platform) / "copy"
    shutil.copytree(ROOT / "node", folder, ignore=shutil.ignore_patterns("__pycache__"))
    alone = {"python": python, "script": "service.py", "cwd": folder}
    with (
        Service("--name", "guest", "--threads", 1, environment={"PYTHONPATH": ""}, **alone) as a,
        Service("--name", "host", "--threads", 1, "--devices", "cpu") as b,
        Cluster([a.address, b.address], min_nodes=2, split="always") as cluster,
    ):
        yield cluster


@pytest.fixture(autouse=True)
def no_rescues(monkeypatch):
    """The host would rightly take over the guest's share while an emulated compiler is at work."""
    monkeypatch.setitem(scheduler.PATIENCE, True, Patience(least_saving=math.inf))


def nodes_of(run):
    return {name.split("/")[0] for name in run.work}


def assert_shared(run):
    assert nodes_of(run) == {"guest", "host"}, run
    assert min(run.work.values()) > 0 and run.mixed and not run.retries, run


def numbers(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def test_the_guest_is_that_platform(cluster, platform):
    [device] = cluster.on("guest").devices
    found = f"{device.type} {device.model}; {device.platform} {device.driver}"
    assert re.match(DEVICES[platform], found), found


def test_matmul(cluster):
    a, b = numbers(301, 130), numbers(130, 203)
    np.testing.assert_allclose(cluster.matmul(a, b), a.astype(float) @ b, rtol=0, atol=1e-4)
    assert_shared(cluster.last_run)


def test_convolution(cluster):
    arrays = numbers(8, 5, 13, 11), numbers(7, 5, 3, 3), numbers(7)
    expected = torch.nn.functional.conv2d(*(torch.tensor(a).double() for a in arrays), padding=1)
    np.testing.assert_allclose(cluster.conv2d(*arrays, padding=1), expected, rtol=0, atol=1e-4)
    assert_shared(cluster.last_run)


MIRROR = """
kernel void mirror(global const int *x, global int *y, local int *tile) {
    size_t me = get_local_id(0), n = get_local_size(0);
    tile[me] = x[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = tile[n - 1 - me] * (int)get_num_groups(0) + (int)get_group_id(0);
}"""


@pytest.mark.parametrize("is_resident", [False, True])
def test_a_kernel_of_ones_own(cluster, is_resident):
    x = np.random.default_rng(0).integers(1000, size=(48, 16), dtype=np.int32)
    y = cluster.zeros(x.shape, x.dtype) if is_resident else np.zeros_like(x)
    cluster.program(MIRROR).mirror((768,), (16,), x, y, cl.LocalMemory(64))
    np.testing.assert_array_equal(y, x[:, ::-1] * 48 + np.arange(48)[:, None])
    assert_shared(cluster.last_run)


def test_array_arithmetic(cluster):
    a, b = numbers(301, 130), numbers(130)
    y = cluster.evaluate("a > 0 ? a * exp(-b) : 2", a=cluster.array(a), b=cluster.array(b))
    assert_shared(cluster.last_run)
    for _ in range(12):  # until the workers keep the kernels' arguments
        np.testing.assert_allclose(y.sum(), np.where(a > 0, a * np.exp(-b), 2).sum(), rtol=1e-5)
    assert_shared(cluster.last_run)


def test_a_training_step(cluster):
    layers = [nn.Conv(4, 3), nn.ReLU(), nn.MaxPool(), nn.Dense(3)]
    x, y = numbers(24, 2, 8, 8), np.arange(24) % 3
    settings = {"optimizer": nn.SGD(0.1, 0, 0), "epochs": 1, "batch_size": len(x)}
    net = nn.Sequential(layers, random_state=0, warm_start=True, cluster=cluster, **settings)
    twin = twin_of(net.build(x.shape[1:]), x.shape[1:])
    loss_of(twin, x, y).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    net.fit(x, y)
    assert_shared(cluster.last_run)
    assert_alike(net.get_weights(), twin.state_dict())


RECORDS = """
typedef struct { VECTOR v; SCALAR s; } Record;
kernel void total(global Record *r) {
    size_t i = get_global_id(0);
    r[i].s += r[i].v.x + r[i].v.w;
}"""
# A Record's size on the guest, where it is not the specification's: ARM aligns vectors less.
SMALLER = {("aarch64", "double"): 48, ("armhf", "double"): 40, ("armhf", "float"): 24}


@pytest.mark.parametrize("scalar", ["float", "double"])
def test_a_struct_is_shared_only_by_devices_that_lay_it_out_alike(cluster, platform, scalar):
    dtype = np.dtype({"float": "f4", "double": "f8"}[scalar])
    sizes = {"host": 8 * dtype.itemsize}
    if (platform, scalar) != ("rusticl", "double"):  # it has none
        sizes["guest"] = SMALLER.get((platform, scalar), sizes["host"])
    program = cluster.program(RECORDS, f"-DSCALAR={scalar} -DVECTOR={scalar}4")

    for size in set(sizes.values()):
        fields = {"names": ["v", "s"], "formats": [(dtype, 4), dtype], "itemsize": size}
        records = np.zeros(768, fields)
        records["v"], records["s"] = numbers(768, 4), numbers(768)
        expected = records["s"] + (records["v"][:, 0] + records["v"][:, 3])
        run = program.total((768,), (16,), records)
        np.testing.assert_array_equal(records["s"], expected)
        np.testing.assert_array_equal(records["v"], numbers(768, 4))
        assert nodes_of(run) == {node for node in sizes if sizes[node] == size}, run

    # Plain bytes suit either layout, so only the devices' disagreement can keep them apart.
    if len(set(sizes.values())) > 1:
        values = np.ones(768 * 8, dtype)
        run = program.total((768,), (16,), values.view(np.uint8))
        [node] = nodes_of(run)
        expected = np.ones_like(values)
        expected[4 :: sizes[node] // dtype.itemsize][:768] = 3
        np.testing.assert_array_equal(values, expected)
        assert "another layout" in "".join(run.left_out.values())
