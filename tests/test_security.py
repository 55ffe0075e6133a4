"""Only a holder of the cluster key gets anything from a node."""

import contextlib
import os
import random
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from machines import Master
from services import ROOT, Service, wait_until

from master import AuthError, Cluster, NoNodesError
from master.net import dial
from node import keys, wire
from node.keys import ClusterKey, KeyFileError


@pytest.fixture(scope="module")
def node():
    with Service("--name", "a", "--threads", 1) as service:
        yield service


def connect(service, context=None):
    plain = socket.create_connection(("127.0.0.1", service.port), timeout=60)
    return context.wrap_socket(plain) if context else plain


def everything_sent_back(connection):
    received = b""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while piece := connection.recv(4096):
            received += piece
    return received


def assert_serves(service):
    with Cluster([service.address]) as cluster:
        assert cluster.array([1, 2]).get().tolist() == [1, 2]
    assert "Traceback" not in service.log


def test_the_key_is_private_and_made_once(tmp_path):
    path = tmp_path / "new" / "cluster.pem"
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(ClusterKey, [path] * 8))
    assert sum(key.is_new for key in made) == 1
    assert len({key.fingerprint for key in made}) == 1
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(path.parent) == [path.name]


def test_the_loser_of_a_race_takes_the_winners_key(tmp_path, monkeypatch):
    path, generate = tmp_path / "cluster.pem", keys.generate_pem
    winner = generate()
    monkeypatch.setattr(keys, "generate_pem", lambda: path.write_bytes(winner) and generate())
    assert not ClusterKey(path).is_new
    assert path.read_bytes() == winner


def test_where_the_key_is_looked_for(tmp_path, monkeypatch):
    system, own = tmp_path / "system.pem", tmp_path / ".config/clspan/cluster.pem"
    monkeypatch.setattr(keys, "SYSTEM_KEY", system)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SUDO_UID", "no such user")
    monkeypatch.delenv("CLSPAN_KEY")
    assert ClusterKey().path == own
    shutil.copy(own, system)
    assert ClusterKey().path == own
    own.unlink()
    assert ClusterKey().path == system


def test_a_key_copied_through_windows_works(node, key_file, tmp_path):
    address, copy = node.address, tmp_path / "copy.pem"
    copy.write_bytes(b"\xef\xbb\xbf" + key_file.read_bytes().replace(b"\n", b"\r\n"))
    with Cluster([address], key=copy) as cluster:
        assert cluster.nodes


@pytest.mark.parametrize("part", [slice(0), slice(200), slice(200, None), slice(-100)])
def test_a_damaged_key_is_named_and_kept(tmp_path, part):
    path, damaged = tmp_path / "cluster.pem", keys.generate_pem()[part]
    path.write_bytes(damaged)
    with pytest.raises(KeyFileError, match=f"{path}.*Copy the whole file"):
        ClusterKey(path)
    assert path.read_bytes() == damaged


def test_a_key_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(KeyFileError, match=r"cannot find or make.*CLSPAN_KEY"):
        ClusterKey(tmp_path / "file" / "cluster.pem")


def test_the_key_command(key_file):
    shown = subprocess.check_output([sys.executable, "-m", "master.cli", "key"], text=True)
    assert all(part in shown for part in (str(key_file), ClusterKey().fingerprint, "scp"))
    assert "PRIVATE" not in shown


def test_nodes_with_another_key_are_named(node, start_service, tmp_path, key_file):
    other = start_service(environment={"CLSPAN_KEY": str(tmp_path / "other.pem")})
    with pytest.raises(AuthError, match=f"(?s){other.address}.*another cluster key.*{key_file}"):
        Cluster([other.address])
    both = [node.address, other.address]
    with pytest.warns(UserWarning, match=f"(?s){other.address}.*scp"), Cluster(both) as cluster:
        assert [each.name for each in cluster.nodes] == ["a"]
    with pytest.raises(NoNodesError, match=r"(?s)found 1 of the 2.*scp"):
        Cluster(both, min_nodes=2)
    assert "connected" not in other.log
    wait_until(lambda: "did not show the cluster key" in other.log)


@pytest.mark.parametrize("has_certificate", [False, True])
def test_a_client_without_the_key_gets_nothing(node, tmp_path, has_certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if has_certificate:
        context.load_cert_chain(ClusterKey(tmp_path / "other.pem").path)
    with connect(node, context) as connection:
        with contextlib.suppress(OSError):
            wire.send_message(connection, {"protocol": wire.PROTOCOL})
        assert everything_sent_back(connection) == b""
    wait_until(lambda: "did not show the cluster key" in node.log)


def test_a_peer_that_hangs_up_is_not_said_to_lack_the_key(start_service):
    node = start_service()
    socket.create_connection(("127.0.0.1", node.port)).close()
    wait_until(lambda: "hung up during the handshake" in node.log)
    assert "did not show" not in node.log


def test_old_tls_is_refused(node):
    context = ClusterKey().client
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        connect(node, context)


def test_silent_slow_and_garbage_connections_hold_up_nobody(node):
    half_a_hello = b"\x16\x03\x01\x02\x00\x01"
    greeting = wire.frame(wire.pack({"protocol": wire.PROTOCOL}))
    openings = [b"", half_a_hello, greeting, random.Random(0).randbytes(999)]
    with contextlib.ExitStack() as stack:
        for opening in openings * 70:  # more than the node keeps
            stack.enter_context(connect(node)).sendall(opening)
        stack.enter_context(connect(node, ClusterKey().client))
        assert_serves(node)
    assert node.log.count("refused") < 20


@pytest.mark.parametrize(
    ("sent", "logged"),
    [
        (wire.LENGTH.pack(2**32 - 1), f"over the limit of {wire.MAX_GREETING}"),
        (wire.frame(b"\xc1"), "FormatError"),
        (wire.frame(wire.pack([1])), "TypeError"),
        (wire.frame(wire.pack({"protocol": wire.PROTOCOL, "session": "x"})), "KeyError"),
        (wire.frame(wire.pack({"protocol": 0})), "speaks protocol 0 and this node"),
        (
            wire.frame(wire.pack({"protocol": wire.PROTOCOL})) + wire.LENGTH.pack(2**32 - 1),
            f"over the limit of {wire.MAX_MESSAGE}",
        ),
    ],
    ids=["huge greeting", "not msgpack", "not a map", "no such session", "version", "huge call"],
)
def test_bad_messages_are_refused(node, sent, logged):
    with connect(node, ClusterKey().client) as connection:
        connection.sendall(sent)
        everything_sent_back(connection)
    wait_until(lambda: logged in node.log)
    assert_serves(node)


def test_another_release_is_named(node, monkeypatch):
    monkeypatch.setattr(dial.wire, "PROTOCOL", 999)
    with pytest.raises(NoNodesError, match=f"{node.address}.*this master 999; install the same"):
        Cluster([node.address])


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")
@pytest.mark.parametrize("keeps_home", [False, True], ids=["sudo", "sudo -E"])
def test_sudo_from_a_copied_folder_serves_an_ordinary_user(keeps_home, start_service):
    user = 61234
    as_user = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    for check in ["unshare", "-m", "true"], [*as_user, sys.executable, "-c", "import master"]:
        if not shutil.which(check[0]) or subprocess.run(check, cwd=ROOT).returncode:
            pytest.skip(f"cannot run {check}")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        home, roots_home, accounts = (Path(folder, name) for name in ("pi", "root", "passwd"))
        copy = home / "my node-1"
        shutil.copytree(ROOT / "node", copy, ignore=shutil.ignore_patterns("__pycache__"))
        for path in [home, *home.rglob("*")]:
            os.chown(path, user, user)
        accounts.write_text(f"root:x:0:0::{roots_home}:\npi:x:{user}:{user}::{home}:\n")
        # The user exists only in this mount namespace.
        mount = f'mount --bind {accounts} /etc/passwd && exec "$@"'
        unset = {"CLSPAN_KEY": "", "XDG_CACHE_HOME": "", "PYTHONDONTWRITEBYTECODE": ""}
        sudo = {"SUDO_UID": str(user), "HOME": str(home if keeps_home else roots_home)}
        service = start_service(
            prefix=["unshare", "-m", "sh", "-c", mount, "sh"],
            environment={**unset, **sudo},
            script=copy / "service.py",
        )
        with Master(as_user, {**unset, "HOME": str(home)}) as master:
            assert master.connect(repr([service.address]))
            assert master("doubled(cluster)")
        assert service.stop() == 0
        assert (home / ".config/clspan/cluster.pem").stat().st_mode & 0o777 == 0o600
        assert [path for path in home.rglob("*") if path.stat().st_uid != user] == []
