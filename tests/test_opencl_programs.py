"""OpenCL's program objects on real nodes: options, sources, logs, macros, binaries and tables."""

import dataclasses
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from program_objects import Programs, Query, refusal, table_of, text_of

from master.analysis.frontend.dialect import doubts
from master.opencl import binaries
from master.opencl.linking import join
from master.opencl.macros import device_macros
from master.opencl.options import asks_for_library, compiler_options
from master.opencl.protocol import ArgumentKind, PrivateName, as_uint, as_ulong
from master.opencl.status import Status
from master.plan.tasks import Source

STORED = Path(__file__).parent / "format_1" / "program.bin"


@pytest.fixture(scope="module")
def programs(cluster):
    return Programs(cluster)


def writing(value, before=""):
    return f"{before}\nkernel void k(global int *out) {{ out[get_global_id(0)] = {value}; }}\n"


@pytest.mark.parametrize(
    ("line", "folders", "macros", "passed_on"),
    [
        ("  ", [], [], []),
        ("-I. -I sub\n-I\"a b\" -I 'c d' -Ie\\ f", [".", "sub", "a b", "c d", "e f"], [], []),
        ("-I my own headers -w", ["my own headers"], [], ["-w"]),
        ("-I it's -I C:\\sdk\\include", ["it's", "C:\\sdk\\include"], [], []),
        ('-DA -D B=2 -DC="1 + 2" -D "D=a b"', [], ["-DA", "-DB=2", "-DC=1 + 2", "-DD=a b"], []),
        ("-DA='x' -DB='x + y' -D'C=1' -UA", [], ["-DA='x'", "-DB=x + y", "-DC=1", "-UA"], []),
        (r'-DS=\"hi\" -DT="\"a b\"" -DE=', [], ['-DS="hi"', '-DT="a b"', "-DE="], []),
        ("-DF(x,y)=((x)*(y))", [], ["-DF(x,y)=((x)*(y))"], []),
        ("-cl-nv-verbose -cl-nv-maxrregcount 32 -O3 -Wall -Werror", [], [], ["-Werror"]),
        ("-cl-std=CL1.1 -cl-no-signed-zeroes", [], [], ["-cl-std=CL1.1", "-cl-no-signed-zeros"]),
    ],
)
def test_options_as_programs_write_them(tmp_path, line, folders, macros, passed_on):
    (tmp_path / "my own headers").mkdir()
    assert compiler_options(line, tmp_path) == (list(map(Path, folders)), macros, passed_on)


@pytest.mark.parametrize(
    "line", ["-invalid-", "stray", "-D", "-I", "-D =1", "-cl-std=x.1", '-I "a', "-create-library"]
)
def test_invalid_options(programs, line):
    program = programs.new(writing(1))
    assert refusal(program.build, line, Path()).status == Status.INVALID_BUILD_OPTIONS
    assert text_of(program, Query.BUILD_OPTIONS) == line
    assert program.info(Query.BUILD_STATUS) == struct.pack("=i", -2)
    assert refusal(program.compile, line, Path(), {}).status == Status.INVALID_COMPILER_OPTIONS


@pytest.mark.parametrize("line", ["-DA", "-enable-link-options", "-invalid-"])
def test_invalid_linker_options(line):
    with pytest.raises(ValueError, match=line):
        asks_for_library(line)


def test_source_is_bytes_and_includes_are_in_the_programs_directory(programs, tmp_path):
    (tmp_path / "my headers").mkdir()
    (tmp_path / "my headers/a.h").write_bytes(b'\xef\xbb\xbf#include "b.h"\r\n// caf\xe9\r\n')
    (tmp_path / "my headers/b.h").write_bytes(b'constant uchar text[] = "\xe9";')
    (tmp_path / "c.h").write_text("#define C 1000")
    before = '\xef\xbb\xbf/* \xa9 */\r\n#include <a.h>\r\n#define NAME "c.h"\r\n#include NAME\r'
    source = writing("text[0] + C + N", before).encode("latin-1")
    program = programs.new(source + b"\0\0rubbish")
    program.build('-I missing -I "my headers" -D N="2 * 5"', tmp_path)
    assert programs.result(program) == 0xE9 + 1010
    assert program.info(Query.SOURCE) == source + b"\0"
    assert text_of(program, Query.BUILD_LOG) == ""


def test_logs_and_rebuilding(cluster, programs):
    if cluster.devices[0].platform in ("rusticl", "Oclgrind"):
        pytest.skip("this driver drops warnings, or ignores -Werror")
    program = programs.new(writing("N", "\n#warning mind\n#ifndef N\n#error N is missing\n#endif"))
    assert refusal(program.describe_kernel, "k").status == Status.INVALID_PROGRAM_EXECUTABLE
    assert program.info(Query.BINARY_SIZES) == as_ulong(0)
    program.build("-DN=3", Path())
    (line,) = (each for each in text_of(program, Query.BUILD_LOG).split("\n") if "warning:" in each)
    assert "<source>:2:" in line
    assert programs.result(program) == 3
    assert refusal(program.describe_kernel, "other").status == Status.INVALID_KERNEL_NAME

    error = refusal(program.build, "-w", Path())
    assert error.status == Status.BUILD_PROGRAM_FAILURE
    assert "<source>:4:" in str(error)
    assert "\n" not in str(error)
    assert "N is missing" in text_of(program, Query.BUILD_LOG)
    assert refusal(program.info, Query.NUM_KERNELS).status == Status.INVALID_PROGRAM_EXECUTABLE
    assert refusal(program.build, "-DN=3 -Werror", Path()).status == Status.BUILD_PROGRAM_FAILURE

    program.build("-DN=4 -w", Path())
    assert (programs.result(program), text_of(program, Query.BUILD_LOG)) == (4, "")


def test_odd_sources(programs):
    assert programs.built("").info(Query.NUM_KERNELS) == as_ulong(0)
    assert refusal(programs.built, "kernel.cl").status == Status.BUILD_PROGRAM_FAILURE


MACROS = """
#ifdef __IMAGE_SUPPORT__
#error the device has no images
#endif
#if defined(cl_khr_fp64) || defined(cl_khr_3d_image_writes) || !cl_khr_byte_addressable_store
#error these are not the device's extensions
#endif
kernel void picture(read_only image2d_t image, sampler_t sampler, global float4 *out) {
    out[0] = read_imagef(image, sampler, (int2)(0, 0));
}"""


@pytest.mark.parametrize(("options", "version"), [("", 120), ("-cl-std=CL1.1", 110)])
def test_macros_agree_with_the_device(cluster, programs, options, version):
    extensions = ("cl_khr_byte_addressable_store",)
    device = dataclasses.replace(programs.device, extensions=extensions, image_formats={})
    source = writing("1000 * __OPENCL_VERSION__ + __OPENCL_C_VERSION__", MACROS)
    others = Programs(cluster, device)
    assert others.result(others.built(source, f"{options} -Werror")) == 120_000 + version


def test_each_compiler_says_whether_it_has_images_if_only_some_do(programs):
    source, names = Source(MACROS), {"__IMAGE_SUPPORT__", "cl_khr_3d_image_writes"}
    device = dataclasses.replace(programs.device, extensions=("cl_khr_3d_image_writes",))
    assert {device_macros(source, device)[name] for name in names} == {"1"}
    mixed = dataclasses.replace(device, has_imageless_part=True)
    assert names.isdisjoint(device_macros(source, mixed))
    without = dataclasses.replace(mixed, extensions=())
    assert device_macros(source, without)["cl_khr_3d_image_writes"] is None


def test_the_devices_macros_need_no_probe(programs):
    text = "#ifdef cl_khr_fp64\n#endif\nconstant int v = __OPENCL_C_VERSION__;"
    assert not any(doubts(join([Source(text)], programs.device, True).text))


def test_a_binary_needs_neither_files_nor_options(programs, tmp_path):
    (tmp_path / "a.h").write_text("#define A 30")
    first = programs.new(writing("A + B", '#include "a.h"'))
    first.build("-DB=4", tmp_path)
    binary = first.info(Query.BINARIES)
    assert first.info(Query.BINARY_SIZES) == as_ulong(len(binary))
    (tmp_path / "a.h").unlink()
    for options in ("-DB=4", "", "-DB=5"):
        second = programs.loaded(binary)
        assert second.info(Query.BINARY_TYPE) == as_uint(4)
        second.build(options, Path("/"))
        assert (programs.result(second), second.info(Query.BINARIES)) == (34, binary)
    assert programs.result(programs.loaded(binary + b"\0")) == 34  # with no build
    assert refusal(second.compile, "", Path(), {}).status == Status.INVALID_OPERATION


def test_a_stored_binary_still_opens(programs):
    assert programs.result(programs.loaded(STORED.read_bytes())) == 42


def test_anything_else_is_an_invalid_binary():
    good = STORED.read_bytes()
    bad = [good[:n] for n in range(len(good))] + [good + b"x", b"\x7fELF" * 9, writing(1).encode()]
    for contents in b"[]", b'{"type": "none", "units": []}', b'{"units": [{"text": 1}]}', b"\xff":
        body = zlib.compress(contents)
        bad.append(good[:12] + struct.pack("<I", len(body)) + body)
    bad += (good[:n] + bytes([good[n] ^ 1]) + good[n + 1 :] for n in range(len(good)))
    for binary in bad:
        assert refusal(binaries.unpack, binary).status == Status.INVALID_BINARY
    assert "later release" in str(refusal(binaries.unpack, good[:8] + b"\2" + good[9:]))


KERNELS = """
typedef struct { char c; float4 v; } Body;
typedef enum { ONE } Choice;
typedef ushort Small;
kernel void last(void);
__attribute__((reqd_work_group_size(4, 2, 1)))
kernel void zeta(global const volatile unsigned int *restrict a, constant float4 *b, local int *c,
        Body body, Choice step, Small small, float3 v, write_only image2d_t i, sampler_t s) {
    local int shared[64];
    shared[get_local_id(0)] = small;
    barrier(CLK_LOCAL_MEM_FENCE);
    c[0] = shared[step];
}
kernel void length(void) { last(); }
kernel void last(void) {}
"""


def test_a_kernels_table(programs):
    program = programs.built(KERNELS, "-cl-kernel-arg-info")
    assert text_of(program, Query.KERNEL_NAMES) == "zeta;length;last"
    table = table_of(program, "zeta")

    def column(name):
        return [int.from_bytes(table.get((name, index), b""), "little") for index in range(9)]

    assert (table[0x1190, 0], table[0x1191, 0]) == (b"zeta\0", as_uint(9))
    assert table[0x1195, 0] == b"reqd_work_group_size(4,2,1)\0"
    assert table[0x11B1, 0] == as_ulong(4, 2, 1)
    assert struct.unpack("=Q", table[0x11B2, 0])[0] >= 256
    assert table[0x11B0, 0] == as_ulong(programs.device.max_work_group_size)
    kinds = " ".join(ArgumentKind(each).name for each in column(PrivateName.ARGUMENT_KIND))
    assert kinds == "BUFFER BUFFER LOCAL VALUE VALUE VALUE VALUE IMAGE SAMPLER"
    assert column(PrivateName.ARGUMENT_SIZE) == [0, 0, 0, 32, 4, 2, 16, 0, 0]
    assert column(PrivateName.ARGUMENT_IMAGE) == [*[0] * 7, 0x10F1, 0]
    names, types = (b"".join(table[name, i] for i in range(9)) for name in (0x119A, 0x1198))
    assert names == b"a\0b\0c\0body\0step\0small\0v\0i\0s\0"
    assert types == b"uint*\0float4*\0int*\0Body\0Choice\0Small\0float3\0image2d_t\0sampler_t\0"
    assert column(0x1196) == [0x119B, 0x119D, 0x119C, *[0x119E] * 4, 0x119B, 0x119E]
    assert column(0x1197) == [*[0x11A3] * 7, 0x11A1, 0x11A3]
    assert column(0x1199) == [7, 1, *[0] * 7]
    for options, has_info in ("", False), (None, True):
        assert ((0x119A, 0) in table_of(programs.built(KERNELS, options), "zeta")) == has_info


def test_an_operation_takes_the_required_work_group(cluster, programs):
    source = writing("get_local_size(0)", "__attribute__((reqd_work_group_size(8, 1, 1)))")
    out = cluster.zeros(32, np.int32)
    operation = programs.kernel(programs.built(source)).operation((32,), None, (0,), [out])
    assert operation.queued
    assert not operation.done
    cluster._context.submit(operation).wait()
    np.testing.assert_array_equal(out, 8)
