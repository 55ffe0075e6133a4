"""Compares the two sides' results, allowing only the exceptions that the docs list."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .packages import ROOT
from .results import PASS, SKIP, TIMEOUT, Result

MISSING = "missing"  # a subtest, or an extension, that only the plain driver has
DIFFERENT = "different"  # an answer
DOCS = ROOT / "docs/compatibility.md"


class Difference(NamedTuple):
    name: str  # the test's, or `test: subtest`
    outcome: str
    note: str = ""


class Allowance(NamedTuple):
    """One name in a row of the docs' table of exceptions."""

    suite: str
    pattern: str  # * stands for any text
    outcome: str
    reason: str

    def covers(self, suite: str, difference: Difference) -> bool:
        pattern = ".*".join(map(re.escape, self.pattern.split("*")))
        is_alike = (suite, difference.outcome) == (self.suite, self.outcome)
        return is_alike and bool(re.fullmatch(pattern, difference.name))


def read_allowances(page: str) -> list[Allowance]:
    section = page.partition("\n## Exceptions\n")[2].partition("\n## ")[0]
    rows = re.findall(r"(?m)^\| (\w+) \| (`.*`) \| (\w+) \| (.+) \|$", section)
    return [
        Allowance(suite, pattern, outcome, reason)
        for suite, patterns, outcome, reason in rows
        for pattern in re.findall("`(.+?)`", patterns)
    ]


def differences(plain: Result, ours: Result | None) -> Iterator[Difference]:
    """Whatever passed on the plain driver, and did not pass with the same answer under clspan."""
    test = plain.test
    if plain.status == TIMEOUT:
        yield Difference(test, "undecided", "it took too long on the plain driver")
    if not plain.has_passed_any:
        return
    if ours is None:
        yield Difference(test, "not run", "it has no result, or its batch has no report")
    elif ours.status != PASS and (plain.status == PASS or (ours.status, ours.parts) == (SKIP, {})):
        yield Difference(test, ours.status, ours.note)
    else:
        for part, status in plain.parts.items():
            if status == PASS and (outcome := ours.parts.get(part, MISSING)) != PASS:
                yield Difference(f"{test}: {part}", outcome, ours.note)
        for name, answer in plain.answers.items():
            if (other := ours.answers.get(name)) != answer:
                yield Difference(f"{test}: {name}", DIFFERENT, f"{other}, and not {answer}")


def doubts_about_report(
    results: Iterable[Result],
    kernels: Sequence[dict[str, Any]],
    nodes: int,
    must_split: bool = False,
) -> Iterator[str]:
    """Why a batch's report does not show that its tests' kernels ran on `nodes` nodes or more."""
    claimed = sum(result.launches for result in results if result.status == PASS)
    reported = sum(kernel["launches"] for kernel in kernels if kernel["work"])
    if reported < claimed:
        yield f"the tests made {claimed} launches or more, but nodes ran {reported}"
    workers = {device for kernel in kernels for device, work in kernel["work"].items() if work}
    if len(workers) < nodes:
        yield f"{len(workers)} of {nodes} nodes did any work"
    for kernel in kernels if must_split else ():
        if kernel["why_whole"] or sum(map(bool, kernel["work"].values())) < 2:
            yield f"{kernel['name']} was not split: {kernel['why_whole'] or 'one node ran it'}"
