"""The suites: where each one's tests come from, and how they are started."""

from __future__ import annotations

import ast
import gzip
import hashlib
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from .packages import ROOT, from_debian, from_pypi, library_path, pyopencl_tests

_CASES = ROOT / "proof/cases"
_CLPEAK_TESTS = (
    "kernel-latency global-bandwidth compute-sp compute-dp compute-integer compute-intfast "
    "transfer-bandwidth"
)


@dataclass
class Suite:
    version: str  # with the driver's, it decides whether the plain driver's results still hold
    folder: Path  # where its tests run
    environment: dict[str, str] = field(default_factory=dict)
    programs: dict[str, list[str]] = field(default_factory=dict)  # each test's command
    parser: str = ""  # the function of `outputs` that reads what they print
    pytest_files: list[str] = field(default_factory=list)  # if it has no programs
    limit: float = 600  # seconds for one test
    tests_drivers: bool = False  # so the plain driver may fail some of it
    must_split: bool = False  # each of its kernels, in every launch
    # The options of each service to start for it. With none, `clspan run` starts two nodes.
    services: list[list[str]] = field(default_factory=list)

    @property
    def command(self) -> list[str]:
        """Runs a batch of its tests."""
        if self.programs:
            return [sys.executable, "-m", "proof.batch"]
        settings = ["-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", "-p", "proof.plugin"]
        quiet = ["-q", "--disable-warnings", "--tb=short", "--no-summary"]
        return [sys.executable, "-m", "pytest", *settings, *quiet, *self.pytest_files]


def _of_programs(tree: Path, parser: str, programs: dict[str, list[str]], **more: object) -> Suite:
    environment = {"LD_LIBRARY_PATH": library_path(tree)}
    version = (tree / "version").read_text().strip()
    return Suite(version, tree, environment, programs, parser, **more)


def _of_cases(file: str, version: str = "", **more: object) -> Suite:
    digest = hashlib.sha256((_CASES / file).read_bytes()).hexdigest()[:8]
    return Suite(f"{version} {digest}".strip(), _CASES, pytest_files=[file], **more)


def piglit() -> Suite:
    parts = ["bin/cl-*", "lib/libpiglitutil.so*", "lib/libpiglitutil_cl.so*", "tests/cl.xml.gz"]
    parts += ["tests/cl/*", "generated_tests/cl/*"]
    # Its programs are linked with EGL's dispatcher, and never call it.
    tree = from_debian("piglit", ["libegl1", "libglvnd0"], [f"*/piglit/{x}" for x in parts])
    (home,) = tree.glob("usr/lib/*/piglit")
    programs = {}
    for test in ElementTree.fromstring(gzip.decompress((home / "tests/cl.xml.gz").read_bytes())):
        options = {option.get("name"): ast.literal_eval(option.get("value")) for option in test}
        program, *arguments = options.get("command") or ["cl-program-tester", options["filename"]]
        programs[test.get("name")] = [str(home / "bin" / program), *arguments]
    suite = _of_programs(tree, "piglit", programs, limit=300, tests_drivers=True)
    suite.folder = home
    return suite


def pyopencl() -> Suite:
    # Left alone, its tests run on every platform. The first must be clspan, as the report shows.
    environment = {"PYOPENCL_TEST": "0:0"}
    version = metadata.version("pyopencl")
    return Suite(version, pyopencl_tests(), environment, pytest_files=["."], tests_drivers=True)


def clinfo() -> Suite:
    tree = from_debian("clinfo")
    return _of_programs(tree, "clinfo", {"listing": [f"{tree}/usr/bin/clinfo", "--raw"]})


def clpeak() -> Suite:
    tree = from_debian("clpeak")
    programs = {name: [f"{tree}/usr/bin/clpeak", f"--{name}"] for name in _CLPEAK_TESTS.split()}
    return _of_programs(tree, "clpeak", programs, limit=1800)


def clblast() -> Suite:
    tree = from_debian("clblast-tests", ["libclblast1", "libblas3"], ["*_xaxpy", "*_xgemm"])
    programs = {name: [f"{tree}/usr/bin/clblast_test_x{name}"] for name in ("axpy", "gemm")}
    return _of_programs(tree, "clblast", programs, limit=3600)


def ffmpeg() -> Suite:
    tree = from_debian("ffmpeg", libraries=None)
    start = "-nostdin -loglevel warning -init_hw_device opencl=cl:0.0 -filter_hw_device cl"
    frames = "-f lavfi -i testsrc2=size=640x360 -frames:v 3"
    programs = {
        name: [
            *(f"{tree}/usr/bin/ffmpeg", *start.split(), *frames.split()),
            *("-vf", f"format=yuv420p,hwupload,{name}={strength},hwdownload,format=yuv420p"),
            *("-f", "framemd5", "-"),
        ]
        for name, strength in {"unsharp_opencl": "la=1:ca=1", "nlmeans_opencl": "s=10"}.items()
    }
    return _of_programs(tree, "ffmpeg", programs, must_split=True)


def sasmodels() -> Suite:
    folder = from_pypi("sasmodels")
    environment = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(folder)])}
    return _of_cases("scattering.py", (folder / "version").read_text(), environment=environment)


def memory() -> Suite:
    return _of_cases("large_buffers.py", services=[["--memory", "64M"]] * 3)


def recovery() -> Suite:
    return _of_cases("lost_node.py", services=[[]] * 3)


SUITES: dict[str, Callable[[], Suite]] = {
    suite.__name__: suite
    for suite in (clinfo, memory, recovery, piglit, pyopencl, sasmodels, clblast, clpeak, ffmpeg)
}

# What `--quick` runs of each suite: the tests that match, and every so-manyth of the others.
# It leaves out a suite that is not here.
QUICK = {
    "clinfo": ("", 0),
    "memory": ("", 0),
    "recovery": ("", 0),
    "piglit": ("^(api|custom)@", 60),
    "pyopencl": (r"^test_(wrapper|enqueue_copy)|::test_(sum|elwise_kernel|basic_complex)$", 0),
    "sasmodels": (r"\[sphere\]", 0),
    "clblast": ("axpy", 0),
    "clpeak": ("kernel-latency", 0),
}
