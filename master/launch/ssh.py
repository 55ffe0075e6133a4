"""Runs commands on other machines through the user's own `ssh`."""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence

from ..errors import ClusterError
from ..net.addresses import HostEntry

# ssh keeps an option's first value, so these go before the user's options and those after.
_FIXED = ["BatchMode=yes", "RemoteCommand=none", "RequestTTY=no", "ClearAllForwardings=yes"]
_DEFAULTS = ["ConnectTimeout=20", "ServerAliveInterval=15", "ServerAliveCountMax=8"]

_SSH_FAILED = 255  # any other status is the remote command's

_FIXES = {
    "IDENTIFICATION HAS CHANGED": "If the host was reinstalled, forget its old host key with "
    "`ssh-keygen -R HOST`.",
    "Host key verification failed": "Log in once with ssh to accept the host's key, or pass "
    "`-o StrictHostKeyChecking=accept-new`.",
    "UNPROTECTED PRIVATE KEY": "Run `chmod 600` on the SSH key.",
    "Permission denied (": "No password is asked for: run `ssh-copy-id`, add your key to "
    "ssh-agent or pass `-i FILE`, and check the user name.",
    "Could not resolve": "Check the name, or use the host's IP address.",
    "Connection refused": "Check that SSH is enabled there. A port after a host is SSH's, not "
    "the node's.",
    "timed out": "Check that the host is on, and that its firewall passes SSH.",
    "No route to host": "Check that the host is on.",
    "sudo: not found": "Install sudo there, or log in as root.",
    "sudo: ": "Log in as root, or allow sudo without a password. On the host: "
    '`echo "$USER ALL=(ALL) NOPASSWD: ALL" | sudo tee /etc/sudoers.d/clspan`.',
}


class Ssh:
    """Runs `ssh` without prompts, and explains its failures. Threads may share one."""

    def __init__(self, options: Sequence[str] = ()) -> None:
        """`options` are ssh's own arguments."""
        program = shutil.which("ssh")
        if not program:
            raise ClusterError(
                "there is no `ssh` program. On Debian: apt install openssh-client. "
                "On Windows, add the optional feature OpenSSH Client"
            )
        self._start = [program, *(f"-o{each}" for each in _FIXED), *options]
        self._start += [f"-o{each}" for each in _DEFAULTS]
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False

    def host_name(self, host: HostEntry) -> str:
        """Resolves an alias in the user's SSH configuration to the host's real name."""
        lines: list[str] = []
        self._run(self._arguments(host, "-G"), b"", lines.append)
        names = (line.split()[1] for line in lines if line.startswith("hostname "))
        return next(names, host.name)

    def run(
        self, host: HostEntry, command: str, data: bytes, on_line: Callable[[str], None]
    ) -> None:
        """Runs a command with `data` as its input, and passes each line of its output to `on_line`.

        The remote shell reads `command`, so whatever varies belongs in `data`.
        """
        self._run([*self._arguments(host), command], data, on_line)

    def close(self) -> None:
        """Ends the commands that are running, and any that start later."""
        self._is_closed = True
        for process in list(self._running):
            process.terminate()

    def _arguments(self, host: HostEntry, *flags: str) -> list[str]:
        user = ["-l", host.user] if host.user else []
        port = ["-p", str(host.port)] if host.port else []
        return [self._start[0], *flags, *user, *port, *self._start[1:], "--", host.name]

    def _run(self, arguments: list[str], data: bytes, on_line: Callable[[str], None]) -> None:
        with tempfile.TemporaryFile() as errors:
            # A jump host's ssh ignores BatchMode, but cannot prompt without a terminal.
            with subprocess.Popen(
                arguments,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            ) as process:
                assert process.stdin and process.stdout
                self._running.add(process)
                if self._is_closed:
                    process.terminate()
                with contextlib.suppress(OSError), process.stdin:  # its status says why it left
                    process.stdin.write(data)
                last = b""
                for line in process.stdout:
                    on_line(line.decode(errors="replace").rstrip())
                    last = line if line.strip() else last
            self._running.discard(process)
            if process.returncode:
                errors.seek(0)
                # A refused account, such as root on EC2, gives its reason on standard output.
                said = b"" if process.returncode == _SSH_FAILED else last
                raise ClusterError(_explain(process.returncode, errors.read() + said))


def _explain(status: int, errors: bytes) -> str:
    text = errors.decode(errors="replace")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    cause = lines[-3:] or [f"ssh ended with status {status}"]
    return "\n".join(cause + [fix for sign, fix in _FIXES.items() if sign in text][:1])
