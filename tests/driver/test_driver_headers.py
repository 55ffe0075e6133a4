"""Compares the driver's own declarations with Khronos's headers, and with the master's."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from master.opencl import library, protocol

DRIVER = library.source_folder()
KHRONOS = Path("/usr/include/CL/cl_icd.h")
SLOTS = re.findall(r"^    SLOT(?:_AS)?\((\w+)", (DRIVER / "dispatch.c").read_text(), re.M)
WARNINGS = (
    "-std=c11 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wcast-qual -Wstrict-prototypes "
    "-Wmissing-prototypes -Wformat=2 -Wundef -Wvla -Wwrite-strings -Werror"
)


def compile_with_khronos(*lines):
    if not KHRONOS.exists():
        pytest.skip("OpenCL's headers are not installed")
    source = ["#define CL_TARGET_OPENCL_VERSION 300", "#include <CL/cl_icd.h>", *lines]
    command = ["cc", "-std=c11", "-fsyntax-only", "-I", DRIVER, "-x", "c", "-"]
    done = subprocess.run(command, input="\n".join(source), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_constants_are_khronoss():
    constants = re.findall(r"^#define (CL_\w+) (.+)", (DRIVER / "constants.h").read_text(), re.M)
    assert len(constants) > 100
    compile_with_khronos(*(f'_Static_assert({a} == {b}, "{a}");' for a, b in constants))


def test_calls_have_khronoss_types():
    """C refuses a second declaration that differs from the first."""
    compile_with_khronos('#include "calls.h"')


def test_the_dispatch_table_has_khronoss_order():
    assert len(SLOTS) == 149
    compile_with_khronos(
        "#include <stddef.h>",
        *(
            f'_Static_assert(offsetof(cl_icd_dispatch, {name}) == {index} * sizeof(void *), "");'
            for index, name in enumerate(SLOTS)
        ),
    )


def test_both_ends_number_the_protocol_alike():
    header = (DRIVER / "protocol.h").read_text()
    numbers = {name: int(value) for name, value in re.findall(r"(\w+) = (\d+),", header)}
    kinds = {"MSG_": protocol.Message, "ARG_": protocol.ArgumentKind, "": protocol.PrivateName}
    assert numbers == {start + each.name: each for start in kinds for each in kinds[start]}
    assert f"#define PROTOCOL_VERSION {protocol.VERSION}\n" in header


def test_only_what_loaders_need_is_exported(tmp_path):
    command = ["nm", "-D", "--defined-only", library.build(tmp_path).driver]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r" ([^_\s]\w*)$", listed, re.M)) == {
        "clGetExtensionFunctionAddress",
        "clGetPlatformInfo",
        "clIcdGetPlatformIDsKHR",
    }


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["gcc", "clang", "aarch64-linux-gnu-gcc"])
def test_it_compiles_without_warnings(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    flags = ["-O2", "-shared", "-fPIC", "-pthread", *WARNINGS.split(), "-Wl,-z,defs"]
    command = [compiler, *flags, *DRIVER.glob("*.c"), "-o", tmp_path / "driver.so", "-ldl"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
