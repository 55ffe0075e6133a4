"""A throwaway Debian host: real systemd and sshd, in namespaces over a copy-on-write root.

It shares this machine's network, so that apt and pip work, and listens only on loopback. Its files
are this machine's, or those of the tree that CLSPAN_TEST_ROOT names, such as debootstrap makes.
"""

import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import psutil
from services import wait_until

_BOOT = r"""
set -eu
folder=$1 base=$2 port=$3 node_port=$4
mkdir "$folder/layers"
mount -t tmpfs tmpfs "$folder/layers"
cd "$folder/layers"
mkdir upper work root
mount -t overlay overlay -o "lowerdir=$base,upperdir=upper,workdir=work,userxattr" root
cd root
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
# A user namespace may neither mount sysfs nor make device files.
mount -t sysfs -o ro sysfs sys 2>/dev/null ||
    { mount --rbind /sys sys && mount -o remount,bind,ro sys; }
mount -t cgroup2 cgroup2 sys/fs/cgroup
for each in dev run tmp; do mount -t tmpfs -o mode=755 tmpfs $each; done
chmod 1777 tmp
for each in null zero full random urandom tty; do
    cp -a /dev/$each dev/ 2>/dev/null || { touch dev/$each && mount --bind /dev/$each dev/$each; }
done
ln -s /proc/self/fd dev/fd
for each in resolv.conf hosts pip.conf ssl/certs/ca-certificates.crt; do
    if [ -f /etc/$each ]; then rm -f etc/$each; cp -L /etc/$each etc/$each; fi
done
mkdir -p etc/test etc/clspan etc/sudoers.d run/sshd
cp "$folder"/id.pub "$folder"/host etc/test/
mkdir .old
pivot_root . .old
umount -l /.old

# Packages must not start their daemons, which would listen on every address.
printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
if ! [ -x /usr/sbin/sshd ] || ! [ -x /usr/bin/sudo ]; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends \
        openssh-server sudo
fi
for user in pi guest; do useradd -m -p '*' $user; done
echo 'pi ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/pi
chmod 644 /etc/test/id.pub
cat > /etc/clspan/environment <<END
CLSPAN_INTERFACES=127.0.0.1
CLSPAN_OPTIONS=--port $node_port --threads 1
END
cat > /etc/test/sshd_config <<END
ListenAddress 127.0.0.1:$port
HostKey /etc/test/host
AuthorizedKeysFile /etc/test/id.pub
StrictModes no
END
# Nothing of a normal boot runs: it would configure the kernel and network that are shared.
rm -rf /etc/systemd/system/* /lib/systemd/system/*.wants /lib/systemd/system-generators
cat > /etc/systemd/system/test.service <<END
[Unit]
Wants=systemd-journald.service
[Service]
ExecStart=/usr/sbin/sshd -D -f /etc/test/sshd_config
END
exec env -i container=other /lib/systemd/systemd --unit=test.service
"""


def free_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def cgroup_root():
    mounts = psutil.disk_partitions(all=True)
    return next((Path(each.mountpoint) for each in mounts if each.fstype == "cgroup2"), None)


class Host:
    """`pi` may use sudo and `guest` may not. The SSH configuration calls it `board`.

    `prefix` is a command that the host is started under, in which the programs of `base` can run.
    """

    def __init__(self, folder, base=None, prefix=()):
        self.port, self.node_port = free_port(), free_port()
        self.identity, self.config = folder / "id", folder / "config"
        self._log = folder / "log"
        for name in "id", "host":
            subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / name])
        (folder / "known").write_text(f"board {(folder / 'host.pub').read_text()}")
        self.config.write_text(
            f"Host board\n HostName 127.0.0.1\n Port {self.port}\n User pi\n"
            f"Host *\n HostKeyAlias board\n UserKnownHostsFile {folder}/known\n"
            " IdentityAgent none\n IdentityFile none\n"
        )
        self._cgroup = cgroup_root() / f"clspan-test-{self.port}"
        self._cgroup.mkdir()
        join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self._cgroup]
        unshare = ["unshare", "--mount", "--pid", "--ipc", "--uts", "--cgroup", "--kill-child"]
        base = base or os.environ.get("CLSPAN_TEST_ROOT", "/")
        boot = ["sh", "-c", _BOOT, "boot", folder, base, self.port, self.node_port]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, [*join, *prefix, *unshare, *boot])),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        try:
            wait_until(self._is_up, 600)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        wait_until(lambda: "populated 0" in (self._cgroup / "cgroup.events").read_text())
        for folder, _, _ in os.walk(self._cgroup, topdown=False):
            os.rmdir(folder)

    def run(self, script):
        """Runs it as root."""
        ssh = ["ssh", "-F", self.config, "-i", self.identity, "board", "sudo sh -e"]
        return subprocess.check_output(ssh, input=script, text=True).strip()

    def _is_up(self):
        assert self._process.poll() is None, self._log.read_text()
        return is_listening(self.port)
