"""The plain OpenCL samples give the plain driver's results when two nodes share their kernels."""

import subprocess
import sys

import numpy as np
import pytest
from opencl_programs import command_environment
from services import ROOT

from proof.plain import plain_driver

pytestmark = pytest.mark.slow


def sample(name, *arguments):
    return [sys.executable, str(ROOT / "samples" / name), *map(str, arguments)]


def on_the_plain_driver(command):
    settings = command_environment(**plain_driver().environment, PYOPENCL_CTX=0)
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_conjugate_gradients_converge_to_the_same_bits(driver):
    command = sample("opencl_cg.py", 12, 200)
    printed = driver.run(*command).stdout
    assert "correct" in printed and printed == on_the_plain_driver(command)
    stencil = driver.kernels["stencil"]
    assert 10 < stencil["launches"] < 200 and len(stencil["work"]) == 2


def test_photons_leave_the_same_energy_in_each_voxel(driver, tmp_path):
    ours, theirs = tmp_path / "ours.npy", tmp_path / "theirs.npy"
    command = sample("opencl_photons.py", 4096, "--save")
    printed = driver.run(*command, ours).stdout
    assert "correct" in printed and printed == on_the_plain_driver([*command, theirs])
    np.testing.assert_allclose(np.load(ours), np.load(theirs), rtol=1e-4)
    transport = driver.kernels["transport"]
    assert (transport["why_whole"], len(transport["work"])) == (None, 2)
