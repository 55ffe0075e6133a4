"""The cluster's description as one OpenCL device, and nodes that start under its driver."""

import dataclasses
import os
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
from services import Service

from master import Cluster
from master.opencl.device import describe
from master.opencl.protocol import HEADER, SOCKET_VARIABLE
from master.plan.images import ImageKind
from node import drivers, queries, replaced, wire

GIB = 1 << 30
FULL_FLOATS, ROUND_TO_ZERO = 0b10111111, 0b1000
# Those of OpenCL 1.2 that are as wide as cl_ulong or size_t. The other numbers take four bytes.
WIDE = (
    "TYPE|MAX_WORK_GROUP_SIZE|MAX_MEM_ALLOC_SIZE|IMAGE.D_.*|MAX_PARAMETER_SIZE|.*_FP_CONFIG"
    "|GLOBAL_MEM_CACHE_SIZE|GLOBAL_MEM_SIZE|.*_BUFFER_SIZE|LOCAL_MEM_SIZE|.*_RESOLUTION"
    "|.*_CAPABILITIES|QUEUE_.*|IMAGE_MAX_ARRAY_SIZE|PARTITION_(PROPERTIES|AFFINITY_DOMAIN|TYPE)"
)
TEXT = ".*(NAME|VENDOR|VERSION|PROFILE|EXTENSIONS|BUILT_IN_KERNELS)"


class Link:
    def __init__(self, memory):
        self.memory = memory


@pytest.fixture(scope="module")
def real():
    with Cluster.local(1) as cluster:
        return cluster._context.fleet.devices[0].traits


@pytest.fixture
def device(real):
    """Makes a device like this machine's, on a node of its own unless one is given."""

    def make(link=None, capacity=GIB, queries=(), **changes):
        traits = dataclasses.replace(real, queries={**real.queries, **dict(queries)}, **changes)
        memory = SimpleNamespace(capacity=capacity)
        return SimpleNamespace(traits=traits, link=link or Link(capacity), memory=memory)

    return make


@pytest.fixture
def videocore(device):
    return device(
        queries={"single_fp_config": ROUND_TO_ZERO, "printf_buffer_size": 0, "local_mem_type": 2},
        image_formats={},
        type="gpu",
        is_embedded=True,
        address_bits=32,
        max_work_group_size=12,
        max_work_item_sizes=(12, 12, 12),
        extensions=("cl_khr_icd", "cl_khr_spir", "cl_khr_byte_addressable_store"),
    )


def answers(devices, device_type=None):
    table, found, at = describe(devices, device_type).table, {}, 0
    while at < len(table):
        name, _, size = HEADER.unpack_from(table, at)
        found[name] = table[at + HEADER.size :][:size]
        at += HEADER.size + size + -size % 8
    return found


@pytest.fixture(scope="module")
def names():
    """The numbers of OpenCL 1.2's queries, from Khronos's header."""
    header = Path("/usr/include/CL/cl.h")
    if not header.exists():
        pytest.skip("OpenCL's headers are not installed")
    pattern = r"#define (CL_(?:PLATFORM|DEVICE|DRIVER)_\w+) +(0x090[0-4]|0x10[0-4]\w)"
    found = {name: int(number, 16) for name, number in re.findall(pattern, header.read_text())}
    return {name: number for name, number in found.items() if number <= 0x1049}


def test_every_query_has_an_answer_of_its_size(device, names):
    found = answers([device()])
    assert len(names) > 75
    for name, number in {**names, "CL_DEVICE_HALF_FP_CONFIG": 0x1033}.items():
        short = name.removeprefix("CL_DEVICE_")
        if short in ("PLATFORM", "PARENT_DEVICE"):
            assert number not in found
        elif re.fullmatch(TEXT, name):
            assert found[number].index(0) == len(found[number]) - 1, name
        else:
            size = 24 if short == "MAX_WORK_ITEM_SIZES" else 8 if re.fullmatch(WIDE, short) else 4
            assert len(found[number]) == size, name
    for name, number in queries.QUERIES.items():
        assert names.get(f"CL_DEVICE_{name.upper()}", 0x1033) == number
    assert found[names["CL_PLATFORM_NAME"]] == f"{drivers.CLSPAN}\0".encode()
    assert found[names["CL_DEVICE_VERSION"]].startswith(b"OpenCL 1.2 ")


def test_a_node_reports_what_its_driver_says(real):
    assert real.queries["preferred_vector_width_float"] == real.preferred_vector_width
    assert real.queries["max_parameter_size"] >= 256
    assert bool(real.queries["double_fp_config"]) == real.has_double


def test_limits_are_the_least_and_units_add_up(device):
    first = device(compute_units=4, local_memory=32 << 10, max_work_item_sizes=(1024, 1024, 64))
    second = device(compute_units=3, local_memory=48 << 10, max_work_item_sizes=(256, 256, 256))
    found = answers([first, second])
    assert struct.unpack("I", found[0x1002]) == (7,)
    assert struct.unpack("Q", found[0x1023]) == (32 << 10,)
    assert struct.unpack("3Q", found[0x1005]) == (256, 256, 64)
    aligned = [device(queries={"mem_base_addr_align": bits}) for bits in (512, 4096)]
    assert [describe(aligned[:n], None).queries["mem_base_addr_align"] for n in (1, 2)] == [
        1024,
        4096,
    ]


def test_memory_is_pooled_without_counting_a_node_twice(device):
    shared, roomy = Link(4 * GIB), Link(16 * GIB)
    whole = describe([device(shared, 4 * GIB), device(shared, GIB), device(roomy, 2 * GIB)], None)
    assert whole.global_memory == whole.largest_buffer == 6 * GIB


def test_only_shared_extensions_of_the_language_are_claimed(device):
    both = "cl_khr_fp64", "cl_khr_depth_images", "cl_khr_gl_sharing", "cl_khr_subgroups"
    halves = {"half_fp_config": 6, "native_vector_width_half": 8, "double_fp_config": 63}
    first = device(extensions=(*both, "cl_khr_fp16"), queries=halves)
    assert describe([first], None).extensions == ("cl_khr_fp16", "cl_khr_fp64")
    assert describe([first], None).queries["half_fp_config"] == 6
    whole = describe([first, device(extensions=both, queries=halves)], None)
    assert whole.extensions == ("cl_khr_fp64",)
    assert [whole.queries[name] for name in halves] == [0, 0, 63]


def test_an_embedded_node_makes_the_whole_embedded(device, videocore):
    large = device(capacity=16 * GIB, queries={"single_fp_config": FULL_FLOATS})
    whole, found = describe([large, videocore], None), answers([large, videocore])
    assert found[0x0900] == found[0x102E] == b"EMBEDDED_PROFILE\0"
    assert whole.extensions == ("cl_khr_3d_image_writes", "cl_khr_byte_addressable_store")
    assert (whole.address_bits, whole.max_work_group_size) == (32, 12)
    assert whole.largest_buffer < 4 * GIB < whole.global_memory
    assert whole.queries["single_fp_config"] == ROUND_TO_ZERO
    assert whole.queries["double_fp_config"] == whole.queries["printf_buffer_size"] == 0
    with_long = device(is_embedded=True, extensions=("cles_khr_int64",))
    assert describe([large, with_long], None).extensions == ("cles_khr_int64",)


def test_images_are_what_the_devices_that_have_them_share(device, videocore):
    def formats(read, written):
        return dict.fromkeys(ImageKind, ([(1, n) for n in read], [(1, n) for n in written]))

    writes = ("cl_khr_3d_image_writes",)
    wide = device(image_formats=formats([1, 2, 3], [1, 2]), extensions=writes)
    narrow = device(
        image_formats=formats([2, 3, 4], [2, 3]), extensions=(), queries={"image2d_max_width": 99}
    )
    bare = device(image_formats={}, queries={"image2d_max_width": 0, "image_support": 0})
    whole = describe([wide, narrow, bare], None)
    assert whole.image_formats[ImageKind.IMAGE2D] == [[(1, 2), (1, 3)], [(1, 2)]]
    assert (whole.queries["image_support"], whole.queries["image2d_max_width"]) == (1, 99)
    assert (whole.extensions, describe([wide, videocore], None).extensions) == ((), writes)
    none = describe([videocore], None)
    assert not none.has_images
    assert not any(value for name, value in none.queries.items() if re.search("image|sampl", name))


def test_the_printf_buffer_is_no_larger_than_what_is_passed_on(device):
    whole = describe([device(queries={"printf_buffer_size": GIB})], None)
    assert whole.queries["printf_buffer_size"] == wire.MAX_PRINTED


def test_the_type_is_the_commonest_unless_one_is_chosen(device):
    cpu, gpu = device(type="cpu"), device(type="gpu")
    assert describe([gpu, cpu, cpu], None).type == "cpu"
    assert describe([cpu, gpu], None).type == "gpu"
    assert answers([cpu], "gpu")[0x1000] == struct.pack("Q", 4)


def test_the_version_changes_with_what_cached_kernels_depend_on(device):
    def version(*devices, device_type="cpu"):
        return answers(devices, device_type)[0x102F]

    assert version(device()) == version(device(), device(capacity=2 * GIB))
    others = [{"local_memory": 1024}, {"extensions": ()}, {"driver": "9"}, {"address_bits": 16}]
    versions = {version(device(), device(**changes)) for changes in others}
    assert len({version(device()), version(device(), device_type="gpu"), *versions}) == 6


def test_replaced_variables_come_back():
    before = {"KEPT": "1", "SET": "2", "UNSET": "3", "SET_AGAIN": "4"}
    environment = dict(before)
    for run in "outer", "inner":
        replaced.replace(environment, {"SET": run, "UNSET": None, "NEW": run, "SET_AGAIN": run})
    assert (environment["SET"], environment.get("UNSET")) == ("inner", None)
    environment["SET_AGAIN"] = "by the program"
    replaced.restore(environment)
    assert environment == {**before, "SET_AGAIN": "by the program"}
    for garbage in "", "[1]", '{"SET": 1}':
        replaced.restore(environment := {**before, replaced.VARIABLE: garbage})
        assert environment == before


def loads_our_driver(service):
    return any("libclspan" in each.path for w in service.workers for each in w.memory_maps())


@pytest.mark.slow
@pytest.mark.parametrize("keeps_former_values", [True, False])
def test_a_node_under_the_driver_finds_the_real_one(driver, keeps_former_values):
    lost = {} if keeps_former_values else {replaced.VARIABLE: ""}
    environment = {**driver.environment, **lost}
    with Service(environment=environment) as service, Cluster([service.address]) as cluster:
        cluster.program("kernel void k() {}").k((1,), None).wait()
        assert cluster.devices[0].platform != drivers.CLSPAN
        assert service.workers and not loads_our_driver(service)


@pytest.mark.slow
def test_a_node_finds_the_driver_that_the_user_had_named(driver, oclgrind_environment):
    environment = {**os.environ, **oclgrind_environment}
    replaced.replace(environment, {"OCL_ICD_VENDORS": driver.environment["OCL_ICD_VENDORS"]})
    with Service(environment=environment) as service, Cluster([service.address]) as cluster:
        assert [device.platform for device in cluster.devices] == ["Oclgrind"]


def test_the_driver_is_refused_under_any_name(driver, tmp_path):
    (file := tmp_path / "other.icd").write_text(driver.environment["OCL_ICD_VENDORS"] + "\n")
    settings = {"OCL_ICD_VENDORS": str(file), SOCKET_VARIABLE: driver.socket}
    ((devices, problem),) = drivers._probe([settings])
    assert drivers.CLSPAN not in [each.traits["platform"] for each in devices]
    assert devices or "it is the driver of `clspan run`" in problem
