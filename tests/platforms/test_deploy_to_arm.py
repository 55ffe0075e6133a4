"""`clspan deploy` to an emulated 64-bit ARM host, with real sshd, sudo, apt, pip and systemd."""

import json
import subprocess
import sys

import numpy as np
import pytest
from arm_host import arm_host
from services import ROOT

from master import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

# The emulated systemd cannot give a service its own mounts. test_deploy_host.py runs with them.
WITHOUT_MOUNT_NAMESPACE = """
mkdir -p /etc/systemd/system/clspan.service.d
cat > /etc/systemd/system/clspan.service.d/emulated.conf <<END
[Service]
PrivateTmp=no
ProtectControlGroups=no
ProtectHome=no
ProtectKernelLogs=no
ProtectKernelModules=no
ProtectKernelTunables=no
ProtectProc=default
ProtectSystem=no
END
"""


def deploy(host, *arguments):
    command = [sys.executable, "-m", "master.cli", "deploy", "--json"]
    result = subprocess.run(
        [*command, "-F", host.config, "-i", host.identity, *arguments, "board"],
        cwd=ROOT,
        stdout=subprocess.PIPE,
    )
    [outcome] = json.loads(result.stdout)
    assert outcome["ok"] and not result.returncode, result.stdout.decode()
    return outcome


def test_installing_computing_and_removing(tmp_path):
    with arm_host(tmp_path) as host:
        assert host.run(". /etc/os-release; echo $ID $VERSION_ID; uname -m") == "debian 13\naarch64"
        host.run(WITHOUT_MOUNT_NAMESPACE)
        outcome = deploy(host)
        assert (outcome["status"], outcome["checked"]) == ("installed", "from here"), outcome
        assert host.run("stat -c %U /proc/$(systemctl show -P MainPID clspan)") == "clspan"

        source = "kernel void f(global int *x) { x[get_global_id(0)] += __aarch64__; }"
        with Cluster([f"127.0.0.1:{host.node_port}"]) as cluster:
            x = np.arange(64, dtype=np.int32)
            cluster.program(source).f(x.shape, None, x)
        np.testing.assert_array_equal(x, np.arange(64) + 1)

        assert deploy(host, "--remove")["status"] == "removed"
        assert not host.run("find /opt /etc /var/cache -maxdepth 4 -name 'clspan*'")
