"""Compiles plain OpenCL programs, and runs them on clspan's driver.

    def test_something(driver, tmp_path):  # `driver` is a fixture, as `cluster` is
        done = driver.run(compile_c(SOURCE, tmp_path), "an argument")
        done = driver.python("import pyopencl ...")
        assert driver.kernels["add"]["launches"] == 1

`driver` serves the module's `cluster` from this process, so a program costs only its own start.
`run_under` goes through the whole command instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from commands import COMMAND
from services import ROOT

from master.opencl import environment, library
from master.opencl.report import KernelReport

# `make test-asan` sets this. It applies to C programs, and to the driver that they load.
EXTRA_CFLAGS = os.environ.get("CLSPAN_TEST_CFLAGS", "")
_CFLAGS = "-O1", "-g", "-pthread", "-Wall", "-Wno-deprecated-declarations"
_SECONDS = 200


def compile_c(source, folder, *flags, name=None):
    """Compiles a file, or text, against the system's ICD loader. Returns the executable."""
    if not Path("/usr/include/CL/cl.h").exists():
        pytest.skip("OpenCL's headers are not installed")
    if isinstance(source, str):
        text, source = textwrap.dedent(source), Path(folder, f"{name or 'program'}.c")
        source.write_text(text)
    program = Path(folder, name or source.stem)
    words = ["cc", *_CFLAGS, *shlex.split(EXTRA_CFLAGS), source, "-o", program, *flags]
    done = subprocess.run([*words, "-lOpenCL", "-lm"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return program


def python(script, *arguments):
    """The command line that runs Python text."""
    return [sys.executable, "-c", textwrap.dedent(script), *arguments]


def run_command(options, *program):
    """The command line of `clspan run`."""
    return [*COMMAND, "run", *map(str, [*options, *program])]


def command_environment(**settings):
    """This process's environment with these changes, for `run_command`. None unsets."""
    merged = {**os.environ, "PYTHONPATH": ROOT, **settings}
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_under(options, *program, check=True, env=None, **how):
    """Runs `clspan run OPTIONS PROGRAM`, with `env` added to the environment."""
    return _run(run_command(options, *program), command_environment(**env or {}), check, how)


@contextlib.contextmanager
def started(options, *program, env=None, **how):
    """Starts `clspan run` in a session of its own, with pipes, and in the end kills its group."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    how = {**pipes, "text": True, "start_new_session": True, **how}
    settings = command_environment(**env or {})
    with subprocess.Popen(run_command(options, *program), env=settings, **how) as command:
        try:
            yield command
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)


def on(services):
    """The options of `clspan run` that use all of these services for every launch."""
    addresses = ",".join(each.address for each in services)
    return ["--nodes", addresses, "--min-nodes", len(services), "--split", "always"]


class Driver:
    """Serves a cluster to the programs that it runs. Use it in a `with`."""

    def __init__(self, cluster, device_type=None):
        from master.opencl.server import DriverServer

        self.cluster, self.report = cluster, KernelReport()
        with contextlib.ExitStack() as stack:
            self.environment = self._environment(stack, os.environ.get("CFLAGS", ""))
            self.socket = self.environment["CLSPAN_DRIVER_SOCKET"]
            self.c_environment = self.environment
            if EXTRA_CFLAGS:  # Python cannot load a library that needs a sanitizer
                self.c_environment = self._environment(stack, EXTRA_CFLAGS)
                self.c_environment["CLSPAN_DRIVER_SOCKET"] = self.socket
            self.server = DriverServer(cluster._context, self.socket, device_type, self._count)
            stack.callback(self.server.close)
            self._stack = stack.pop_all()

    @property
    def kernels(self):
        """The JSON report of the latest program, by kernel name."""
        # A launch is counted just after its program hears of its end.
        self.cluster._context.engine.call(lambda _: asyncio.sleep(0))
        return {each["name"]: each for each in self.report.as_json()["kernels"]}

    def run(self, *program, check=True, env=None, **how):
        """Runs a program to its end, with `env` added to the environment. Returns its output."""
        self.report = KernelReport()
        return _run(program, self._environment_for(program, env), check, how)

    def python(self, script, *arguments, **how):
        """Runs Python text, as `run` does."""
        return self.run(*python(script, *arguments), **how)

    def start(self, *program, env=None, **how):
        """Starts a program with pipes for its standard input and output. Returns its Popen."""
        self.report = KernelReport()
        how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **how}
        settings = self._environment_for(program, env)
        return subprocess.Popen(list(map(str, program)), env=settings, **how)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _count(self, name, tally):
        self.report.add(name, tally)

    def _environment_for(self, program, extra):
        is_compiled = isinstance(program[0], Path) and str(program[0]) != sys.executable
        base = self.c_environment if is_compiled else self.environment
        return {**base, **{name: str(value) for name, value in (extra or {}).items()}}

    @staticmethod
    def _environment(stack, flags):
        folder = stack.enter_context(environment.private_folder())
        libraries = library.build(folder, {**os.environ, "CFLAGS": flags})
        # pyopencl would otherwise keep binaries from one test run to the next.
        base = command_environment(XDG_CACHE_HOME=folder / "cache")
        return environment.for_program(base, folder, libraries)


@pytest.fixture(scope="module")
def driver(cluster):
    """The module's `cluster` as an OpenCL device: two nodes, which both get a share of a launch."""
    with Driver(cluster) as served:
        yield served


def _run(words, settings, check, how):
    how = {"capture_output": True, "text": True, "timeout": _SECONDS, **how}
    if "input" not in how:
        how.setdefault("stdin", subprocess.DEVNULL)
    done = subprocess.run(list(map(str, words)), env=settings, **how)
    assert not check or done.returncode == 0, f"{done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
