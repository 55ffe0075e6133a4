"""Real node services on loopback, for tests and benchmarks."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]


def wait_until(condition, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was still false after {seconds} s"
        time.sleep(0.02)
    return value


class Service:
    """`python service.py`, on a free port. Several can start at once; `address` waits."""

    def __init__(
        self,
        *options,
        environment=None,
        prefix=(),
        python=None,
        script=ROOT / "node/service.py",
        cwd=None,
    ):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*prefix, python or sys.executable, script, "--port", "0", *map(str, options)],
            cwd=cwd,
            env={**os.environ, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def port(self):
        def announced():
            assert self.process.poll() is None, f"the service ended:\n{self.log}"
            return re.search(r"is listening on port (\d+)", self.log)

        return int(wait_until(announced, 180)[1])

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    def stop(self):
        """Returns the exit status."""
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()


def oclgrind_library():
    """Its ICD, if it is installed."""
    folders = Path("/usr/lib"), Path("/usr/local/lib"), Path(sys.prefix, "lib")
    patterns = "liboclgrind-rt-icd.so", "*/liboclgrind-rt-icd.so"
    return next((file for f in folders for pattern in patterns for file in f.glob(pattern)), None)
