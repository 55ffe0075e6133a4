"""Masters in processes of their own, and imaginary machines on a private network."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor

import psutil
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

# Holds a machine's namespaces until its input closes, as it does however its maker ends.
# Then it switches the machine off, by ending the processes that were started in it.
_HOLDER = """
ip link set lo up && mount -t sysfs none /sys && hostname raspberrypi && echo ready || exit
read -r _
for process in /proc/[0-9]*; do
    pid=${process#/proc/}
    [ $pid != $$ ] && [ $process/ns/net -ef /proc/$$/ns/net ] && kill -KILL $pid 2>/dev/null
done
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


class NotAllowed(unittest.SkipTest):
    """This machine cannot make namespaces, or shape links. It skips a test."""


class Machine:
    """Namespaces with their own network adapters and host name, and no way out."""

    def __init__(self, stack, parent=None):
        self._stack = stack
        is_root = os.geteuid() == 0
        outer = parent.prefix if parent else []
        flags = "-nmu" if parent or is_root else "-rnmu"
        holder = subprocess.Popen(
            [*outer, "unshare", flags, "sh", "-c", _HOLDER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # it must outlast a Ctrl-C
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            raise OSError("unshare failed")
        self.pid = holder.pid
        self.port = f"port{self.pid}"  # the switch's end of its cable
        user = [] if is_root else ["-U", "--preserve-credentials"]
        self.prefix = ["nsenter", "-t", str(holder.pid), *user, "-n", "-m", "-u"]

    def ip(self, *commands, tool="ip"):
        script = "\n".join(commands) + "\n"
        subprocess.run([*self.prefix, tool, "-batch", "-"], input=script, text=True, check=True)

    def call(self, function):
        """Calls it in a thread that is on this machine's network, as are the threads it starts."""

        def inside():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    reason = os.strerror(ctypes.get_errno())
                    raise NotAllowed(f"cannot enter a namespace ({reason}); use `unshare -r`")
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def service(self, *options, **environment):
        environment = {"CLSPAN_INTERFACES": "", **environment}
        prefix = [*self.prefix, "setsid"]  # another machine does not feel this terminal's Ctrl-C
        service = Service("--threads", 1, *options, environment=environment, prefix=prefix)
        return self._stack.enter_context(service)

    def master(self, **environment):
        return self._stack.enter_context(
            Master(self.prefix, {"CLSPAN_INTERFACES": "", **environment})
        )


class Lan(contextlib.ExitStack):
    """A switch. Skips the test where namespaces are not allowed."""

    SWITCH_ADDRESS = "02:00:00:00:00:ff"  # it has no IP address, so it swallows what is sent to it

    def __init__(self):
        super().__init__()
        try:
            self.switch = Machine(self)
            self.switch.ip(
                f"link add name hub address {self.SWITCH_ADDRESS} type bridge mcast_snooping 0",
                "link set dev hub up",
            )
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            raise NotAllowed(f"cannot make a private network: {error}") from None

    def machine(self, *addresses):
        machine = Machine(self, self.switch)
        self.switch.ip(
            f"link add name {machine.port} type veth peer name eth0 netns {machine.pid}",
            f"link set dev {machine.port} master hub up",
        )
        machine.ip(
            *(f"address add {each} dev eth0{' nodad' * (':' in each)}" for each in addresses),
            "link set dev eth0 up",
        )
        return machine

    def shape(self, machine, bits_per_second):
        """Limits its link both ways, with a burst of 2 ms and a queue of 20."""
        burst = max(int(bits_per_second / 8 * 0.002), 4096)
        limit = f"root tbf rate {bits_per_second:.0f}bit burst {burst} latency 20ms"
        try:
            machine.ip(f"qdisc replace dev eth0 {limit}", tool="tc")
            self.switch.ip(f"qdisc replace dev {machine.port} {limit}", tool="tc")
        except subprocess.CalledProcessError:
            raise NotAllowed("cannot shape a link: it takes tc, and the kernel's sch_tbf") from None
