"""A master in a Python that lacks what Windows lacks, with real nodes."""

import json
import os
import subprocess
import sys

import pytest
from services import ROOT, Service

from master import Cluster
from node import install
from node.keys import ClusterKey
from node.version import VERSION

FOLDER = ROOT / "tests/portability"
NAME = "узел"  # not in Windows's western code page


@pytest.fixture(scope="module")
def nodes():
    with Service("--name", NAME, "--threads", 1) as a, Service("--name", "b", "--threads", 1) as b:
        yield {"CLSPAN_NODES": f"{a.address},{b.address}"}


@pytest.fixture
def python(tmp_path):
    def run(*arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, FOLDER / "without_unix.py", *arguments],
            env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
            cwd=tmp_path,
            capture_output=True,
            encoding="cp1252",
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * bool(status)

    return run


@pytest.fixture
def clspan(python):
    return lambda *arguments, **settings: python("-m", "master.cli", *arguments, **settings)


def test_the_version(clspan):
    assert clspan("--version") == f"clspan {VERSION}\n"


def test_a_node_says_that_it_cannot_run(python):
    assert "only inside WSL" in python(ROOT / "node/service.py", status=1)


def test_run_says_that_it_needs_linux(clspan):
    assert "needs 64-bit Linux" in clspan("run", "program", status=1)


@pytest.mark.slow
def test_help_and_key(clspan, tmp_path):
    assert "doctor" in clspan("--help")
    path = tmp_path / "new/cluster.pem"
    assert ClusterKey(path).fingerprint in clspan("key", CLSPAN_KEY=str(path), SUDO_UID="1")
    assert "made just now" in clspan("key", CLSPAN_KEY=f"{path}2", SUDO_UID="1")


@pytest.mark.slow
def test_nodes(clspan, nodes):
    assert ascii(NAME)[1:-1] in clspan("nodes", "--no-speed", **nodes)


@pytest.mark.slow
def test_doctor(clspan, nodes):
    checks = json.loads(clspan("doctor", "--json", **nodes))["checks"]
    assert [each["status"] for each in checks if each["check"] == "kernel"] == ["ok", "ok"]
    (warning,) = (each for each in checks if each["status"] != "ok")
    assert warning["check"] == "driver" and "can be a master" in warning["detail"]


@pytest.mark.slow
@pytest.mark.heavy
def test_bench(clspan, nodes):
    assert len(json.loads(clspan("bench", "--json", "--seconds", "0.01", **nodes))["jobs"]) == 2


@pytest.mark.slow
def test_deploy(clspan, nodes, tmp_path):
    """In place of a host, an `ssh` that takes the request and names a node that runs."""
    address = nodes["CLSPAN_NODES"].split(",")[1]
    with Cluster([address]) as cluster:
        (instance,) = cluster._context.fleet.members.links
    port = int(address.partition(":")[2])
    result = {"status": "installed", "port": port, "instance": instance, "devices": []}
    answer = install.MARK + json.dumps({"result": result})
    (ssh := tmp_path / "ssh").write_text(f"#!/bin/sh\ncat >> request\necho '{answer}'\n")
    ssh.chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    assert "(checked from here)" in clspan("deploy", "pi@127.0.0.1", PATH=path)
    request = json.loads((tmp_path / "request").read_text())
    assert request["key"] == ClusterKey().path.read_text() and "service.py" in request["files"]


@pytest.mark.slow
@pytest.mark.heavy
def test_the_library_and_a_sample(python, nodes):
    output = python(FOLDER / "use_library.py", NEEDS_SKLEARN="1", **nodes)
    assert "only inside WSL" in output and "all is right" in output
    assert "OK" in python(ROOT / "samples/app_matmul.py", "--size", "200", **nodes)


@pytest.mark.slow
def test_no_node_is_promised_where_none_can_start(python, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import master.net.members, node.hosted\n"
        "master.net.members.Members.browse = lambda *_: None  # other tests' nodes may be about\n"
        "print(node.hosted.ensure(node.hosted.Request('', 'record', 1, 'worker')))\n"
        "try: master.Cluster()\n"
        "except master.NoNodesError as error: print(error)\n"
    )
    hosted, found = python(script, PYTHONWARNINGS="error::UserWarning").splitlines()
    assert "only inside WSL" in hosted and "none can start here" in found
