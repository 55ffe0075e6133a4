"""The differential kernel tests, with every node and the reference on another driver."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from cases import case
from pythons import python_on
from services import ROOT

FILES = [
    "test_user_split.py",
    "test_user_reading.py",
    "test_typical_kernels.py",
    "test_generated_kernels.py",
    "test_images.py",
]
CASES = [
    case(platform, file, group=f"{platform}-{file}")
    for platform in ("rusticl", "intel", "pocl6", "pocl7")
    for file in FILES
]
# PoCL 7.1 cannot link their kernel, which calls get_group_id in a loop over the dimensions. It
# fails in plain pyopencl too, so there is no answer to compare with.
LEFT_OUT = {
    "pocl7": [
        "test_user_split.py::test_work_item_functions_answer_for_the_whole_range",
        "test_user_split.py::test_the_chosen_local_size_is_the_same_split_or_not",
    ],
}
ON_OCLGRIND = "test_images.py::test_every_kind_gives_one_devices_answer[True]"
# Unoptimised, nor can it link a kernel whose helper function calls get_group_id or its kin.
ENVIRONMENTS = {"pocl7": {"KERNEL_OPTIONS": ""}}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("platform", "file"), CASES)
def test_they_pass(platform, file, tmp_path):
    python_on(platform)  # so that installing it counts against no test's own limit of time
    report = tmp_path / "report.xml"
    options = [f"--platform={platform}", f"--junitxml={report}", f"--basetemp={tmp_path / 'inner'}"]
    options += [f"--deselect=tests/{test}" for test in (ON_OCLGRIND, *LEFT_OUT.get(platform, []))]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *options, f"tests/{file}"],
        cwd=ROOT,
        env={**os.environ, **ENVIRONMENTS.get(platform, {})},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
    skipped = {each.get("message") for each in ElementTree.parse(report).iter("skipped")}
    assert skipped <= {"only PoCL is known to link these"}
