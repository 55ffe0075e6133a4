"""The package's metadata and the systemd unit."""

import configparser
import json
import re
import shutil
import subprocess
import sys

import pytest
from services import ROOT

from node import bootstrap

UNIT = ROOT / "systemd/clspan.service"


@pytest.fixture
def options():
    parser = configparser.ConfigParser()
    parser.read(ROOT / "setup.cfg")
    return parser["options"]


def analyze(*arguments):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    if int(subprocess.check_output(["systemd-analyze", "--version"]).split()[1]) < 250:
        pytest.skip("checking a unit file needs systemd 250")
    result = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_package_is_listed(options):
    files = [*ROOT.glob("master/**/*.py"), *ROOT.glob("node/**/*.py")]
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in files}
    data = {"master.driver", "master.driver.loaders", "master.kernels"}
    assert set(options["packages"].split()) == found | data


def test_the_nodes_requirements_agree_with_the_package(options):
    package = set(options["install_requires"].strip().splitlines())
    node = set((ROOT / "node/requirements.txt").read_text().splitlines())
    assert node <= package
    sources = "".join(file.read_text() for file in ROOT.glob("node/*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", sources, re.MULTILINE))
    lacking = {line for line in package - node if "win32" not in line}  # no node runs there
    assert not {re.match(r"[\w-]+", line)[0] for line in lacking} & imported
    assert "master" not in imported


def test_the_unit_is_valid(tmp_path):
    copy = tmp_path / UNIT.name
    copy.write_text(UNIT.read_text().replace("/opt/clspan/bin/python", sys.executable))
    analyze("verify", "--recursive-errors=no", copy)


def test_the_unit_is_hardened():
    report = analyze("security", "--offline=true", UNIT)
    assert float(re.search(r"Overall exposure level for \S+ (\d+\.\d)", report)[1]) <= 4.0


@pytest.mark.slow
def test_the_installer_s_self_test_runs_a_kernel():
    """It speaks the protocol by itself, so it must follow each change to that."""
    done = subprocess.run([*bootstrap.command("selftest"), "compute"], capture_output=True)
    assert done.returncode == 0 and json.loads(done.stdout), done.stderr
