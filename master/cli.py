"""The `clspan` command."""

from __future__ import annotations

import argparse
import sys

from node.keys import ClusterKey, KeyFileError


def show_key(_: argparse.Namespace) -> None:
    key = ClusterKey()
    age = " (made just now)" if key.is_new else ""
    print(f"key:         {key.path}{age}\nfingerprint: {key.fingerprint}\n{key.copy_advice}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="clspan", description="Looks after a clspan cluster.")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    about = "show the cluster key's path and fingerprint, making it if there is none"
    commands.add_parser("key", help=about, description=about).set_defaults(run=show_key)
    options = parser.parse_args()
    try:
        options.run(options)
    except KeyFileError as error:
        sys.exit(f"clspan: {error}")


if __name__ == "__main__":
    main()
