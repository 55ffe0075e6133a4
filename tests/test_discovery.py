"""Zeroconf with its default settings, between machines on a private network."""

import re

import pytest
from machines import Lan
from services import wait_until


@pytest.fixture
def lan():
    with Lan() as lan:
        yield lan


def started(*services):
    for service in services:
        assert service.port
    return services


@pytest.mark.slow
def test_cloned_machines_are_all_found_and_keep_their_names(lan):
    first, second = lan.machine("10.77.0.1/24"), lan.machine("10.77.0.2/24")
    service, _ = started(first.service("--port", 18861), second.service("--port", 18861))
    master = lan.machine("10.77.0.9/24").master()
    names = master.connect("min_nodes=2, split='always'")
    assert len(set(names)) == 2
    assert all(re.fullmatch(r"raspberrypi-\w{6}", name) for name in names)
    assert master("doubled(cluster), len(cluster.last_run.work)") == [True, 2]
    assert "master 10.77.0.9 connected" in service.log

    service.process.kill()  # no goodbye, so its record goes stale
    wait_until(lambda: len(master.names) == 1)
    service = first.service("--port", 18861)
    wait_until(lambda: len(master.names) == 2)
    assert master.names == names
    assert master("doubled(cluster), len(cluster.last_run.work)") == [True, 2]
    wait_until(lambda: not master("cluster._context.fleet.problems()"))
    assert service.log.count("connected") == 1
    assert master.connect("min_nodes=2") == names


def test_no_two_queries_are_alike(lan):
    """Nodes ignore a repeated packet, so a second master would miss them."""
    machine = lan.machine("10.77.0.1/24")
    listener, master = machine.master(), machine.master()
    listener("(s := (socket := __import__('socket')).socket(type=socket.SOCK_DGRAM)).fileno()")
    listener("s.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1), s.bind(('', 5353))")
    group = bytes([224, 0, 0, 251, 10, 77, 0, 1])
    listener(f"s.setsockopt(0, socket.IP_ADD_MEMBERSHIP, {group}), s.settimeout(30)")
    master.send("Cluster(min_nodes=1, timeout=60)")
    ids = set()
    while len(ids - {"0000"}) < 2:
        ids.add(listener("s.recv(999)[:2].hex()"))


def test_every_advertised_address_is_tried(lan):
    started(lan.machine("10.77.0.1/24", "10.77.0.2/24", "10.1.0.1/24").service("--name", "a"))
    machine = lan.machine("10.77.0.9/24")  # with no route to 10.1.0.1
    machine.ip("neighbour add 10.77.0.1 lladdr 02:00:00:00:00:01 dev eth0")  # swallows packets
    master = machine.master()
    assert master.connect("min_nodes=1") == ["a"]
    assert master("cluster.nodes[0].address").startswith("10.77.0.2:")


def test_a_network_with_only_ipv6(lan):
    (service,) = started(lan.machine("fd77::1/64").service("--name", "a"))
    master = lan.machine("fd77::9/64").master()
    assert master.connect("min_nodes=1") == ["a"]
    assert master("cluster.nodes[0].address") == f"[fd77::1]:{service.port}"
    assert master.connect(f"['[fd77::1]:{service.port}']") == ["a"]


@pytest.mark.slow
def test_with_no_node_one_starts_here_and_others_join_when_they_come(lan):
    master = lan.machine("10.77.0.9/24").master()
    assert master.error("Cluster(min_nodes=1, timeout=0)").startswith("NoNodesError: found 0 of")
    assert master.connect() == ["local-0"]
    assert "no clspan node was found" in master.warnings
    late = lan.machine()
    started(late.service("--name", "a"))
    late.ip("address add 10.77.0.1/24 dev eth0")  # as when DHCP answers after boot
    wait_until(lambda: master.names == ["a", "local-0"])


def test_a_master_with_no_network_runs_locally(lan):
    machine = lan.machine()
    master = machine.master(CLSPAN_INTERFACES="10.77.0.9")  # which it does not have
    assert master.connect() == ["local-0"]


def test_no_node_and_no_driver(lan, tmp_path):
    master = lan.machine().master(OCL_ICD_VENDORS=str(tmp_path / "missing.icd"))
    error = master.error("Cluster()")
    assert error.startswith("NoNodesError")
    assert "sudo apt install pocl-opencl-icd" in error


@pytest.mark.slow
def test_discovered_nodes_with_another_key_are_named(lan, tmp_path, key_file):
    machine = lan.machine("10.77.0.1/24")
    started(machine.service("--name", "stranger", CLSPAN_KEY=str(tmp_path / "other.pem")))
    master = lan.machine("10.77.0.9/24").master()
    error = master.error("Cluster()")
    assert error.startswith("AuthError")
    assert all(part in error for part in ("stranger (10.77.0.1:", "scp", str(key_file)))
    started(machine.service("--name", "friend"))
    assert master.connect("min_nodes=1") == ["friend"]
    assert "stranger" in master.warnings


@pytest.mark.slow
def test_listed_interfaces_limit_announcing_and_browsing(lan):
    here, there = lan.machine("10.77.0.1/24"), lan.machine("10.77.0.2/24")
    limited = {"CLSPAN_INTERFACES": "127.0.0.1"}
    (hidden,) = started(here.service("--name", "hidden", **limited))
    master, open_master = here.master(**limited), here.master()
    assert master.connect("min_nodes=1") == ["hidden"]
    open_master.send("(cluster := Cluster(min_nodes=1)).nodes")  # joins the group on eth0
    started(there.service("--name", "outside"))
    open_master.process.stdout.readline()
    assert open_master.names == ["outside"]
    assert there.master().error(f"Cluster(['10.77.0.1:{hidden.port}'], timeout=0)")
    assert master("len(cluster._context.fleet.members.contacts)") == 1
