"""Replaces the cluster key, so that every key a node may hold is on this machine at every step."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from node.keys import ClusterKey

from ..net.addresses import HostEntry
from .deploy import Deployment, HostReport


def replace_key(
    deployment: Deployment, hosts: Sequence[HostEntry], old: ClusterKey
) -> tuple[list[HostReport], Path | None]:
    """Moves the hosts, and then this machine, to a new key.

    Returns the hosts' reports, and where the old key is kept, or None if no host took the new one.
    """
    path = old.path.resolve()
    # One that an interrupted run left is used again, since some nodes may hold it.
    new = ClusterKey(f"{path}.new")
    kept = Path(f"{path}.{old.fingerprint}.old")
    kept.touch(0o600)
    shutil.copyfile(path, kept)  # now, because this machine may be one of the hosts
    before = path.stat()
    reports = deployment.run(hosts, "replace-key", new)
    if all(report.status == "failed" for report in reports):
        kept.unlink()
        return reports, None
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # a service may read it through its group
        os.chown(new.path, before.st_uid, before.st_gid)
        shutil.copymode(path, new.path)
    new.path.replace(path)
    for report in reports:
        if report.status == "failed":
            report.notes.append(
                f"It may still accept the old key. Once it is back: clspan deploy {report.host}"
                ", with the same SSH options"
            )
    return reports, kept
