"""Runs the node's installer on many hosts at once."""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from node import install
from node.keys import ClusterKey

from ..errors import ClusterError
from ..net.addresses import Address, HostEntry
from ..net.dial import VersionError, dial
from .ssh import Ssh

# Imports the installer from a zip file of the node's files, which is deleted at the end.
_LOADER = (
    "import json,sys,tempfile,zipfile; request=json.load(sys.stdin); "
    'file=tempfile.NamedTemporaryFile(); archive=zipfile.ZipFile(file,"w"); '
    '[archive.writestr("node/"+name,text) for name,text in request["files"].items()]; '
    "archive.close(); file.flush(); sys.path.insert(0,file.name); "
    "from node import install; install.main(request)"
)
# The only text that a remote shell reads. The key and the files follow on standard input.
_COMMAND = "sh -c " + shlex.quote(
    'root="sudo -n -H"; [ "$(id -u)" = 0 ] && root=; $root true || exit; '
    "[ -x /usr/bin/python3 ] || { $root apt-get -qq update; $root env "
    "DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends python3-venv; "
    f"}} </dev/null >/dev/null || exit; exec $root /usr/bin/python3 -I -c {shlex.quote(_LOADER)}"
)


@dataclass
class HostReport:
    """What became of one host. `--json` prints these fields."""

    host: str
    ok: bool = False
    status: str = "failed"
    address: str | None = None
    devices: list[str] = field(default_factory=list)
    checked: str | None = None  # "from here" or "on the host"
    notes: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass
class Deployment:
    """Runs the installer over SSH.

    `check` computes on a node from here, and returns its devices.
    """

    ssh: Ssh
    jobs: int
    progress: Callable[[HostEntry, str], None]
    check: Callable[[Address, ClusterKey], list[str]]

    def run(
        self, hosts: Sequence[HostEntry], action: str, key: ClusterKey | None
    ) -> list[HostReport]:
        """Does the installer's `action` on every host, `jobs` at a time."""
        pem = key.path.read_text(encoding="utf-8") if key else None
        keys = {"key": pem, "known_keys": _known_keys(key) if key else []}
        request = json.dumps({"action": action, "files": _node_files(), **keys}).encode()
        with ThreadPoolExecutor(self.jobs) as pool:
            try:
                return list(pool.map(lambda host: self._serve(host, request, key), hosts))
            except BaseException:
                self.ssh.close()
                raise

    def _serve(self, host: HostEntry, request: bytes, key: ClusterKey | None) -> HostReport:
        report = HostReport(str(host))
        try:
            result = self._install(host, request, report.notes)
            report.status = result["status"]
            if key:
                self._verify(host, key, result, report)
            report.ok = True
        except (ClusterError, OSError, ValueError) as error:
            report.error = str(error)
        self.progress(host, "done" if report.ok else "failed")
        return report

    def _install(self, host: HostEntry, request: bytes, notes: list[str]) -> Any:
        answer: dict[str, Any] = {}

        def hear(line: str) -> None:
            if line.startswith(install.MARK):
                message = json.loads(line.removeprefix(install.MARK))
                answer.update(message)
                if "step" in message:
                    self.progress(host, message["step"])
                if "note" in message:
                    notes.append(message["note"])

        self.ssh.run(host, _COMMAND, request, hear)
        if "result" not in answer:
            raise ClusterError(
                answer.get("error", "the installer did not run; this login may not have a shell")
            )
        return answer["result"]

    def _verify(self, host: HostEntry, key: ClusterKey, result: Any, report: HostReport) -> None:
        """Checks from this machine that a newly installed node computes, if it can be reached."""
        address = Address(self.ssh.host_name(host), result["port"])
        report.address, report.devices = str(address), result["devices"]
        report.checked = "on the host"
        try:
            # Behind a forwarded port or a jump host, the address may lead to another node.
            session = dial([address], key, result["instance"])
        except VersionError as error:  # replacing a key leaves the node's release as it was
            report.notes.append(f"This machine cannot use the node at {address}: {error}.")
            return
        except (ClusterError, OSError) as error:
            report.notes.append(
                f"This machine cannot reach the node at {address} ({error}). Open TCP port "
                f"{address.port} to this machine in the host's firewall or security group."
            )
            return
        session.pipe.close()
        session.control.close()
        self.progress(host, f"computing on {address}")
        report.devices = self.check(address, key)
        report.checked = "from here"


def _known_keys(key: ClusterKey) -> list[str]:
    """The key, and those beside it that a replacement has retired or has yet to adopt."""
    path = key.path.resolve()
    others = (each for each in path.parent.iterdir() if each.name.startswith(f"{path.name}."))
    files = [path, *(each for each in others if each.suffix in (".old", ".new"))]
    return [install.key_digest(file.read_text("utf-8", "replace")) for file in files]


def _node_files() -> dict[str, str]:
    folder = Path(install.__file__).parent
    files = [*folder.glob("*.py"), folder / "requirements.txt", folder / "clspan.service"]
    return {file.name: file.read_text(encoding="utf-8") for file in files}
