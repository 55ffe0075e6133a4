"""Runs other people's OpenCL programs on the plain driver and under `clspan run`, and compares.

The plain driver's results are kept for as long as the program and the driver stay the same.
"""

from __future__ import annotations

import argparse
import re
import signal
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence

from .packages import CACHE, ProofError
from .plain import plain_driver
from .results import FAIL, PASS, SKIP, TIMEOUT, Result
from .sides import ClusterSide, PlainSide
from .suites import QUICK, SUITES
from .verdicts import DOCS, Difference, differences, doubts_about_report, read_allowances

_COLUMNS = (
    "suite | version | tests | pass on the plain driver | pass under clspan | exceptions | "
    "other differences | launches on nodes | minutes: plain; clspan"
)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m proof", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: all)")
    add("-k", dest="pattern", default="", type=re.compile, help="only tests that match this regex")
    add("--every", type=int, default=1, metavar="N", help="only every Nth test")
    add("--quick", action="store_true", help="only the part that CI runs")
    add("--limit", type=float, metavar="SECONDS", help="for each test, instead of its suite's")
    add(
        "--all",
        action="store_true",
        help="also run under clspan what the plain driver does not pass",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--plain", action="store_true", help="only run on the plain driver")
    mode("--resume", action="store_true", help="only run tests that have no result yet")
    mode(
        "--failed",
        action="store_true",
        help="only run tests that differed, or failed on the plain driver",
    )
    mode("--show", action="store_true", help="run nothing, and compare the results so far")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    if options.every < 1:
        parser.error("--every must be 1 or more")
    return options


class Proof:
    """The chosen tests of one suite, on both sides."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._name, self._options, self._suite = name, options, SUITES[name]()
        self._suite.limit = options.limit or self._suite.limit
        self._plain, self._ours = PlainSide(name, self._suite), ClusterSide(name, self._suite)
        self._allowances = read_allowances(DOCS.read_text())
        tests = self._plain.list_tests()
        if options.quick:
            pattern, step = QUICK[name]
            sample = tests[::step] if step else []
            tests = [test for test in tests if re.search(pattern, test) or test in sample]
        self.tests = list(filter(options.pattern.search, tests))[:: options.every]

    def run(self) -> None:
        options, plain = self._options, self._plain.results()
        self._plain.run([x for x in self.tests if x not in plain or not self._is_settled(plain[x])])
        if options.plain:
            return
        plain, ours = self._plain.results(), self._ours.results()
        tests = [test for test in self.tests if options.all or plain[test].has_passed_any]
        if options.resume:
            tests = [test for test in tests if test not in ours]
        elif options.failed:
            doubted = self._doubts(ours)
            tests = [
                test
                for test in tests
                if test in ours
                and (self._unexcused(plain[test], ours[test]) or ours[test].batch in doubted)
            ]
        self._ours.run(tests)

    def _is_settled(self, plain: Result) -> bool:
        """Whether to keep a result, whose cause is then the driver and not the machine's state."""
        is_expected = self._suite.tests_drivers and not self._options.failed
        return plain.status in (PASS, SKIP) or (is_expected and plain.status != TIMEOUT)

    def _unexcused(self, plain: Result, ours: Result | None) -> list[Difference]:
        return [
            difference
            for difference in differences(plain, ours)
            if not any(each.covers(self._name, difference) for each in self._allowances)
        ]

    def _doubts(self, ours: dict[str, Result]) -> dict[str, str]:
        """What is wrong with the reports, by batch."""
        batches, chosen = defaultdict(list), {ours[x].batch for x in self.tests if x in ours}
        for result in ours.values():
            if result.status == PASS and result.batch in chosen:
                batches[result.batch].append(result)
        nodes, must_split = len(self._suite.services), self._suite.must_split
        return {
            batch: doubt
            for batch, results in batches.items()
            for doubt in doubts_about_report(results, self._ours.kernels(batch), nodes, must_split)
        }

    def compare(self) -> tuple[str, list[str]]:
        """Its row of the table, and each thing that fails the proof."""
        plain, ours = self._plain.results(), self._ours.results()
        journal, counts, problems = self._ours.journal, Counter(), []
        for test in self.tests:
            result = ours.get(test)
            if test not in plain or (plain[test].has_passed_any and not result):
                counts["not run"] += 1
                continue
            unexcused = self._unexcused(plain[test], result)
            for name, outcome, note in unexcused:
                log = f"\n    {journal.log(result.batch)}" if result else ""
                problems.append(f"{name}: {outcome}: {' '.join(note.split())[:400]}{log}")
            if unexcused:
                counts[FAIL] += 1
            elif plain[test].status == PASS:
                counts[PASS if result.status == PASS else SKIP] += 1
        if counts["not run"]:
            problems.append(f"{counts['not run']} tests have no result, or no report")
        failures = [x for x in self.tests if x in plain and plain[x].status not in (PASS, SKIP)]
        if failures and not self._suite.tests_drivers:
            problems.append(f"{', '.join(failures)} must pass on the plain driver: see its logs")
        elif failures and not any(result.status == PASS for result in plain.values()):
            problems.append("no test passes on the plain driver: see its logs")
        problems += [f"{journal.report(x)}: {doubt}" for x, doubt in self._doubts(ours).items()]
        sides = [[side[test] for test in self.tests if test in side] for side in (plain, ours)]
        reports = [self._ours.kernels(batch) or [] for batch in {x.batch for x in sides[1]}]
        cells = [
            *(self._name, self._suite.version, len(self.tests)),
            sum(result.status == PASS for result in sides[0]),
            *(counts[PASS], counts[SKIP], counts[FAIL]),
            f"{sum(kernel['launches'] for report in reports for kernel in report):,}",
            "; ".join(f"{sum(x.seconds for x in side) / 60:.1f}" for side in sides),
        ]
        return " | ".join(map(str, cells)), [f"{self._name}: {each}" for each in problems]


def print_table(rows: Sequence[str]) -> None:
    print(f"\n| {_COLUMNS} |\n|{' --- |' * (_COLUMNS.count('|') + 1)}")
    print("".join(f"| {row} |\n" for row in rows))
    print(f"The plain driver is {plain_driver().description}. Logs are in {CACHE / 'results'}.")


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # ends the batch too
    rows, problems = [], []
    for name in options.suites or SUITES:
        if options.quick and name not in QUICK:
            continue
        proof = Proof(name, options)
        if proof.tests:
            if not options.show:
                proof.run()
            row, found = proof.compare()
            rows.append(row)
            problems += found
    if not rows:
        raise ProofError("no test matches")
    print_table(rows)
    if options.plain:
        return 0
    print("".join(f"\nFAILED {problem}" for problem in problems) or "\nThe proof holds.")
    return int(bool(problems))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ProofError as error:
        sys.exit(f"proof: {error}")
    except KeyboardInterrupt:
        sys.exit("proof: interrupted. Go on with --resume")
