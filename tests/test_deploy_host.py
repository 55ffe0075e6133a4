"""`clspan deploy`, from a wheel, to a host with real sshd, sudo, apt, pip and systemd.

The tests follow one host from installation to removal, in order.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import faulty_pocl
import numpy as np
import pytest
from history import FIRST_RELEASE, checkout
from hosts import Host, cgroup_root, free_port, is_listening
from services import ROOT, wait_until

from master import AuthError, Cluster, NoNodesError
from node import wire
from node.keys import ClusterKey

pytestmark = [pytest.mark.systems, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if os.geteuid() or not cgroup_root() or not os.path.exists("/lib/systemd/systemd"):
        pytest.skip("a throwaway host needs root, systemd and cgroup2")
    with Host(tmp_path_factory.mktemp("host")) as host:
        yield host


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The unpacked wheel, beside which the key lies."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in "master", "node", "kernels", "driver":
        shutil.copytree(ROOT / name, source / name)
    for name in "setup.cfg", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "."], cwd=source, check=True
    )
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    return site


@pytest.fixture(scope="module")
def deploy(host, site):
    def deploy(*arguments, source=site):
        command = [sys.executable, "-m", "master.cli", "deploy", "--json"]
        result = subprocess.run(
            [*command, "-F", host.config, "-i", host.identity, *arguments],
            cwd=source,
            env={**os.environ, "CLSPAN_KEY": str(site / "cluster.pem")},
            stdout=subprocess.PIPE,
        )
        outcomes = json.loads(result.stdout)
        assert result.returncode == (0 if all(each["ok"] for each in outcomes) else 1)
        return outcomes

    return deploy


@contextlib.contextmanager
def edited(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))
    yield
    file.write_text(text)


def computes(host, key):
    with Cluster([f"127.0.0.1:{host.node_port}"], key=key) as cluster:
        x = np.zeros(4, np.int32)
        cluster.program("kernel void f(global int *x) { x[get_global_id(0)] = 7; }").f(
            (4,), None, x
        )
        return (x == 7).all()


def test_a_first_release_that_does_not_start_leaves_no_node(host, site, deploy):
    with edited(site / "node/service.py", " serve(options, wakeup)", " sys.exit('broken')"):
        [outcome] = deploy("board")
    assert "broken" in outcome["error"] and "put" not in outcome["error"]
    assert not host.run("find /etc/systemd/system /opt -maxdepth 2 -path '*clspan*' ! -type d")
    assert host.run("ls /etc/clspan; ls /opt/clspan-releases") == "environment"


def test_failing_hosts_do_not_stop_the_rest(host, deploy):
    good, *bad = deploy("board", "guest@board", "stranger@board", f"127.0.0.1:{free_port()}")
    assert (good["status"], good["checked"]) == ("installed", "from here"), good
    for outcome, fix in zip(bad, ["NOPASSWD", "ssh-copy-id", "Connection refused"]):
        assert fix in outcome["error"]
    assert host.run("stat -c '%U %G %a' /etc/clspan/cluster.pem") == "root clspan 640"
    assert host.run("systemctl is-enabled clspan") == "enabled"
    assert host.run("stat -c %U /proc/$(systemctl show -P MainPID clspan)") == "clspan"


def test_a_failed_download_leaves_the_node_running(host, site, deploy):
    state = "systemctl show -P MainPID clspan; ls /opt/clspan-releases"
    before = host.run(state)
    with edited(site / "node/requirements.txt", "ifaddr", "--no-index\nifaddr"):
        [outcome] = deploy("board")
    assert "pip failed" in outcome["error"]
    assert host.run(state) == before


def test_a_release_that_does_not_start_is_taken_back(host, site, deploy):
    before = host.run("readlink /opt/clspan")
    with edited(site / "node/service.py", " serve(options, wakeup)", " sys.exit('broken')"):
        [outcome] = deploy("board")
    assert "broken" in outcome["error"] and "put back" in outcome["error"]
    assert host.run("ls -d /opt/clspan-releases/*") == before
    assert computes(host, site / "cluster.pem")


def test_upgrading(host, site, deploy):
    (site / "node/added.py").touch()
    [outcome] = deploy("board")
    assert (outcome["status"], outcome["ok"]) == ("upgraded", True), outcome
    host.run("/opt/clspan/bin/python -c 'import node.added'")


def test_replacing_the_key_while_a_host_is_down(host, site, deploy):
    key, down = site / "cluster.pem", f"127.0.0.1:{free_port()}"
    old = key.read_text()
    good, bad = deploy("--replace-key", "board", down)
    assert (good["status"], good["checked"]) == ("key replaced", "from here"), good
    assert f"clspan deploy {down}" in bad["notes"][0]
    [kept] = site.glob("cluster.pem.*")
    assert kept.read_text() == old != key.read_text()
    assert kept.stat().st_mode & 0o777 == key.stat().st_mode & 0o777 == 0o600
    with pytest.raises(AuthError):
        computes(host, kept)

    # As a host that missed the replacement and has come back.
    host.run("cd /etc/clspan; cat cluster.pem.old > cluster.pem; systemctl restart clspan")
    assert computes(host, kept)
    [outcome] = deploy("board")
    assert (outcome["status"], outcome["checked"]) == ("restarted", "from here"), outcome


def test_an_interrupted_replacement_goes_on_with_its_key(host, site, deploy):
    key, new = site / "cluster.pem", ClusterKey(site / "cluster.pem.new").path
    text = new.read_text()
    host.run(f"cat > /etc/clspan/cluster.pem <<END\n{text}END\nsystemctl restart clspan")
    [outcome] = deploy("--replace-key", "board")
    assert (outcome["status"], outcome["ok"]) == ("key replaced", True), outcome
    assert key.read_text() == text and not new.exists() and computes(host, key)


def test_a_broken_device_does_not_keep_the_old_key_alive(host, site, deploy):
    key, test = site / "cluster.pem", "/opt/clspan/lib/python*/site-packages/node/selftest.py"
    old = shutil.copy(key, site / "before")
    host.run(f"sed -i 's/= i . i;/= -1;/' {test}")
    [outcome] = deploy("--replace-key", "board")
    host.run(f"sed -i 's/= -1;/= i * i;/' {test}")
    assert outcome["status"] == "key replaced" and "answer was wrong" in outcome["notes"][-1]
    assert computes(host, key)
    with pytest.raises(AuthError):
        computes(host, old)


def test_another_clusters_node_is_not_taken_over(host, site, deploy):
    key, aside = site / "cluster.pem", site / "aside"
    key.rename(aside)
    try:
        [outcome] = deploy("board")
    finally:
        aside.replace(key)
    assert "another cluster's key" in outcome["error"] and computes(host, key)


def test_the_self_test_takes_the_services_path_as_its_user(host, deploy):
    worker = "/opt/clspan/lib/python*/site-packages/node/worker.py"
    unit = "/etc/systemd/system/clspan.service.d"
    fault = 'import getpass, os, sys; sys.exit(f"{getpass.getuser()} {os.getuid()} cannot build")'
    before = host.run(f"""
        cp {worker} /tmp/worker.py; echo '{fault}' | tee -a {worker} > /dev/null
        mkdir -p {unit}; printf '[Service]\\nUser=guest\\n' > {unit}/user.conf
        systemctl show -P MainPID clspan
    """)
    [outcome] = deploy("board")
    host.run(f"cp /tmp/worker.py {worker}; rm {unit}/user.conf")
    assert f"guest {host.run('id -u guest')} cannot build" in outcome["error"], outcome
    assert host.run("systemctl show -P MainPID clspan") == before


def test_a_faulty_pocl_is_replaced_by_the_distributions(host, site, deploy):
    if not (faulty_pocl.pips_library() and faulty_pocl.has_feature("avx2")):
        pytest.skip("it needs pip's PoCL, and AVX2")
    library = "/opt/clspan/lib/python*/site-packages/pyopencl/.libs/libpocl*.so"
    script = Path(faulty_pocl.__file__).read_text()
    host.run(f"python3 - {library} goldmont <<'END'\n{script}END\n")
    host.run("dpkg --purge pocl-opencl-icd")
    [outcome] = deploy("board")
    assert (outcome["ok"], outcome["notes"]) == (True, []), outcome
    with Cluster([f"127.0.0.1:{host.node_port}"], key=site / "cluster.pem") as cluster:
        x = np.arange(64, dtype=np.float32)
        source = "kernel void f(global float *x) { vstore16(vload16(1, x) * 2, 0, x); }"
        cluster.program(source).f((1,), None, x)
        assert len(cluster.devices) == 1 and x[:16].tolist() == list(range(32, 64, 2))


def test_a_gpu_instance_behind_a_firewall(host, deploy):
    """An empty library stands in for NVIDIA's, and another listening address for the firewall."""
    host.run(
        "gcc -shared -x c /dev/null -o /usr/lib/libnvidia-opencl.so.1; ldconfig\n"
        "sed -i s/127.0.0.1/127.0.0.2/ /etc/clspan/environment"
    )
    [outcome] = deploy("board")
    assert (outcome["ok"], outcome["checked"]) == (True, "on the host"), outcome
    assert f"Open TCP port {host.node_port}" in outcome["notes"][0]
    assert host.run("cat /etc/OpenCL/vendors/nvidia.icd") == "libnvidia-opencl.so.1"


def test_removing(host, deploy):
    assert deploy("--remove", "board")[0]["status"] == "removed"
    assert not host.run("find /opt /etc /var/cache -maxdepth 4 -name 'clspan*'")
    assert not host.run("getent passwd clspan || true")
    assert deploy("--remove", "board")[0]["status"] == "absent"


def test_a_node_of_the_first_release_is_upgraded_with_its_key_and_settings(host, site, deploy):
    def assert_is_of_the_first_release():
        with pytest.raises(NoNodesError, match=f"protocol 3 and this master {wire.PROTOCOL}"):
            computes(host, key)

    key, unit = site / "cluster.pem", "/etc/systemd/system/clspan.service.d"
    options = f"--port {host.node_port} --threads 1 --name kitchen --memory 512M"
    host.run(f"""
        mkdir -p /etc/clspan {unit}
        printf 'CLSPAN_INTERFACES=127.0.0.1\\nCLSPAN_OPTIONS={options}\\n' > /etc/clspan/environment
        printf '[Service]\\nNice=7\\n' > {unit}/nice.conf
    """)
    with checkout(FIRST_RELEASE) as release:
        [outcome] = deploy("board", source=release)
    assert (outcome["status"], outcome["checked"]) == ("installed", "from here"), outcome
    assert_is_of_the_first_release()

    [outcome] = deploy("--replace-key", "board")
    assert (outcome["status"], outcome["ok"]) == ("key replaced", True), outcome
    assert "upgrades the node" in outcome["notes"][-1] and "firewall" not in outcome["notes"][-1]

    settings = f"cd /etc/clspan; stat -c '%n %U %G %a' *; sha256sum * {unit}/nice.conf"
    before, pem = host.run(settings), key.read_text()
    with edited(site / "node/service.py", " serve(options, wakeup)", " sys.exit('broken')"):
        [outcome] = deploy("board")
    assert "put back" in outcome["error"]
    wait_until(lambda: is_listening(host.node_port))
    assert_is_of_the_first_release()

    [outcome] = deploy("board")
    assert (outcome["status"], outcome["checked"]) == ("upgraded", "from here"), outcome
    assert host.run(settings) == before and key.read_text() == pem
    assert host.run("systemctl show -P Nice clspan; ls /opt/clspan-releases | wc -l") == "7\n1"
    assert computes(host, key)
    with Cluster([f"127.0.0.1:{host.node_port}"], key=key) as cluster:
        assert [(node.name, node.memory) for node in cluster.nodes] == [("kitchen", 512 << 20)]
