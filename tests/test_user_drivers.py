"""Users' kernels on drivers that tell little, understate their limits or lay structs out otherwise.

Each is a real driver, with the answers of one that cannot run here put in its place.
"""

import contextlib

import numpy as np
import pyopencl as cl
import pytest
from reference import is_split
from services import Service

from master import Cluster, KernelError
from master.analysis.compiled import Compiled
from master.analysis.frontend import dialect
from master.analysis.program import Analysis
from master.ops.user import division
from master.ops.user.source import prepare

NO_ARGUMENT_INFORMATION = """
def refuse(*_):
    raise cl.RuntimeError(cl._cl._ErrorRecord(msg="", code=-19, routine="clGetKernelArgInfo"))
cl.Kernel.get_arg_info = refuse
"""
SMALL_LIMITS = """
ask = cl.Kernel.get_work_group_info
limit = cl.kernel_work_group_info.WORK_GROUP_SIZE
cl.Kernel.get_work_group_info = lambda k, what, d: 4 if what == limit else ask(k, what, d)
cl.Device.max_work_group_size = 4
"""


@contextlib.contextmanager
def cluster_with(change, folder, services):
    """Node `a`, and a node `odd` whose pyopencl is changed."""
    (folder / "sitecustomize.py").write_text(f"import pyopencl as cl\n{change}")
    with Service("--name", "odd", "--threads", 1, environment={"PYTHONPATH": str(folder)}) as odd:
        addresses = [odd.address, services[0].address]
        with Cluster(addresses, min_nodes=2, split="always") as cluster:
            yield cluster


SOURCE = """
typedef struct { int a; float b; } Pair;
typedef float real;
kernel void k(global real out[], global const Pair *in, constant uchar *c, local int *t,
              real by, uint2 v, Pair p) {
    int i = get_global_id(0);
    t[get_local_id(0)] = c[0];
    out[i] = in[i].b * by + t[get_local_id(0)] + v.y + p.a + get_group_id(0);
}"""
PAIR = np.dtype([("a", "i4"), ("b", "f4")])


@pytest.mark.slow
def test_a_driver_that_gives_no_argument_information(tmp_path, services, monkeypatch):
    monkeypatch.setattr(division, "_SHIFT_BYTES", 0)
    pairs = np.array([(0, n) for n in range(64)], PAIR)
    rest = pairs, np.uint8([5]), cl.LocalMemory(16), 2, (0, 7), np.array((100, 0), PAIR)
    with cluster_with(NO_ARGUMENT_INFORMATION, tmp_path, services) as cluster:
        for view in cluster.on("odd"), cluster:
            out, kernel = np.zeros(64, np.float32), view.program(SOURCE).k
            run = kernel((64,), (4,), out, *rest)
            np.testing.assert_array_equal(out, 2 * np.arange(64) + 112 + np.arange(64) // 4)
            with pytest.raises(TypeError, match=r"parameter out .*float32 data"):
                kernel((64,), (4,), np.zeros(64), *rest)
        assert is_split(run)
        # The master cannot parse this parameter, so the argument decides.
        source = "kernel void k(global int *x, __typeof__(__has_builtin(x)) n) { *x = n; }"
        program = cluster.on("odd").program(source)
        program.k((1,), (1,), x := np.zeros(1, np.int32), np.int32(3))
        assert (x == 3).all()


def test_where_nothing_is_known_of_a_parameter_it_may_be_written():
    source = prepare("kernel void k(vendor_pointer p, global const int *q) {}", "")
    kernel = Compiled("k", "k", (("", "", "", False),) * 2, 1, (), 0, "")
    facts = Analysis(source).facts(kernel)
    assert [(each.name, each.space) for each in facts.parameters] == [("p", ""), ("q", "global")]
    assert facts.written == {"p", "q"}


@pytest.mark.slow
def test_the_driver_decides_which_work_group_is_too_large(tmp_path, services):
    source = "kernel void k(global int *x) { x[get_global_id(0)] = get_local_size(0); }"
    with cluster_with(SMALL_LIMITS, tmp_path, services) as cluster:
        assert cluster.on("odd").devices[0].max_work_group_size == 4
        kernel, x = cluster.program(source).k, np.zeros(1 << 16, np.int32)
        assert is_split(kernel(x.shape, (8,), x))
        assert (x == 8).all()
        assert "too large" in kernel.explain(x.shape, (8,), x).left_out["odd/cpu0"]
        for call in kernel.explain, kernel:
            with pytest.raises(KernelError, match="too large"):
                call(x.shape, x.shape, x)
        assert (x == 8).all()
        kernel(x.shape, None, x)
        assert (x == 4).all()


@pytest.mark.slow
def test_like_devices_each_run_their_own_branches(tmp_path, services):
    change = "cl._DEFAULT_BUILD_OPTIONS.append('-DODD')"
    source = """kernel void k(global int *x) {
    #ifdef ODD
        x[get_global_id(0)] = -1 - get_group_id(0);
    #else
        x[get_global_id(0)] = 1 + get_group_id(0);
    #endif
    }"""
    with cluster_with(change, tmp_path, services) as cluster:
        run = cluster.program(source).k((4096,), (4,), x := np.zeros(4096, np.int32))
    np.testing.assert_array_equal(abs(x), 1 + np.arange(4096) // 4)
    assert run.work["odd/cpu0"] == pytest.approx((x < 0).mean())
    assert is_split(run)


STRUCTS = """
typedef struct { float4 v; float f; } Body;
kernel void typed(global Body *b) { b[get_global_id(0)].f = 1; }
kernel void cast(global char *b) { ((global Body *)b)[get_global_id(0)].f = 1; }
kernel void measured(global int *x) { x[get_global_id(0)] = sizeof(Body); }
kernel void by_value(global float *x, Body b) { x[get_global_id(0)] = b.f; }
kernel void viewed(global float *x) { Body b = {0, 1}; *x = ((float *)&b)[4]; }
kernel void inside(global float *x) { Body b = {0, 1}; x[get_global_id(0)] = b.f; }
"""


def facts_with(most_alignment, name):
    """On a 32-bit driver that aligns no type to more than that, as clang does on ARM."""

    def answer(question):
        sizes = {"char": 1, "short": 2, "int": 4, "float": 4, "long": 8, "double": 8}
        if not (word := question.partition("; ")[2].partition(" ")[0]):
            return {"sizeof(bool)": 1, "sizeof(1.0)": 8, dialect.CHAR_IS_SIGNED: 2}.get(question, 4)
        scalar = word.rstrip("0123456789")
        size = sizes[scalar] * {"": 1, "3": 4}.get(lanes := word[len(scalar) :], int(lanes or 1))
        return size + min(size, most_alignment)

    answers = dialect.Dialect((), tuple(map(answer, dialect.LAYOUT_QUESTIONS)))
    count = 2 if name == "by_value" else 1
    kernel = Compiled(name, name, (("", "", "", False),) * count, 1, (), 0, "", 32, answers)
    return Analysis(prepare(STRUCTS, "")).facts(kernel)


def test_layouts_are_the_drivers():
    assert [facts_with(n, "typed").parameters[0].value.size for n in (8, 128)] == [24, 32]


@pytest.mark.parametrize("name", ["typed", "cast", "measured", "by_value", "viewed"])
def test_devices_that_disagree_on_a_layout_are_not_mixed(name):
    assert "another layout" in facts_with(128, name).disagreement(facts_with(8, name))
    assert not facts_with(8, name).disagreement(facts_with(8, name))


def test_a_struct_that_stays_in_a_work_item_may_differ():
    assert not facts_with(128, "inside").disagreement(facts_with(8, "inside"))


@pytest.mark.slow
def test_the_array_chooses_between_layouts(services, start_service, oclgrind_environment):
    environment = {**oclgrind_environment, "OCLGRIND_BUILD_OPTIONS": "-fpack-struct=8"}
    packed = start_service("--name", "packed", environment=environment)
    with Cluster([packed.address, services[0].address], min_nodes=2, split="always") as cluster:
        program, x = cluster.program(STRUCTS), np.zeros(16 * 32, np.uint8)
        run = program.cast((16,), (1,), x)
        assert "another layout" in str(run.left_out)
        np.testing.assert_array_equal(x.view(np.float32).reshape(16, 8)[:, 4], 1)
        bodies = np.zeros(16, {"names": ["v", "f"], "formats": ["4f4", "f4"], "itemsize": 32})
        assert [name.split("/")[0] for name in program.typed((16,), (1,), bodies).work] == ["a"]
        assert (bodies["f"] == 1).all()
