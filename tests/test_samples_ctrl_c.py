"""What all the samples share: --nodes, and a quiet end on Ctrl-C."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from opencl_programs import command_environment
from services import ROOT, wait_until

pytestmark = pytest.mark.slow

SAMPLES = ROOT / "samples"
# Sends Ctrl-C when the first slow library starts to load, and fails as NumPy's loader then does.
SITE = """
import os, signal, sys

class Finder:
    def find_spec(self, name, *_):
        if name in os.environ["SLOW"].split():
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError(name)

sys.meta_path.insert(0, Finder())
"""


@contextlib.contextmanager
def started(*command, cwd, **settings):
    """In a group of its own, which is what a terminal sends Ctrl-C to."""
    with subprocess.Popen(
        [sys.executable, *command],
        env=command_environment(**settings),
        cwd=cwd,
        start_new_session=True,
        text=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(
    "name",
    sorted(file.name for each in ("app", "hub", "opencl") for file in SAMPLES.glob(f"{each}_*.py")),
)
def test_ctrl_c_is_quiet_while_libraries_load(name, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    slow = "master numpy onnx pyopencl PIL dask dask_jobqueue huggingface_hub sklearn tokenizers"
    with started(SAMPLES / name, cwd=tmp_path, PYTHONPATH=tmp_path, SLOW=slow) as sample:
        assert sample.communicate(timeout=60) == ("", "")
    # A shell shows both as 130.
    assert sample.returncode == (-signal.SIGINT if name.startswith("opencl") else 130)


@pytest.mark.heavy
@pytest.mark.parametrize("moment", ["starting", "working"])
def test_ctrl_c_leaves_no_node_behind(moment, tmp_path):
    command = SAMPLES / "app_nbody.py", "--local", "2", "--stars", "64", "--reports", "1000000"
    with started(*command, cwd=tmp_path) as sample:
        if moment == "working":
            assert "energy" in sample.stdout.readline()
        nodes = wait_until(lambda: psutil.Process(sample.pid).children(recursive=True))
        for _ in range(2):  # as impatient users do
            os.killpg(sample.pid, signal.SIGINT)
        _, errors = sample.communicate(timeout=60)
    assert (sample.returncode, errors) == (130, "")
    wait_until(lambda: not any(map(is_alive, nodes)), 5)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "body",
    [
        "try: ctrl_c()\nexcept KeyboardInterrupt: raise RuntimeError('a library failed')",
        "weakref.finalize(set(), ctrl_c); time.sleep(1)",
    ],
    ids=["turned into another error", "in a finalizer"],
)
def test_ctrl_c_is_not_lost_and_a_second_lets_the_tidying_end(body, tmp_path):
    script = f"""
import signal, time, weakref
from options import run_main

def ctrl_c():
    signal.raise_signal(signal.SIGINT)

def main():
    try:
{textwrap.indent(body, " " * 8)}
        print("went on")
    finally:
        ctrl_c()
        print("tidied")

run_main(main)
"""
    with started("-c", script, cwd=tmp_path, PYTHONPATH=f"{ROOT}{os.pathsep}{SAMPLES}") as sample:
        assert sample.communicate(timeout=60) == ("tidied\n", "")
    assert sample.returncode == 130


def test_a_file_after_nodes_is_not_taken_for_a_host(tmp_path):
    command = SAMPLES / "app_conv.py", "--nodes", "127.0.0.1", "photos/cat.jpg"
    with started(*command, cwd=tmp_path) as sample:
        assert "put files before --nodes" in sample.communicate(timeout=60)[1]
    assert sample.returncode == 2
