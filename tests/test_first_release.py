"""Masters and nodes of the first release, taken from git, meet those of this one."""

import re

import pytest
from commands import clspan, free_port, report
from history import FIRST_RELEASE, checkout
from machines import Master
from services import ROOT, Service, wait_until

from master import Cluster, NoNodesError
from node import wire

pytestmark = pytest.mark.slow

FIRST_PROTOCOL = 3
REMEDY = "install the same release of clspan on both"
OLD_NODE = f"it speaks protocol {FIRST_PROTOCOL} and this master {wire.PROTOCOL}; {REMEDY}"
NEW_NODE = f"it speaks protocol {wire.PROTOCOL} and this master {FIRST_PROTOCOL}; {REMEDY}"
UPGRADE = "`clspan deploy HOST` upgrades"


@pytest.fixture(scope="module")
def release():
    with checkout(FIRST_RELEASE) as folder:
        yield folder


@pytest.fixture(scope="module")
def old(release):
    with Service("--threads", 1, script=release / "node/service.py") as service:
        yield service


@pytest.fixture(scope="module")
def new():
    with Service("--name", "new", "--threads", 1) as service:
        yield service


@pytest.fixture(params=["old node", "old master"])
def mismatch(request, release, old, new):
    """The master's folder, the node's address, and what the master should say."""
    if request.param == "old node":
        return ROOT, old.address, OLD_NODE
    return release, new.address, NEW_NODE


def run_from(folder):
    """Settings with which Python finds `master` in this folder."""
    return {"prefix": ["env", "-C", str(folder)], "PYTHONPATH": str(folder)}


def test_a_cluster_names_an_old_node_and_how_to_upgrade_it(old):
    with pytest.raises(NoNodesError, match=re.escape(OLD_NODE)) as raised:
        Cluster([old.address])
    assert old.address in str(raised.value) and UPGRADE in str(raised.value)
    wait_until(lambda: f"protocol {wire.PROTOCOL} and this node {FIRST_PROTOCOL}" in old.log)


def test_a_cluster_warns_of_an_old_node_and_uses_the_rest(old, new):
    with Master() as master:
        assert master.connect(repr([old.address, new.address])) == ["new"]
        assert old.address in master.warnings and OLD_NODE in master.warnings
        assert master("doubled(cluster)")


def test_an_old_cluster_names_a_new_node_which_goes_on_serving(release, new):
    with Master(["env", "-C", release], {"PYTHONPATH": str(release)}) as master:
        error = master.error(f"Cluster([{new.address!r}])")
    assert error.startswith("NoNodesError") and new.address in error and NEW_NODE in error
    wait_until(lambda: f"protocol {FIRST_PROTOCOL} and this node {wire.PROTOCOL}" in new.log)
    with Cluster([new.address]) as cluster:
        assert cluster.array([1, 2]).get().tolist() == [1, 2]


def test_a_master_that_is_the_older_is_not_told_to_deploy(old, monkeypatch):
    """Deploying would put its own, older release on the node."""
    monkeypatch.setattr(wire, "PROTOCOL", FIRST_PROTOCOL - 1)
    with pytest.raises(NoNodesError, match="upgrade it on this machine") as raised:
        Cluster([old.address])
    assert "deploy" not in str(raised.value)


def test_nodes_explains_a_mismatch(mismatch):
    folder, address, explanation = mismatch
    done = clspan("nodes", address, **run_from(folder))
    assert done.returncode == 1 and f"cannot use {address}: {explanation}" in done.stdout


def test_doctor_explains_a_mismatch(mismatch):
    folder, address, explanation = mismatch
    code, found = report("doctor", address, "--port", free_port(), **run_from(folder))
    (finding,) = (each for each in found["checks"] if each["check"] == "node")
    assert code == 1 and explanation in finding["detail"]
    assert REMEDY in finding["fix"] and UPGRADE in finding["fix"]
