"""The sums and remarks of `clspan run --report`."""

import pickle

import pytest

from master.cli.run_report import as_text
from master.opencl.report import KernelReport
from master.plan.slowness import Turn
from master.runtime.tally import Interval, Tally

TOO_COSTLY = "it would cost more time than it saves"


def launch(work, seconds=1.0, why_whole=None, left_out=(), model="x"):
    tally = Tally()
    tally.work.update(work)
    tally.busy.update(dict.fromkeys(work, seconds))
    tally.arithmetics.add(("platform", model, "driver"))
    tally.explain(dict(left_out), why_whole)
    return tally


def report_of(*tallies, name="k"):
    report = KernelReport()
    for tally in tallies:
        report.add(name, tally)
    return report


def test_shares_are_of_all_work_items():
    first, second = (
        launch({"a": 100}, 0.5, "it has a single work-group"),
        launch({"a": 1, "b": 899}),
    )
    first.traffic.sent, second.traffic.sent = 1, 2
    second.traffic.received, second.traffic.between_nodes = 4, 8
    report = report_of(first, second)
    assert report.as_json()["kernels"] == [
        {
            "name": "k",
            "launches": 2,
            "kernel_seconds": 1.5,
            "work": {"a": 0.101, "b": 0.899},
            "why_whole": "it has a single work-group",
            "why_slow": None,
            "bytes_sent": 3,
            "bytes_received": 4,
            "bytes_between_nodes": 8,
        }
    ]
    assert "k: not split in 1 of 2 launches: it has a single work-group" in as_text(report)


def test_a_kernel_that_gains_gets_no_remark():
    heading, row = as_text(report_of(launch({"a": 1, "b": 3}))).splitlines()
    assert heading.startswith("KERNEL")
    assert row.endswith("a 25%, b 75%")


def test_a_brief_kernel_is_called_so():
    text = as_text(report_of(launch({"a": 1}, 1e-4, left_out=dict.fromkeys("bc", TOO_COSTLY))))
    assert f"k: b, c left out: {TOO_COSTLY}" in text
    assert "k: too brief to gain from more devices: 0.1 ms a launch" in text


def test_transfers_that_overlap_count_once():
    tally = launch({"a": 1, "b": 1})
    tally.traffic.sent = 10
    tally.traffic.events += [Interval("a", "upload", 0, 2), Interval("b", "relay", 1, 3)]
    assert "transfers took longer than computing: 3 s against 1 s" in as_text(report_of(tally))


@pytest.mark.parametrize(("replanned", "is_named"), [(100, True), (20, False)])
def test_it_names_what_slowed_most_of_a_kernels_launches(replanned, is_named):
    report, turns = KernelReport(), []
    for number in range(100):
        changed = ["t"] * (number < replanned)
        turns.append(Turn("k", 0, 0, 0.05 if changed else 0.01, 0.01, changed=changed))
        (tally := launch({"a": 1}, 0.01)).note_history(turns)
        report.add("k", tally)
    cause = "k needs a new plan at each launch, for each new value of t"
    assert (f"k: slow: {cause}" in as_text(report)) == is_named
    assert (cause in (report.as_json()["kernels"][0]["why_slow"] or "")) == is_named


def test_retries_and_unlike_devices_are_noted():
    retried = launch({"b": 1}, model="y")
    retried.retries = 2
    text = as_text(report_of(launch({"a": 1}), retried))
    assert "k: retries: 2" in text
    assert "k: mixed unlike devices" in text


def test_a_launch_that_failed_has_no_shares():
    report = report_of(launch({}))
    assert report.as_json()["kernels"][0]["work"] == {}
    assert as_text(report).endswith("none")


def test_names_cannot_control_the_terminal():
    assert "\x1b" not in as_text(report_of(launch({"\x1b[2J": 1}, left_out={"\x1b": "\x1b"})))


def test_it_says_if_no_kernel_ran():
    assert "no kernel ran on clspan" in as_text(KernelReport())


def test_its_memory_does_not_grow_with_launches():
    def size(count):
        reasons = (f"items race on x[{index}]" for index in range(count))
        tallies = (launch({"a": 1}, why_whole=why, left_out={"b": why + "."}) for why in reasons)
        return len(pickle.dumps(report_of(*tallies)))

    assert size(2004) == pytest.approx(size(20), abs=20)
