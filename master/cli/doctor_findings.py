"""What the doctor's checks return, and a way to run them that can neither hang nor raise."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

OK, WARNING, FAILED = "ok", "warning", "failed"


class Finding(NamedTuple):
    """One line of the doctor's report."""

    check: str
    status: str
    detail: str
    fix: str | None = None


class Check:
    """Runs one check, and turns an error or a timeout into a failed finding.

    It starts at once, in a thread that can be left behind: a driver or a mount may never answer.
    """

    def __init__(
        self,
        name: str,
        examine: Callable[[], Iterable[Finding]],
        seconds: float,
        fix: str,
        subject: str = "",
    ) -> None:
        self._name, self._seconds, self._fix = name, seconds, fix
        self._prefix = f"{subject}: " if subject else ""
        self._deadline = time.monotonic() + seconds
        self._findings: list[Finding] = []
        self._thread = threading.Thread(target=self._run, args=(examine,), daemon=True)
        self._thread.start()

    def findings(self) -> list[Finding]:
        """Waits for the check, until its deadline at most, and returns what it found."""
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            return [*self._findings, self._failure(f"no answer in {self._seconds:g} s")]
        return self._findings

    def _run(self, examine: Callable[[], Iterable[Finding]]) -> None:
        try:
            for finding in examine():
                self._findings.append(finding)
        except Exception as error:
            self._findings.append(self._failure(str(error) or repr(error)))

    def _failure(self, detail: str) -> Finding:
        return Finding(self._name, FAILED, self._prefix + detail, self._fix)
