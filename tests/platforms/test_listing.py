"""What a node makes of a machine that has both Rusticl and PoCL."""

import subprocess

import pytest
from pythons import python_on
from services import ROOT

pytestmark = pytest.mark.xdist_group("rusticl")

# The platform's Python comes with these set.
FIND = """
import os, sys
from node.drivers import find_devices
for name in "OCL_ICD_VENDORS", "RUSTICL_DEVICE_TYPE", *sys.argv[1:]:
    del os.environ[name]
devices, problems = find_devices(1, None)
print([device.traits["platform"] for device in devices], *problems, sep="\\n")
"""


def listing(*unset):
    command = [python_on("rusticl"), "-c", FIND, *unset]
    return subprocess.check_output(command, cwd=ROOT, text=True).split("\n", 1)


def test_a_hidden_rusticl_is_explained():
    platforms, problems = listing("RUSTICL_ENABLE")
    assert platforms == "['Portable Computing Language']"
    assert "unless RUSTICL_ENABLE" in problems


def test_a_cpu_that_both_list_is_served_once():
    platforms, problems = listing()
    assert platforms == "['Portable Computing Language']"
    assert "llvmpipe" in problems
