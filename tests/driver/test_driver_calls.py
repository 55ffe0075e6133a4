"""Runs the C programs of this folder through the system's loader, on real nodes."""

import dataclasses
import re
import signal
import subprocess
from pathlib import Path

import pytest
from opencl_programs import compile_c, python

HERE = Path(__file__).parent
SOURCES = sorted(HERE.glob("*.c"))
CASES = [name for file in SOURCES for name in re.findall(r"^CASE\((\w+)", file.read_text(), re.M)]

MASTER = """
import sys
from master import Cluster
from master.opencl.server import DriverServer

with Cluster(sys.argv[2:]) as cluster:
    DriverServer(cluster._context, sys.argv[1])
    print("serving", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return compile_c(
        SOURCES[0], tmp_path_factory.mktemp("cases"), "-O0", *SOURCES[1:], name="cases"
    )


@pytest.mark.parametrize("name", CASES)
def test_case(driver, cases, tmp_path, name):
    driver.run(cases, name, cwd=tmp_path)


def test_kernels_print_in_order_with_the_program(driver, cases):
    said = "host 1,kernel 2,host 3,kernel 4,kernel 5,host 6,kernel 7,host 8"
    assert driver.run(cases, "printing").stdout.splitlines() == said.split(",")
    assert driver.kernels["say"]["launches"] == 4


def test_a_launch_on_a_mapped_buffer_gets_one_warning(driver, cases):
    assert driver.run(cases, "launching_while_mapped").stderr.count("mapped for writing") == 1


@pytest.mark.slow
def test_a_kernel_on_images_is_checked_and_split(driver, cases):
    errors = driver.run(cases, "shifting_an_image").stderr
    assert "argument 0 (in) of shift takes an image2d_t, not an image1d_t" in errors
    assert len(driver.kernels["shift"]["work"]) == 2


def test_images_are_refused_if_no_node_has_them(driver, cases, monkeypatch):
    for device in driver.cluster._context.fleet.devices:
        monkeypatch.setattr(device, "traits", dataclasses.replace(device.traits, image_formats={}))
    assert "no node's device has images" in driver.run(cases, "lacking_images").stderr


def test_reasons_are_printed_but_do_not_flood(driver, cases):
    lines = driver.run(cases, "mistakes").stderr.splitlines()
    repeated = "clSetKernelArg: CL_INVALID_ARG_SIZE: argument 1 (n) of add takes 4 bytes, not 8"
    assert lines.count(f"clspan: {repeated}") == 3
    assert sum("do not fit in a buffer of 4" in line for line in lines) == 20
    assert len(lines) == 23


@pytest.mark.slow
def test_a_failed_kernel_is_explained_and_fails_one_finish(driver, cases):
    errors = driver.run(cases, "failing_kernel").stderr
    assert re.search("clspan: clEnqueueTask: CL_OUT_OF_RESOURCES: .*stray", errors)


@pytest.fixture
def apart(driver, cases, services, tmp_path_factory):
    """Gives a master in a process of its own, and what starts a program on it."""
    path = tmp_path_factory.mktemp("s") / "socket"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, settings = (
        python(MASTER, str(path), services[0].address),
        {"CLSPAN_DRIVER_SOCKET": path},
    )
    with subprocess.Popen(command, cwd=HERE.parents[1], **pipes) as master:
        assert master.stdout.readline() == "serving\n"
        yield master, lambda name: driver.start(cases, name, env=settings, stderr=subprocess.PIPE)
        master.kill()


@pytest.mark.slow
def test_a_signals_handler_may_release_objects(apart):
    master, start = apart
    program = start("releasing_in_a_handler")
    assert program.stdout.readline() == "waiting\n"
    master.send_signal(signal.SIGSTOP)
    _, errors = program.communicate("\n", timeout=60)
    assert (program.returncode, errors) == (0, "")


def test_a_killed_master_gives_errors(apart):
    master, start = apart
    program = start("losing_the_master")
    said = program.stdout.readline()
    master.kill()
    _, errors = program.communicate()
    assert (said, program.returncode) == ("waiting\n", 0), errors
    assert "clFinish: CL_OUT_OF_RESOURCES: the connection to the master" in errors


@pytest.mark.parametrize("has_path", [False, True])
def test_without_a_master_there_is_no_platform(driver, cases, tmp_path_factory, has_path):
    path = tmp_path_factory.mktemp("s") / "socket"
    settings = {"CLSPAN_DRIVER_SOCKET": path if has_path else ""}
    done = driver.run(cases, CASES[0], check=False, env=settings)
    assert re.search("clGetPlatformIDs.* is -1001", done.stderr)
    assert (f"cannot reach the master at {path} (No such file" in done.stderr) == has_path


def test_the_library_stays_loaded_under_its_threads(driver):
    script = """
        import _ctypes, ctypes, os
        path = os.environ["OCL_ICD_VENDORS"]
        library, count = ctypes.CDLL(path), ctypes.c_uint()
        library.clIcdGetPlatformIDsKHR(0, None, ctypes.byref(count))
        _ctypes.dlclose(library._handle)
        print(count.value, os.path.realpath(path) in open("/proc/self/maps").read())
    """
    assert driver.python(script).stdout == "1 True\n"
