"""The differential kernel tests, with every node and the reference on another driver."""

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
]
CASES = [
    case(platform, file, group=f"{platform}-{file}")
    for platform in ("rusticl", "intel", "pocl6", "pocl7")
    for file in FILES
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("platform", "file"), CASES)
def test_they_pass(platform, file, tmp_path):
    python_on(platform)  # so that installing it counts against no test's own limit of time
    report = tmp_path / "report.xml"
    options = f"--platform={platform}", f"--junitxml={report}", f"--basetemp={tmp_path / 'inner'}"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", *options, f"tests/{file}"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
    skipped = {each.get("message") for each in ElementTree.parse(report).iter("skipped")}
    assert skipped <= {"only PoCL is known to link these"}
