"""Masters in processes of their own, and imaginary machines on a private network."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest
from services import ROOT, Service

# Every request is a line of Python. The reply holds its value or error, and its warnings.
_MASTER = """
import json, sys, warnings
exec(sys.argv[1])
import numpy as np
from master import Cluster

def names(cluster):
    return [node.name for node in cluster.nodes]

def doubled(cluster):
    x = np.arange(64, dtype=np.int32)
    cluster.program("kernel void f(global int *x) { x[get_global_id(0)] *= 2; }").f((64,), (8,), x)
    return x.tolist() == list(range(0, 128, 2))

for line in sys.stdin:
    reply = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            reply["value"] = eval(line)
        except Exception as error:
            reply["error"] = f"{type(error).__name__}: {error}"
    reply["warnings"] = "".join(str(each.message) for each in caught)
    print(json.dumps(reply, default=repr), flush=True)
"""

ENDLESS = "kernel void f(volatile global int *x) { while (x[0] == 0) x[1] += 1; }"


class Master:
    """Evaluates expressions in another process. `warnings` holds those of the latest."""

    def __init__(self, prefix=(), environment=None, before=""):
        self.process = subprocess.Popen(
            [*prefix, sys.executable, "-c", _MASTER, before],
            env={**os.environ, "PYTHONPATH": str(ROOT), **(environment or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, expression):
        print(expression, file=self.process.stdin, flush=True)

    def _ask(self, expression):
        self.send(expression)
        reply = json.loads(self.process.stdout.readline())
        self.warnings = reply["warnings"]
        return reply

    def __call__(self, expression):
        reply = self._ask(expression)
        assert "error" not in reply, reply["error"]
        return reply["value"]

    def error(self, expression):
        return self._ask(expression).get("error", "")

    def connect(self, arguments=""):
        """Makes `cluster`, and returns its nodes' names."""
        return self(f"names(cluster := Cluster({arguments}))")

    @property
    def names(self):
        return self("names(cluster)")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()


def has_ended(process):
    """An orphan stays a zombie where process 1 reaps nothing, as in many containers."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Machine:
    """Namespaces with their own network adapters and host name, and no way out."""

    def __init__(self, stack, parent=None):
        self._stack = stack
        is_root = os.geteuid() == 0
        outer = parent.prefix if parent else []
        flags = "-nmu" if parent or is_root else "-rnmu"
        setup = "ip link set lo up && mount -t sysfs none /sys && hostname raspberrypi"
        holder = subprocess.Popen(
            [*outer, "unshare", flags, "sh", "-c", f"{setup} && echo ready && exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            raise OSError("unshare failed")
        self.pid = holder.pid
        user = [] if is_root else ["-U", "--preserve-credentials"]
        self.prefix = ["nsenter", "-t", str(holder.pid), *user, "-n", "-m", "-u"]

    def ip(self, *commands):
        script = "\n".join(commands) + "\n"
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input=script, text=True, check=True)

    def service(self, *options, **environment):
        environment = {"CLSPAN_INTERFACES": "", **environment}
        service = Service("--threads", 1, *options, environment=environment, prefix=self.prefix)
        return self._stack.enter_context(service)

    def master(self, **environment):
        return self._stack.enter_context(
            Master(self.prefix, {"CLSPAN_INTERFACES": "", **environment})
        )


class Lan(contextlib.ExitStack):
    """A switch. Skips the test where namespaces are not allowed."""

    def __init__(self):
        super().__init__()
        try:
            self._switch = Machine(self)
            self._switch.ip("link add name hub type bridge mcast_snooping 0", "link set dev hub up")
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            pytest.skip(f"cannot make a private network: {error}")

    def machine(self, *addresses):
        machine = Machine(self, self._switch)
        port = f"port{machine.pid}"
        self._switch.ip(
            f"link add name {port} type veth peer name eth0 netns {machine.pid}",
            f"link set dev {port} master hub up",
        )
        machine.ip(
            *(f"address add {each} dev eth0{' nodad' * (':' in each)}" for each in addresses),
            "link set dev eth0 up",
        )
        return machine
