"""Which cipher connections use, and what a Python without TLS 1.3 is told."""

import contextlib
import errno
import json
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from commands import clspan, report
from cryptography.hazmat.primitives import serialization
from services import ROOT, wait_until

from master import AuthError, Cluster
from master.net.addresses import Address
from master.net.dial import dial
from master.net.routes import find_route
from node import keys, tls
from node.keys import ClusterKey, KeyFileError

AES, CHACHA20 = "TLS_AES_256_GCM_SHA384", tls.CHACHA20
SUITES = {b"\x13\x02": AES, b"\x13\x03": CHACHA20}
PI_4 = "Features\t: fp asimd evtstrm crc32 cpuid\n"
PI_4_32_BIT = "Features\t: half thumb fastmult vfp edsp neon vfpv3 tls vfpv4 idiva lpae crc32\n"
PI_5 = "Features\t: fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid\n"

needs_aes = pytest.mark.skipif(not tls.has_aes(), reason="this processor has no AES")


@pytest.fixture
def pretend_cpu(tmp_path, monkeypatch):
    def pretend(text):
        (path := tmp_path / "cpuinfo").write_text(text)
        monkeypatch.setattr(tls, "_CPU_INFO", path)
        tls.has_aes.cache_clear()

    yield pretend
    tls.has_aes.cache_clear()


@pytest.fixture
def without_aes(tmp_path):
    """The prefix for a command whose /proc/cpuinfo lists no AES."""
    path = tmp_path / "no-aes"
    path.write_text(re.sub(r" aes\b", "", Path("/proc/cpuinfo").read_text()))
    prefix = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" /proc/cpuinfo && exec "$@"', path]
    if subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("mount namespaces are not allowed")
    return prefix


def openssl_conf(folder, setting):
    (path := folder / "openssl.cnf").write_text(
        f"openssl_conf = a\n[a]\nssl_conf = b\n[b]\nsystem_default = c\n[c]\n{setting}\n"
    )
    return str(path)


def negotiated(client, server):
    ours, theirs = socket.socketpair()
    with server.wrap_socket(theirs, server_side=True, do_handshake_on_connect=False) as far:
        (thread := threading.Thread(target=far.do_handshake)).start()
        with client.wrap_socket(ours) as near:
            thread.join()
            return near.cipher()[0]


class Tap:
    """Relays connections to a node, and notes the suite in each ServerHello, which is plain."""

    def __init__(self, port):
        self.suites = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self, port):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", port))
                for ends in (client, server, False), (server, client, True):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, target, is_from_server):
        with contextlib.suppress(OSError), source:
            if is_from_server:
                hello = source.recv(80, socket.MSG_PEEK | socket.MSG_WAITALL)
                start = 44 + hello[43]  # after the headers, the random and the session id
                self.suites.append(SUITES[hello[start : start + 2]])
            while piece := source.recv(1 << 16):
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)


@pytest.mark.parametrize(
    ("client_cpu", "server_cpu", "suite"),
    [
        (PI_5, "flags\t\t: fpu sse2 aes avx\nvmx flags\t: vnmi\n", AES),
        (PI_5, "isa\t: unknown to us\n", AES),
        (PI_5, PI_4, CHACHA20),
        (PI_4_32_BIT, PI_5, CHACHA20),
        (PI_4, PI_4, CHACHA20),
        (PI_5, "flags\t\t: fpu sse2 ssse3\n", CHACHA20),
    ],
)
def test_either_end_without_aes_gets_chacha20(pretend_cpu, client_cpu, server_cpu, suite):
    pretend_cpu(client_cpu)
    client = ClusterKey().client
    assert tls.slow_cipher_warning() is None
    pretend_cpu(server_cpu)
    assert negotiated(client, ClusterKey().server) == suite


def test_other_contexts_of_the_process_are_left_alone(pretend_cpu):
    before = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).get_ciphers()
    pretend_cpu(PI_4)
    ClusterKey()
    assert ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).get_ciphers() == before


def test_a_python_that_hides_openssl_works_and_warns(pretend_cpu, monkeypatch):
    pretend_cpu(PI_4)
    monkeypatch.setattr(tls._ssl, "__file__", "absent.so", raising=False)
    assert negotiated(ClusterKey().client, ClusterKey().server) == AES
    assert "Ciphersuites" in tls.slow_cipher_warning()


@needs_aes
@pytest.mark.slow
def test_every_connection_of_a_node_without_aes(start_service, without_aes):
    services = {
        "pi": start_service("--name", "pi", prefix=without_aes),
        "a": start_service("--name", "a"),
        "b": start_service("--name", "b"),
    }
    with contextlib.ExitStack() as stack:
        taps = {name: Tap(each.port) for name, each in services.items()}
        for tap in taps.values():
            stack.callback(tap.close)
        addresses = [tap.address for tap in taps.values()]
        cluster = stack.enter_context(Cluster(addresses, min_nodes=3))
        used = {name: set(tap.suites) for name, tap in taps.items()}
        assert used == {"pi": {CHACHA20}, "a": {AES}, "b": {AES}}
        links = {device.link.name: device.link for device in cluster._context.fleet.devices}

        def route_suite(sender, receiver):
            taps[receiver].suites.clear()
            call = cluster._context.engine.call
            wait_until(lambda: call(lambda _: find_route(links[sender], links[receiver])))
            return taps[receiver].suites

        assert route_suite("pi", "a") == route_suite("b", "pi") == [CHACHA20]
        assert route_suite("a", "b") == [AES]
    _, listing = report("nodes", "--no-speed", services["pi"].address, services["a"].address)
    assert {each["name"]: each["cipher"] for each in listing["nodes"]} == {"pi": CHACHA20, "a": AES}
    _, listing = report("nodes", "--no-speed", services["a"].address, prefix=without_aes)
    assert listing["nodes"][0]["cipher"] == CHACHA20


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suites", "expected"),
    [(f"TLS_AES_128_GCM_SHA256:{CHACHA20}", CHACHA20), (f"TLS_AES_128_GCM_SHA256:{AES}", None)],
)
def test_the_systems_configuration_holds(start_service, without_aes, tmp_path, suites, expected):
    """It is started as the systemd unit starts it."""
    conf = openssl_conf(tmp_path, f"Ciphersuites = {suites}")
    environment = {"OPENSSL_CONF": conf, "PYTHONPATH": str(ROOT)}
    service = start_service(script="-mnode.service", prefix=without_aes, environment=environment)
    _, listing = report("nodes", "--no-speed", service.address)
    assert listing["nodes"][0]["cipher"] == (expected or "TLS_AES_128_GCM_SHA256")
    assert ("will be slow" in service.log) == (not expected)


@pytest.mark.slow
def test_a_hosted_node_without_aes(without_aes, tmp_path, key_file):
    request = key_file.read_text(), str(tmp_path / "record"), os.getpid(), "worker"
    code = (
        "import json, sys; from node.hosted import Request, ensure\n"
        "print(json.dumps(ensure(Request(*json.load(sys.stdin)))))"
    )
    command = [*without_aes, sys.executable, "-c", code]
    place = json.loads(subprocess.check_output(command, input=json.dumps(request).encode()))
    session = dial([Address("127.0.0.1", place["port"])], ClusterKey())
    with session.control, contextlib.closing(session.pipe):
        assert session.control.cipher()[0] == CHACHA20


def test_a_cluster_without_tls_1_3(monkeypatch, tmp_path):
    monkeypatch.setattr(ssl, "HAS_TLSv1_3", False)
    with pytest.raises(AuthError, match=r"has no TLS 1\.3.*python\.org") as caught:
        Cluster(["127.0.0.1:1"], key=tmp_path / "cluster.pem")
    assert "cluster.pem" not in str(caught.value) and not os.listdir(tmp_path)


@pytest.mark.slow
def test_local_nodes_need_no_tls(monkeypatch):
    monkeypatch.setattr(ssl, "HAS_TLSv1_3", False)
    with Cluster.local() as cluster:
        assert cluster.array(np.arange(3)).get().tolist() == [0, 1, 2]


@pytest.fixture
def apples_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import ssl\nssl.HAS_TLSv1_3, ssl.OPENSSL_VERSION = False, 'LibreSSL 2.8.3'\n"
    )
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "CLSPAN_NODES": "127.0.0.1:1"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["key", "nodes", "bench", "doctor", "deploy 127.0.0.1:1"])
def test_commands_without_tls_1_3(apples_python, command):
    ClusterKey()
    done = clspan(*command.split(), **apples_python)
    said = done.stdout + done.stderr
    assert done.returncode == 1 and said.count("has no TLS 1.3") == 1 and "LibreSSL 2.8.3" in said
    assert "cluster.pem" not in said


@pytest.mark.slow
def test_the_service_without_tls_1_3(start_service, apples_python, tmp_path):
    capped = {"OPENSSL_CONF": openssl_conf(tmp_path, "MaxProtocol = TLSv1.2")}
    for environment, cause in (apples_python, "has no TLS 1.3"), (capped, "turns it off"):
        service = start_service(environment=environment)
        assert service.process.wait() == 1
        assert cause in service.log and len(service.log.splitlines()) == 1


@pytest.mark.parametrize("number", [errno.EACCES, errno.EMFILE, errno.EIO])
def test_a_key_that_cannot_be_read_is_not_called_damaged(monkeypatch, number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "read_bytes", fail)
    with pytest.raises(KeyFileError, match=f"cannot read.*{os.strerror(number)}") as caught:
        ClusterKey()
    assert "again" not in str(caught.value)


def test_other_troubles_with_the_key_are_named(tmp_path, monkeypatch):
    with pytest.raises(KeyFileError, match="not its folder"):
        ClusterKey(tmp_path)
    with pytest.raises(KeyFileError, match="home folder"):
        ClusterKey("~no-such-user/cluster.pem")

    pem = keys.generate_pem()
    locked = serialization.load_pem_private_key(pem, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"secret"),
    )
    (tmp_path / "locked.pem").write_bytes(locked + pem[pem.index(b"-----BEGIN CERT") :])
    with pytest.raises(KeyFileError, match="protected by a password"):
        ClusterKey(tmp_path / "locked.pem")

    new_context = tls.new_context

    def strict_context(side):
        (context := new_context(side)).set_ciphers("DEFAULT:@SECLEVEL=5")
        return context

    monkeypatch.setattr(tls, "new_context", strict_context)
    with pytest.raises(KeyFileError, match="security level"):
        ClusterKey()

    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(KeyFileError, match="Install the package `cryptography`"):
        ClusterKey(tmp_path / "new.pem")
