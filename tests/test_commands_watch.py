"""The figures and the screen of `clspan nodes --watch`, and what an imitated Pi reports."""

import os
import sys
from types import SimpleNamespace

import pytest

from master import cli
from master.cli import doctor_throttling, nodes_tables
from master.cli.nodes_activity import UNKNOWN, device_activity
from master.net import identity
from node import throttling
from node.activity import DeviceMeter, describe_master

ANA = {"user": "ana", "host": "desk", "pid": 7, "program": "heat.py", "address": "192.0.2.1"}


def status(clock, busy_seconds=0, nbytes=0, **use):
    idle = dict.fromkeys(["running", "is_compiling", "since_kernel", "since_transfer", "is_asker"])
    device = {"busy_seconds": busy_seconds, "bytes_in": nbytes, "bytes_out": 0}
    masters = [{**ANA, **idle, "last_kernel": "old", **use}]
    return {"clock": clock, "devices": [{**device, "masters": masters}]}


def node(name="pi", activity=None, **fields):
    activity = activity or device_activity(status(0), status(2, 1, 4000, running="step"), 0)
    own = {"address": "192.0.2.10:18861", "version": "1", "load": 1, "cores": 4, "temperature": 61}
    device = {"name": f"{name}/cpu0", "problem": None, **activity}
    return {
        "name": name,
        **own,
        "memory_in_use": 0,
        "throttling": None,
        "devices": [device],
        **fields,
    }


def live(*nodes, size=None, unusable=()):
    report = {"nodes": nodes, "unusable": unusable}
    return nodes_tables.live(report, "noon", size and os.terminal_size(size)).split("\n")


def test_time_that_two_masters_share_counts_once():
    meter = DeviceMeter()
    meter.begin_work(1)
    meter.begin_work(2)
    meter.end_work(3)
    assert meter.totals(4)["busy_seconds"] == 3
    meter.end_work(5)
    assert meter.totals(9)["busy_seconds"] == 4


@pytest.mark.parametrize(
    ("use", "state", "kernel"),
    [
        ({"running": "step"}, "computing", "step"),
        ({"running": "step", "is_compiling": True}, "compiling", "step"),
        ({"running": "compiling"}, "compiling", None),
        ({"running": "moving data", "since_kernel": 1}, "computing", "old"),
        ({"running": "moving data"}, "moving data", None),
        ({"since_kernel": 3, "since_transfer": 1}, "moving data", None),
        ({"since_kernel": 3, "since_transfer": 3}, "idle", None),
    ],
)
def test_what_a_master_is_doing(use, state, kernel):
    (master,) = device_activity(status(0), status(2, **use), 0)["masters"]
    assert (master["state"], master["kernel"]) == (state, kernel)


def test_a_row():
    row = "pi 192.0.2.10:18861 1.00/4 61 C 0 B cpu0 50% 2 kB 0 B step ana@desk heat.py (7)"
    assert live(node())[2].split() == row.split()


def test_a_silent_node_and_a_nameless_master():
    assert device_activity({}, {}, 0) == UNKNOWN
    assert live(node(activity=UNKNOWN))[2].split()[-5:] == ["-"] * 5
    nameless = status(1, **describe_master(None, "192.0.2.1"))
    assert live(node(activity=device_activity({}, nameless, 0)))[2].endswith("(idle)  192.0.2.1")


def test_a_screen_is_never_overrun_and_keeps_the_problems():
    unusable = [{"node": "old", "problem": "it speaks another protocol, " * 4 + "so upgrade it"}]
    nodes = [node(f"pi{number}") for number in range(30)]
    for columns, rows in (80, 24), (20, 5), (200, 50):
        lines = live(*nodes, size=(columns, rows), unusable=unusable)
        assert len(lines) < rows and max(map(len, lines)) <= columns
    lines = live(*nodes, size=(80, 24), unusable=unusable)
    assert lines[2].endswith("heat.py (7)") and "more lines" in lines[-3]
    assert lines[-1].endswith("upgrade it")


def test_no_name_acts_on_the_terminal():
    name = "\x1b]0;x\x07\r\n\x9b\u202e"
    named = status(1, running=name, user=name, host=name, program=name)
    pi = node(name, device_activity({}, named, 0), throttling={"now": [name], "since_boot": None})
    for size in None, (80, 24):
        lines = live(pi, size=size, unusable=[{"node": name, "problem": name}])
        assert all(line.isprintable() for line in lines) and (size or len(lines) == 5)


@pytest.mark.parametrize(
    ("script", "module", "name"),
    [
        ("/home/ana/heat.py", None, "heat.py"),
        ("-c", None, "python"),
        ("/x/__main__.py", "solver.__main__", "solver"),
        ("/x/ipykernel_launcher.py", "ipykernel_launcher", "jupyter"),
    ],
)
def test_a_master_names_its_program_and_no_argument(monkeypatch, script, module, name):
    main = SimpleNamespace(__spec__=module and SimpleNamespace(name=module))
    monkeypatch.setattr(identity, "_program", None)
    monkeypatch.setitem(sys.modules, "__main__", main)
    monkeypatch.setattr(sys, "argv", [script, "--token", "secret"])
    assert identity.describe()["program"] == name


def test_clspan_run_is_named_for_its_program():
    for words, name in (
        ("run -- /usr/bin/python3 -u sims/heat.py 5", "heat.py"),
        ("run ./hotspot a.py", "hotspot"),
        ("bench", "clspan bench"),
    ):
        assert cli._program_name(cli._parse(words.split())) == name


@pytest.fixture
def pi(tmp_path, monkeypatch):
    """Imitates `vcgencmd` with a shell command, and the kernel's alarm. None leaves one out."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(throttling, "_ANSWER_SECONDS", 60)

    def make(command, alarm):
        if command:
            (tmp_path / "vcgencmd").write_text(f"#!/bin/sh\n{command}\n")
            (tmp_path / "vcgencmd").chmod(0o755)
        if alarm is not None:
            (tmp_path / "hwmon1").mkdir()
            (tmp_path / "hwmon1/name").write_text("rpi_volt\n")
            (tmp_path / "hwmon1/in0_lcrit_alarm").write_text(f"{alarm}\n")
        return throttling.PiFirmware(tmp_path)

    return make


@pytest.mark.parametrize(
    ("command", "alarm", "detail", "fix"),
    [
        ("echo throttled=0x0", 0, "no throttling or under-voltage since boot", None),
        ("echo throttled=0x50005", 1, "under-voltage and throttled now", "power supply"),
        ("echo throttled=0x50000", 0, "under-voltage and throttled earlier", "power supply"),
        ("echo throttled=0xa0008", None, "limit now; frequency capped earlier", "fan"),
        ("echo throttled=0x70006", 0, "capped and throttled now; under-voltage earlier", "fan"),
        ("echo throttled=0x0", 1, "under-voltage now", "power supply"),
        (None, 1, "under-voltage now", "power supply"),
        ("echo Cannot open device file; exit 255", 0, "it needs `vcgencmd`", None),
    ],
)
def test_what_doctor_says_of_a_pi(pi, command, alarm, detail, fix):
    (finding,) = doctor_throttling.findings("pi", pi(command, alarm).throttling())
    assert detail in finding.detail and finding.status == ("warning" if fix else "ok")
    assert not fix or fix in finding.fix


def test_other_machines_report_nothing(pi):
    assert pi(None, None).throttling() is None and not list(doctor_throttling.findings("pc", None))


def test_a_vcgencmd_that_hangs_is_ended(pi, monkeypatch):
    monkeypatch.setattr(throttling, "_ANSWER_SECONDS", 0.05)
    firmware = pi("while :; do :; done", 0)
    assert firmware.throttling() == {"now": [], "since_boot": None}
    assert firmware._process.wait() < 0
