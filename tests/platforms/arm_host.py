"""A throwaway 64-bit ARM Debian host: tests/hosts.py's, with every program of it emulated."""

import contextlib
import os
import subprocess
from pathlib import Path

from hosts import Host, cgroup_root
from installs import MIRROR, SUITE, SetupError, cached, run
from pythons import register_emulator

# What a fresh Raspberry Pi OS Lite has, of what deploy needs. It installs the rest.
_PACKAGES = "ca-certificates,dbus,openssh-server,python3,sudo,systemd"


@contextlib.contextmanager
def emulating_namespace():
    """Yields a command prefix that enters a user namespace in which aarch64 programs run.

    Every user is the same there as here, since apt, sshd and the service each have their own.
    """
    register = f"{register_emulator('arm64')}echo; read _"
    wait_for_ids = 'echo; read _; exec unshare --mount sh -ec "$0"'
    with subprocess.Popen(
        ["unshare", "--user", "sh", "-c", wait_for_ids, register],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as holder:
        holder.stdout.readline()
        for name in "uid_map", "gid_map":
            Path(f"/proc/{holder.pid}/{name}").write_text("0 0 65536")
        holder.stdin.write(b"\n")
        if not holder.stdout.readline():
            raise SetupError("the emulator could not be registered")
        yield ["nsenter", "--user", f"--target={holder.pid}"]


@contextlib.contextmanager
def arm_host(folder):
    if os.geteuid() or not cgroup_root():
        raise SetupError("a throwaway host needs root and cgroup2: sudo make test-platforms-slow")
    with emulating_namespace() as enter:

        def install(tree):
            run(
                *(*enter, "unshare", "--mount", "mmdebstrap", "--mode=root", "--skip=check/qemu"),
                *("--variant=apt", "--arch=arm64", f"--include={_PACKAGES}", SUITE, tree, MIRROR),
            )

        base = cached("arm64-host", (SUITE, _PACKAGES), install)
        with Host(folder, base=base, prefix=enter) as host:
            yield host
