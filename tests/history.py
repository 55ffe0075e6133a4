"""Earlier versions of the project, taken from git, for tests and benchmarks."""

import contextlib
import subprocess
import tempfile
import unittest
from pathlib import Path

from services import ROOT

FIRST_RELEASE = "4ff5479"


@contextlib.contextmanager
def checkout(commit):
    """Gives a temporary folder with the commit's files. Skips the test if git lacks the commit."""
    try:
        archive = subprocess.run(
            ["git", "-C", ROOT, "archive", commit], capture_output=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        reason = f"git has no commit {commit} here; in a shallow clone, run `git fetch --unshallow`"
        raise unittest.SkipTest(reason) from None
    with tempfile.TemporaryDirectory(prefix="clspan-") as folder:
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        yield Path(folder)
