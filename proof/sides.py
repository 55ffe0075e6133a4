"""Runs a suite's tests in batches: on the plain driver, or under `clspan run`."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from tests.services import Service

from .batch import BATCH_SECONDS, Batch
from .packages import CACHE, ROOT, ProofError
from .plain import plain_driver
from .results import CRASH, STARTED, TIMEOUT, Journal, Result
from .suites import Suite

_START_SECONDS, _STOP_SECONDS = 180, 30
# These would choose another device or cache for a program.
_UNSET = "PYOPENCL_CTX", "PYOPENCL_TEST", "SAS_OPENCL", "POCL_CACHE_DIR", "PYTEST_ADDOPTS"


class PlainSide:
    name = "plain"

    def __init__(self, suite_name: str, suite: Suite) -> None:
        self.suite, self._title = suite, f"{suite_name}, {self.name}"
        versions = f"{suite.version} on {plain_driver().description}"
        key = hashlib.sha256(versions.encode()).hexdigest()[:8]
        self.journal = Journal(CACHE / "results" / f"{suite_name}-{key}" / self.name)

    def results(self) -> dict[str, Result]:
        return self.journal.finished()

    def run(self, tests: Sequence[str]) -> None:
        waiting, attempts = list(tests), Counter()
        while waiting:
            started = time.monotonic()
            batch = self._run_batch(waiting)
            ran = {x.test: x for x in self.journal.read().values() if x.batch == batch}
            if not ran:
                log = self.journal.log(batch).read_text(errors="replace")
                raise ProofError(f"{self._title}: no test was started:\n{log[-3000:]}")
            # If the master hung or died, there is no report, and the batch's tests run once more.
            attempts.update(list(ran))
            done = self.results()
            waiting = [x for x in waiting if x not in ran or (x not in done and attempts[x] < 2)]
            counts = Counter(result.status for result in ran.values())
            print(
                f"proof: {self._title}: {', '.join(f'{n} {x}' for x, n in counts.items())} "
                f"in {time.monotonic() - started:.0f} s; {len(waiting)} to go",
                file=sys.stderr,
                flush=True,
            )

    def _environment(self) -> dict[str, str]:
        return {
            **{name: value for name, value in os.environ.items() if name not in _UNSET},
            "PYTHONPATH": str(ROOT),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CLSPAN_INTERFACES": "127.0.0.1",
            "CLSPAN_KEY": str(CACHE / "cluster.pem"),
            # Compiling takes most of the time, so all kernels are kept for the next run.
            "XDG_CACHE_HOME": str(CACHE / "kernels" / self.name),
            "CLSPAN_CACHE_SIZE": "4G",
            **plain_driver().environment,
            **self.suite.environment,
        }

    @contextlib.contextmanager
    def _launcher(self, batch: str) -> Iterator[tuple[list[str], dict[str, str]]]:
        """What goes before the batch's command, and its environment."""
        yield [], self._environment()

    def _run_batch(self, tests: Sequence[str]) -> str:
        suite, journal = self.suite, self.journal
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
        commands = {test: suite.programs.get(test, []) for test in tests}
        batch = Batch(name, str(journal.folder), commands, suite.parser, suite.limit)
        with contextlib.ExitStack() as stack:
            orders = Path(stack.enter_context(tempfile.TemporaryDirectory()), "batch.json")
            orders.write_text(json.dumps(asdict(batch)))
            prefix, environment = stack.enter_context(self._launcher(name))
            process = subprocess.Popen(
                [*prefix, *suite.command],
                cwd=suite.folder,
                env={**environment, "PROOF_BATCH": str(orders)},
                stdin=subprocess.DEVNULL,
                stdout=stack.enter_context(journal.log(name).open("ab")),
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(_end, process)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_START_SECONDS + BATCH_SECONDS + suite.limit)
        for result in journal.read().values():
            if result.batch == name and result.status == STARTED:
                is_late = b"Timeout (" in journal.log(name).read_bytes()
                note = f"its process ended with status {process.returncode}"
                journal.add(replace(result, status=TIMEOUT if is_late else CRASH, note=note))
        return name

    def list_tests(self) -> list[str]:
        if self.suite.programs:
            return list(self.suite.programs)
        listing = self.journal.folder / "tests.json"
        if not listing.exists():
            draft = listing.with_suffix(f".{os.getpid()}")
            done = subprocess.run(
                [*(x for x in self.suite.command if x != "--no-summary"), "--collect-only"],
                cwd=self.suite.folder,
                env={**self._environment(), "PROOF_BATCH": str(draft)},
                capture_output=True,
                text=True,
            )
            if done.returncode:
                raise ProofError(
                    f"{self._title}: cannot list the tests:\n{done.stdout}{done.stderr}"
                )
            draft.rename(listing)
        return json.loads(listing.read_text())


class ClusterSide(PlainSide):
    name = "clspan"

    def results(self) -> dict[str, Result]:
        """A pass counts only with its batch's report. A failure always does."""
        return {
            test: result
            for test, result in self.journal.finished().items()
            if not result.has_passed_any or self.kernels(result.batch) is not None
        }

    def kernels(self, batch: str) -> list[dict] | None:
        """The kernels of a batch's report, if it has one."""
        try:
            return json.loads(self.journal.report(batch).read_text())["kernels"]
        except (OSError, ValueError):
            return None

    @contextlib.contextmanager
    def _launcher(self, batch: str) -> Iterator[tuple[list[str], dict[str, str]]]:
        environment, nodes = self._environment(), ["--local", "2"]
        with contextlib.ExitStack() as stack:
            services = [
                stack.enter_context(
                    Service(
                        "--name", f"n{number}", "--threads", 1, *options, environment=environment
                    )
                )
                for number, options in enumerate(self.suite.services, 1)
            ]
            if services:
                addresses = ",".join(service.address for service in services)
                nodes = ["--nodes", addresses, "--min-nodes", str(len(services))]
                environment["PROOF_SERVICES"] = " ".join(str(x.process.pid) for x in services)
            options = [
                *nodes,
                "--split",
                "always",
                "--report-json",
                str(self.journal.report(batch)),
            ]
            yield [sys.executable, "-m", "master.cli", "run", *options, "--"], environment


def _end(process: subprocess.Popen[bytes]) -> None:
    """Asks first, so that `clspan run` can still write its report."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
