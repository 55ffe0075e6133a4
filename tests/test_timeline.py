"""Traces and timelines of runs."""

import json
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from master.runtime.report import Run
from master.runtime.tally import Interval, Tally
from node.ledger import Ledger

SVG = "{http://www.w3.org/2000/svg}"


def run_of(*events, label="heat", seconds=4.0):
    tally = Tally(label)
    tally.seconds, tally.started = seconds, 100.0
    tally.traffic.events += events
    return Run(tally, SimpleNamespace(done=True), lambda _: None)


def slices(trace):
    return [entry for entry in trace["traceEvents"] if entry["ph"] == "X"]


def test_text(monkeypatch):
    monkeypatch.setenv("COLUMNS", "44")
    run = run_of(
        Interval("b/cpu0", "compute", 102, 104),
        Interval("a/cpu0", "download", 104, 104, 1),
        Interval("a/cpu0", "compute", 101, 103),
        Interval("a/cpu0", "upload", 99, 101, 8),
    )
    assert str(run.timeline()).splitlines() == [
        "heat: 4 s",
        "a/cpu0 upload   |>>>>>               |  25%",
        "       compute  |     ##########     |  50%",
        "       download |                   <|   0%",
        "b/cpu0 compute  |          ##########|  50%",
        "                0                  4 s",
    ]


def test_a_wait_in_the_queue_is_left_off_the_axis(monkeypatch):
    monkeypatch.setenv("COLUMNS", "44")
    run = run_of(
        Interval("a/cpu0", "relay", 103, 103.125), Interval("a/cpu0", "compute", 103.125, 103.5)
    )
    assert str(run.timeline()).splitlines() == [
        "heat: 4 s",
        "a/cpu0 relay    |~~~~~               |  25%",
        "       compute  |     ###############|  75%",
        "                0               500 ms",
        "                0 is 3 s after the call",
    ]
    assert "0 is 3 s after the call" in run.timeline()._markup()
    assert min(each["ts"] for each in slices(run.trace())) == 3e6


def test_overlapping_events_get_threads_of_their_own():
    spans = (100, 102), (101, 103), (102, 104)
    found = slices(run_of(*(Interval("a", "relay", *span, 5) for span in spans)).trace())
    assert sorted((each["tid"], each["ts"], each["dur"]) for each in found) == [
        (1, 0, 2e6),
        (1, 2e6, 2e6),
        (2, 1e6, 2e6),
    ]


def test_names_stay_text():
    name = '<script>&"\x1b[2J\n\ud800'
    timeline = run_of(Interval(name, "compute", 100, 101), label=name).timeline()
    picture = ElementTree.fromstring(timeline._repr_svg_())
    assert {each.tag for each in picture} == {f"{SVG}rect", f"{SVG}text"}
    assert '<script>&"\\x1b[2J\\n\\ud800' in [each.text for each in picture]
    assert all(line.isprintable() for line in str(timeline).split("\n"))


def test_a_run_that_did_nothing():
    run = run_of(seconds=0.0)
    assert "on no device" in str(run.timeline())
    assert ElementTree.fromstring(run.timeline()._repr_svg_()).tag == f"{SVG}svg"
    assert run.trace()["traceEvents"] == []


def test_many_events_make_a_small_picture():
    events = (Interval("a", "compute", 100 + n / 5e3, 100 + (n + 0.5) / 5e3) for n in range(20_000))
    assert len(run_of(*events).timeline()._repr_svg_()) < 100_000


def test_events_that_a_node_gathers_carry_their_age():
    ledger = Ledger()
    ledger.end(1)
    time.sleep(0.02)
    ledger.end(2)
    (*_, first), (*_, second) = ledger.take_events()
    assert first - second > 0.019


@pytest.mark.slow
def test_a_launch_on_numpy_arrays_shows_its_downloads(cluster):
    x = np.zeros(1 << 16, np.float32)
    program = cluster.program("kernel void bump(global float *x) { x[get_global_id(0)] += 1; }")
    found = slices(program.bump(x.shape, None, x).trace())
    assert sum(each["args"]["bytes"] for each in found if each["cat"] == "download") == x.nbytes


def test_a_real_run(cluster, tmp_path):
    a = np.ones((160, 160), np.float32)
    cluster.matmul(a, a)
    run = cluster.last_run
    trace = run.trace(tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text()) == trace

    def total(kind, value):
        return sum(value(each) for each in slices(trace) if each["cat"] == kind)

    assert total("upload", lambda each: each["args"]["bytes"]) == run.bytes_sent
    assert total("download", lambda each: each["args"]["bytes"]) == run.bytes_received
    assert total("compute", lambda each: each["dur"] / 1e6) > 0.9 * run.kernel_seconds
    timeline = run.timeline(tmp_path / "run.svg")
    shown = [each.text for each in ElementTree.parse(tmp_path / "run.svg").getroot()]
    assert all(name in shown and name in str(timeline) for name in run.work)
    with pytest.raises(FileNotFoundError):
        run.timeline(tmp_path / "missing" / "run.svg")
