"""Each test's result, kept in a file as soon as it is known, so that a run can be resumed."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

PASS, SKIP, FAIL = "pass", "skip", "fail"
CRASH, TIMEOUT = "crash", "timeout"
STARTED = "started"  # written before a test, so that one that ends its process can be named


@dataclass
class Result:
    test: str
    status: str
    note: str = ""  # why it failed or skipped
    parts: dict[str, str] = field(default_factory=dict)  # the status of each subtest
    answers: dict[str, str] = field(default_factory=dict)  # must be equal on both sides
    launches: int = 0  # the least number of kernels that it ran, by its own account
    seconds: float = 0.0
    batch: str = ""  # the process that ran it, which also names its log and its report

    @property
    def has_passed_any(self) -> bool:
        return self.status == PASS or PASS in self.parts.values()


class Journal:
    """The results of one suite on one side. A test's last line counts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file = folder / "results.jsonl"
        folder.mkdir(parents=True, exist_ok=True)

    def add(self, result: Result) -> None:
        with self._file.open("ab", buffering=0) as file:  # one write, so runs can share the file
            file.write(json.dumps(asdict(result)).encode() + b"\n")

    def read(self) -> dict[str, Result]:
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        results = (Result(**json.loads(line)) for line in lines)
        return {result.test: result for result in results}

    def finished(self) -> dict[str, Result]:
        return {test: each for test, each in self.read().items() if each.status != STARTED}

    def log(self, batch: str) -> Path:
        return self.folder / f"{batch}.log"

    def report(self, batch: str) -> Path:
        """What `clspan run --report-json` wrote."""
        return self.folder / f"{batch}.json"
