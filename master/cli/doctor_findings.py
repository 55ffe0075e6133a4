"""What the doctor's checks return, and a way to run them that can neither hang nor raise."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

OK, WARNING, FAILED = "ok", "warning", "failed"


class Finding(NamedTuple):
    """One line of the doctor's report."""

    check: str
    status: str
    detail: str
    fix: str | None = None


@dataclass
class Check:
    """Runs one check, and turns an error or a timeout into a failed finding.

    It starts at once, in a thread that can be left behind: a driver or a mount may never answer.
    """

    name: str
    examine: Callable[[], Iterable[Finding]]
    seconds: float
    fix: str
    subject: str = ""

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.seconds
        self._findings: list[Finding] = []
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def findings(self) -> list[Finding]:
        """Waits for the check, until its deadline at most, and returns what it found."""
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            return [*self._findings, self._failure(f"no answer in {self.seconds:g} s")]
        return self._findings

    def _run(self) -> None:
        try:
            for finding in self.examine():
                self._findings.append(finding)
        except Exception as error:
            self._findings.append(self._failure(str(error) or repr(error)))

    def _failure(self, detail: str) -> Finding:
        prefix = f"{self.subject}: " if self.subject else ""
        return Finding(self.name, FAILED, prefix + detail, self.fix)
