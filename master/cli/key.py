"""`clspan key`: shows the cluster key's path and fingerprint."""

from __future__ import annotations

import argparse
from typing import Any

from node.keys import ClusterKey


def add_to(commands: Any) -> None:
    about = "show the cluster key's path and fingerprint, making it if there is none"
    commands.add_parser("key", help=about, description=about).set_defaults(run=run)


def run(_: argparse.Namespace) -> int:
    key = ClusterKey()
    age = " (made just now)" if key.is_new else ""
    print(f"key:         {key.path}{age}\nfingerprint: {key.fingerprint}\n{key.copy_advice}")
    return 0
