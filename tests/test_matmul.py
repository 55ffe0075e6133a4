"""`cluster.matmul`, against NumPy. Small integers make every answer exact."""

import dataclasses
import logging
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from numpy.testing import assert_array_equal

from master import Cluster, ClusterArray, ClusterError, KernelError
from master.ops import gemm, tuning
from master.plan.tasks import Source


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "plain": lambda array: array,
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[..., ::-1].copy()[..., ::-1],
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "repeated": lambda array: np.broadcast_to(array[:1], array.shape),
    "big-endian": lambda array: array.astype(">f4"),
    "read-only": read_only,
}


@settings(max_examples=60)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=9),
    st.lists(st.sampled_from([*LAYOUTS, "resident"]), min_size=2, max_size=2),
)
def test_shapes_and_layouts_follow_numpy(cluster, shapes, layouts):
    a, b = (
        LAYOUTS.get(layout, cluster.array)(integers(*shape))
        for shape, layout in zip(shapes.input_shapes, layouts)
    )
    product, expected = cluster.matmul(a, b), np.asarray(a) @ np.asarray(b)
    assert isinstance(product, ClusterArray if "resident" in layouts else type(expected))
    assert (product.shape, product.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(product, expected)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((131, 77), (77, 259)),
        ((1, 300), (300, 200)),
        ((2000, 3), (3,)),
        ((3, 1, 40, 9), (5, 9, 70)),
    ],
)
def test_both_nodes_share_a_product(cluster, left, right):
    a, b = integers(*left), integers(*right)
    assert_array_equal(cluster.matmul(a, b), a @ b)
    run = cluster.last_run
    assert set(run.work) == {device.name for device in cluster.devices}
    assert sum(run.work.values()) == pytest.approx(1)
    assert run.bytes_sent >= a.nbytes + b.nbytes
    assert run.bytes_received == (a @ b).nbytes
    assert 0 < run.kernel_seconds <= run.seconds


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(515, 700, 389), (129, 40_000, 3), (1, 1100, 900)], ids=str)
def test_splitting_changes_no_bit(cluster, shape):
    m, k, n = shape
    random = np.random.default_rng(0)
    a, b = random.standard_normal((m, k), np.float32), random.standard_normal((k, n), np.float32)
    split = cluster.matmul(a, b)
    assert_array_equal(split, cluster.on("a").matmul(a, b))
    np.testing.assert_allclose(split, a.astype(float) @ b, atol=1e-4 * k**0.5)


@pytest.mark.slow
def test_float64_keeps_its_precision(cluster):
    a, b = integers(70, 50, dtype=np.float64) + 2**30, integers(50, 90)
    try:
        product = cluster.matmul(a, b)
    except KernelError as error:
        assert "does not support float64" in str(error)
    else:
        assert product.dtype == np.float64
        assert_array_equal(product, a @ b)


def test_a_chain_of_products_stays_on_the_nodes(cluster):
    a = integers(40, 40)
    resident = cluster.array(a)
    assert_array_equal((resident @ resident @ resident).get(), a @ a @ a)
    assert isinstance(a @ resident, ClusterArray)
    view = cluster.on("a")
    view.matmul(resident, resident)
    view.matmul(resident, resident)
    assert view.last_run.bytes_sent + view.last_run.bytes_received < 100


@pytest.mark.parametrize(
    ("a", "b", "error", "message"),
    [
        (integers(2, 3), integers(4, 5), ValueError, r"\(2, 3\) and \(4, 5\)"),
        (integers(2, 3, 3), integers(3, 3, 3), ValueError, "do not broadcast"),
        (np.float32(2), integers(3), ValueError, "a is a scalar"),
        (integers(3), integers(3, dtype=int), TypeError, "b is int"),
        (integers(3, dtype=complex), integers(3), TypeError, "a is complex"),
    ],
)
def test_bad_operands_are_named(cluster, a, b, error, message):
    with pytest.raises(error, match=message):
        cluster.matmul(a, b)


@pytest.mark.heavy
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.slow
def test_matrices_larger_than_the_nodes_memory(start_service, count):
    nodes = [start_service("--memory", "2M") for _ in range(count)]
    a, b = integers(1030, 1500), integers(1500, 900)
    with Cluster([node.address for node in nodes], min_nodes=count, split="always") as cluster:
        assert_array_equal(cluster.matmul(a, b), a @ b)
        assert len(cluster.last_run.work) == count
        assert_array_equal((cluster.array(a) @ cluster.array(b)).get(), a @ b)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_faster_device_does_more(start_service):
    fast = start_service("--name", "fast", "--threads", 1, "--duty", 0.4)
    slow = start_service("--name", "slow", "--threads", 1, "--duty", 0.04)
    a = integers(1500, 1500)
    with Cluster([fast.address, slow.address], min_nodes=2, split="always") as cluster:
        assert_array_equal(cluster.matmul(a, a), a @ a)
        work = {name.partition("/")[0]: share for name, share in cluster.last_run.work.items()}
        assert work["fast"] > work["slow"]


@pytest.mark.slow
def test_unlike_devices_share_a_product(services, start_service, oclgrind_environment):
    small = start_service(environment={**oclgrind_environment, "OCLGRIND_MAX_WGSIZE": "12"})
    a, b = integers(37, 20), integers(20, 33)
    with Cluster([services[0].address, small.address], min_nodes=2, split="always") as cluster:
        assert_array_equal((cluster.array(a) @ b).get(), a @ b)
        assert len(cluster.last_run.work) == 2
        assert cluster.last_run.mixed == (len({each.platform for each in cluster.devices}) == 2)
    assert "Invalid" not in small.log


@pytest.fixture
def offer(monkeypatch, tmp_path):
    """Empties the tuning cache, and replaces the candidates with variations on the first."""
    monkeypatch.setattr(tuning.platformdirs, "user_cache_path", lambda _: tmp_path)

    def replace(*changes):
        def candidates(traits, dtype):
            return [change(gemm.candidates(traits, dtype)[0]) for change in changes]

        monkeypatch.setattr(tuning, "candidates", candidates)

    return replace


def miscompiled(variant):
    """As if the compiler had turned each sum into a difference."""
    text, options, check = variant.source.text, variant.source.options, variant.source.check
    wrong = text.replace("] += a", "] -= a").replace("sum += ", "sum -= ")
    assert wrong != text
    members = {"name": "miscompiled", "source": Source(wrong, options, check)}
    return type("Miscompiled", (type(variant),), members)(*dataclasses.astuple(variant))


@pytest.mark.slow
@pytest.mark.heavy
def test_tuning_speaks_once_and_is_kept(services, offer, tmp_path, caplog):
    offer(lambda variant: variant)

    def tunings():
        caplog.clear()
        with caplog.at_level(logging.WARNING), Cluster([s.address for s in services]) as cluster:
            assert cluster.matmul(np.ones(3, "f4"), np.ones(3, "f4")) == 3
        return caplog.text.count("tuning float32 matmul")

    assert [tunings(), tunings()] == [1, 0]
    next(tmp_path.rglob("*.json")).write_text('{"cut sho')
    assert tunings() == 1


@pytest.mark.heavy
@pytest.mark.slow
def test_a_miscompiled_kernel_is_never_used(services, offer, caplog):
    a = integers(70, 70)
    offer(miscompiled, lambda variant: variant)
    with Cluster([services[0].address]) as cluster:
        assert_array_equal(cluster.matmul(a, a), a @ a)
    assert "known-answer check" in caplog.text


@pytest.mark.heavy
@pytest.mark.slow
def test_with_only_wrong_kernels_there_is_an_error(services, offer):
    offer(miscompiled)
    with Cluster([services[0].address]) as cluster, pytest.raises(ClusterError, match="known-ans"):
        cluster.matmul(integers(70, 70), integers(70, 70))


@pytest.mark.slow
def test_the_operator_works_before_any_other_product():
    code = """import numpy as np; from master import Cluster
with Cluster.local() as c: print((c.array(np.ones((2, 3))) @ np.ones(3)).get())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[3. 3.]\n"
