"""Runs some tests one after another in one child process, so that nodes start once for all.

`python -m proof.batch` runs a suite of programs, and `pytest -p proof.plugin` one of pytest's
tests. Both find their orders in the file that PROOF_BATCH names.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path

from . import outputs
from .results import CRASH, PASS, SKIP, STARTED, TIMEOUT, Journal, Result

# A batch then ends, so that an interrupted run loses little: results count once there is a report.
BATCH_SECONDS = 180


@dataclass
class Batch:
    name: str
    folder: str  # its journal's
    tests: dict[str, list[str]]  # with each one's command, if it is a program
    parser: str  # the function of `outputs` that reads what a program prints
    limit: float  # seconds for one test

    def __post_init__(self) -> None:
        self._journal = Journal(Path(self.folder))
        self._created = self._started = time.monotonic()

    @classmethod
    def ordered(cls) -> Batch:
        return cls(**json.loads(Path(os.environ["PROOF_BATCH"]).read_text()))

    def begin(self, test: str) -> None:
        self._started = time.monotonic()
        self._journal.add(Result(test, STARTED, batch=self.name))

    def end(self, result: Result) -> bool:
        """Keeps the result, and says whether to go on. After a crash, the nodes start afresh."""
        now = time.monotonic()
        self._journal.add(replace(result, seconds=round(now - self._started, 2), batch=self.name))
        return result.status not in (CRASH, TIMEOUT) and now - self._created < BATCH_SECONDS


def run_program(batch: Batch, test: str, command: list[str]) -> Result:
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, timeout=batch.limit, **streams)
        printed, status = done.stdout, done.returncode
    except subprocess.TimeoutExpired as error:
        printed, status = error.stdout or b"", None
    text = printed.decode(errors="replace")
    result = getattr(outputs, batch.parser)(test, text, status)
    if status is None:
        result = replace(result, status=TIMEOUT, note=f"it took over {batch.limit:.0f} s")
    elif status < 0:
        result = replace(result, status=CRASH, note=signal.strsignal(-status))
    is_brief = result.status in (PASS, SKIP) and batch.parser == "piglit"
    print(f"==== {test}: {result.status}: {' '.join(command)}", flush=True)
    print("" if is_brief else text, end="", flush=True)
    return result


def main() -> None:
    batch = Batch.ordered()
    for test, command in batch.tests.items():
        batch.begin(test)
        if not batch.end(run_program(batch, test, command)):
            break


if __name__ == "__main__":
    main()
