"""A pytest plugin that runs a batch's tests, and keeps their results.

A test gives an answer, which must be the same on both sides, with `record_property`.
"""

from __future__ import annotations

import faulthandler
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyopencl as cl
import pytest

from .batch import Batch
from .results import FAIL, PASS, SKIP, Result

_DEVICE = re.compile(r"<context factory for <pyopencl.*?'>>|<pyopencl\.(Device|Platform) .*?>")


def name_of(item: pytest.Item) -> str:
    """The test's id without the device's name, so that it is the same on both sides."""
    return _DEVICE.sub("device", item.nodeid).replace("[device]", "")


def pytest_configure(config: pytest.Config) -> None:
    # test_get_info reads this attribute, which pyopencl lacks, on every vendor's driver except
    # PoCL's and Intel's. Without it the test ends before it asks for an image's properties.
    cl.Image.image = property(lambda image: image)  # type: ignore[attr-defined]
    if not config.option.collectonly:
        config.pluginmanager.register(Recorder(Batch.ordered()))


def pytest_collection_finish(session: pytest.Session) -> None:
    if session.config.option.collectonly:
        Path(os.environ["PROOF_BATCH"]).write_text(json.dumps(list(map(name_of, session.items))))


class Recorder:
    def __init__(self, batch: Batch) -> None:
        self._batch, self._result = batch, Result("", PASS)
        self._latest: cl.Event | None = None
        self._errors = os.dup(sys.__stderr__.fileno())
        self._enqueue = cl._cl.enqueue_nd_range_kernel
        cl.enqueue_nd_range_kernel = cl._cl.enqueue_nd_range_kernel = self._count_launch

    def _count_launch(self, *arguments: Any, **options: Any) -> cl.Event:
        """The report must have as many, or some ran on the PoCL that pyopencl's wheel lists."""
        event = self._enqueue(*arguments, **options)
        self._result.launches += event.command_type == cl.command_type.NDRANGE_KERNEL
        self._latest = event
        return event

    def pytest_sessionfinish(self) -> None:
        """Lets the last launches end, since an exit would cancel them and leave them uncounted."""
        if self._latest:
            self._latest.wait()

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if name_of(item) in self._batch.tests]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        self._result = Result(name_of(item), PASS)
        self._batch.begin(self._result.test)
        # Unlike a signal's handler, this also ends a test that is stuck inside a driver.
        faulthandler.dump_traceback_later(self._batch.limit, exit=True, file=self._errors)
        yield
        faulthandler.cancel_dump_traceback_later()
        if not self._batch.end(self._result):
            item.session.shouldstop = "the batch has had its time"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = self._result
        result.answers.update(report.user_properties)
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            result.status, result.note = FAIL, crash.message if crash else report.longreprtext
            # Now, since a later crash would lose pytest's summary.
            details = [report.longreprtext, report.capstdout, report.capstderr]
            os.write(self._errors, "\n".join([f"\n==== {result.test}", *details]).encode())
        elif report.skipped and result.status == PASS:
            is_expected = hasattr(report, "wasxfail")
            result.status, result.note = (
                SKIP,
                report.wasxfail if is_expected else report.longrepr[2],
            )
