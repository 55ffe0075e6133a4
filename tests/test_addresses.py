"""Nodes that are listed rather than discovered."""

import socket

import pytest
from machines import Master
from services import wait_until

from master import Cluster, NoNodesError
from master.net.addresses import parse_addresses, parse_hosts, read_hosts


@pytest.fixture
def unused():
    """A socket that holds a port, and refuses connections until it listens."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder, f"127.0.0.1:{holder.getsockname()[1]}"


def names(cluster):
    return [node.name for node in cluster.nodes]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pi1.local", ["pi1.local:18861"]),
        ("a:1,b c\n# d\na:1", ["a:1", "b:18861", "c:18861"]),
        (["pi@a:7", "10.0.0.5"], ["a:7", "10.0.0.5:18861"]),
        ("::1 [0:0::1]:5 fe80::1%eth0", ["[::1]:18861", "[::1]:5", "[fe80::1%eth0]:18861"]),
    ],
)
def test_parsing(text, expected):
    assert list(map(str, parse_addresses(text))) == expected


@pytest.mark.parametrize("text", ["a:", "a:0", "a:65536", "a:b", "[a]", "[::1", "a..b", "tcp://a"])
def test_bad_addresses_are_named(text):
    with pytest.raises(ValueError, match="is not a node's address") as caught:
        parse_addresses([text])
    assert repr(text) in str(caught.value)


@pytest.mark.parametrize(
    "text", ["-oProxyCommand=x", "-v", "pi@-v", "-l@a", "a;b", "$(a)@b", "@a", "[::1%$(a)]", "22"]
)
def test_options_and_shell_syntax_are_no_hosts(text):
    with pytest.raises(ValueError, match="is not a node's address"):
        parse_hosts(text)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_hosts_file(tmp_path, newline):
    lines = [
        "\ufeff# Küche",
        "",
        "pi@a, b:2222  # two",
        "\tme@corp@[::1]:22,",
        "pi@fd00::5",
        "pi@a",
    ]
    text = newline.join(lines)
    (tmp_path / "hosts").write_bytes(text.encode())
    assert read_hosts(tmp_path / "hosts") == [
        ("pi", "a", None),
        (None, "b", 2222),
        ("me@corp", "::1", 22),
        ("pi", "fd00::5", None),
    ]
    assert parse_addresses(text) == [("a", 18861), ("b", 2222), ("::1", 22), ("fd00::5", 18861)]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a\nb:x\n", "line 2: 'b:x'"), ("a".encode("utf-16"), "not UTF-8")]
)
def test_a_bad_hosts_file(tmp_path, content, cause):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_hosts(tmp_path / "hosts")


def test_an_address_is_a_string():
    with pytest.raises(TypeError, match="host:18861"):
        parse_addresses([("a", 1)])


def test_the_environment_lists_nodes(services, monkeypatch):
    monkeypatch.setenv("CLSPAN_NODES", ",".join(each.address for each in services))
    with Cluster(min_nodes=2) as both, Cluster([services[1].address]) as one:
        assert (names(both), names(one)) == (["a", "b"], ["b"])


def test_a_node_listed_twice_counts_once(services):
    twice = [services[0].address, f"localhost:{services[0].port}"]
    with Cluster(twice) as cluster:
        assert names(cluster) == ["a"]
    with pytest.raises(NoNodesError, match="found 1 of the 2"):
        Cluster(twice, min_nodes=2)


def test_a_missing_node_is_named(services, unused):
    _, address = unused
    with pytest.warns(UserWarning, match=address), Cluster([services[0].address, address]) as one:
        assert names(one) == ["a"]
    with pytest.raises(
        NoNodesError, match=f"found 0 of the 1 nodes needed\n  {address}: .*refused"
    ):
        Cluster([address], timeout=0.1)


def test_a_silent_node_is_named(unused):
    holder, address = unused
    holder.listen()
    with pytest.raises(NoNodesError, match=address):
        Cluster([address], timeout=0)


def test_no_device_matches(services):
    with pytest.raises(NoNodesError, match=r"no device matches.*a/"):
        Cluster([services[0].address], devices=lambda device: False)


@pytest.mark.slow
def test_a_listed_node_joins_again_after_a_restart(start_service):
    first = start_service("--name", "a")
    port = first.port
    with Cluster([first.address]) as cluster:
        first.stop()
        wait_until(lambda: not cluster.nodes)
        start_service("--name", "a", "--port", port)
        wait_until(lambda: names(cluster) == ["a"])


def test_a_master_needs_no_driver_and_nothing_posix_only(services):
    # These come first because, on POSIX, they rightly use what is about to be blocked.
    before = """
import asyncio, ctypes.util, os, pathlib, platformdirs, subprocess, sysconfig
for name in "fcntl pwd grp resource termios pty tty pyopencl".split():
    sys.modules[name] = None
for name in "fork geteuid getuid sysconf sched_getaffinity memfd_create".split():
    vars(os).pop(name, None)
"""
    with Master(before=before) as master:
        assert master.connect(repr([services[0].address])) == ["a"]
        assert master("doubled(cluster)")
        assert master("bool(__import__('master.net.discovery'))")
