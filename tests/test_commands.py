"""`clspan nodes`, `clspan bench`, and what the subcommands share."""

import contextlib
import getpass
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from commands import COMMAND, clspan, report
from machines import ENDLESS, Lan, Master
from services import ROOT, wait_until

from master import KernelError
from master.cli import bench, bench_jobs, known_answer, main, terminal
from master.cli.nodes_report import NodeLister
from master.cli.scan import NodeScan
from master.net.addresses import parse_addresses
from node import status
from node.keys import ClusterKey
from node.version import VERSION


def call(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["clspan", *arguments])
    monkeypatch.setattr("master.cli.escape_log", lambda: None)
    monkeypatch.setattr("master.net.identity._program", None)  # so that it is put back
    with pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


def altered_node(folder, file, old, new):
    """The script of a node of another release."""
    shutil.copytree(ROOT / "node", folder / "node")
    text = (folder / "node" / file).read_text()
    assert old in text
    (folder / "node" / file).write_text(text.replace(old, new))
    return folder / "node/service.py"


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["nodes", "a:99999"], "the port must be"),
        (["nodes", ""], "names no node"),
        (["nodes", "--interval", "nan"], "give seconds"),
        (["nodes", "--watch", "--count", "0"], "give a whole number of 1 or more"),
        (["nodes", "--count", "2"], "--count needs --watch"),
        (["bench", "--seconds", "0"], "give seconds"),
        (["bench", "--repeats", "4"], "give a whole number from 5"),
        (["doctor", "--port", "x"], "give a port"),
    ],
)
def test_bad_arguments_exit_with_2(monkeypatch, capsys, arguments, message):
    assert call(monkeypatch, *arguments) == 2
    assert message in capsys.readouterr().err


def test_help_and_version(monkeypatch, capsys):
    for command in "nodes", "doctor", "bench":
        assert call(monkeypatch, command, "--help") == 0
        assert "--json" in capsys.readouterr().out
    assert call(monkeypatch, "--version") == 0
    assert capsys.readouterr().out == f"clspan {VERSION}\n"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_has_left_is_no_error(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    settings = {"cwd": ROOT, "env": {**os.environ, "PYTHONUNBUFFERED": unbuffered}}
    with open(writer, "w") as output:
        done = subprocess.run([*COMMAND, "key"], stdout=output, stderr=subprocess.PIPE, **settings)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_bad_list_names_its_variable(monkeypatch):
    monkeypatch.setenv("CLSPAN_NODES", "a:b")
    assert "in CLSPAN_NODES, 'a:b'" in call(monkeypatch, "nodes")


def test_tables_let_no_escape_through():
    assert terminal.table([("a\x1b[2J\n\x9b", 1), ("é", 22)], numeric=[1]).splitlines() == [
        r"a\x1b[2J\n\x9b   1",
        "é               22",
    ]


def test_temperature_is_the_hottest_processor(tmp_path):
    assert status.temperature(tmp_path) is None
    for folder, files in {
        "thermal/thermal_zone0": {"type": "cpu-thermal", "temp": "48312"},
        "thermal/thermal_zone1": {"type": "gpu-thermal"},
        "hwmon/hwmon0": {"name": "nvme", "temp1_input": "70000"},
        "hwmon/hwmon1": {"name": "coretemp", "temp1_input": "51500", "temp2_input": "255000"},
    }.items():
        (tmp_path / folder).mkdir(parents=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(f"{text}\n")
    assert status.temperature(tmp_path) == 51.5


def test_the_known_answer_is_that_of_single_steps():
    seeds = states = np.arange(5, dtype=np.uint32)
    for steps in range(40):
        assert (known_answer._jump(seeds, steps) == states).all()
        states = states * np.uint32(1664525) + np.uint32(1013904223)


def test_counts_of_nodes():
    assert bench.node_counts(3) == [1, 2, 3]
    assert bench.node_counts(16) == [1, 2, 4, 8, 16]
    assert bench.node_counts(20) == [1, 2, 4, 8, 16, 20]


@pytest.mark.slow
def test_nodes_lists_devices_and_refusals(services, start_service, tmp_path):
    stranger = start_service(environment={"CLSPAN_KEY": str(tmp_path / "other.pem")})
    future = start_service(script=altered_node(tmp_path, "wire.py", "PROTOCOL = ", "PROTOCOL = 9"))
    addresses = [each.address for each in services]
    code, found = report("nodes", *addresses, stranger.address, future.address)
    assert code == 1
    assert [node["name"] for node in found["nodes"]] == ["a", "b"]
    for node in found["nodes"]:
        assert node["version"] == VERSION and node["load"] >= 0 and node["memory_in_use"] == 0
        assert node["devices"][0]["gflops"] > 0
    causes = {each["node"]: each["cause"] for each in found["unusable"]}
    assert causes == {stranger.address: "key", future.address: "protocol"}

    done = clspan("nodes", "--no-speed", CLSPAN_NODES=addresses[0])
    assert done.returncode == 0 and done.stdout.splitlines()[1].split()[:2] == ["a", addresses[0]]

    done = clspan("nodes", addresses[0], CLSPAN_KEY=tmp_path / "none.pem")
    assert done.returncode == 1 and "this machine has no usable one" in done.stdout
    assert not (tmp_path / "none.pem").exists()


@pytest.mark.systems
def test_a_node_that_knows_no_status_is_not_asked(start_service, tmp_path):
    old = start_service(script=altered_node(tmp_path, "session.py", '"extras"', '"other"'))
    code, found = report("nodes", "--watch", "--count", 1, "--interval", 0.1, old.address)
    assert code == 0 and found["nodes"][0]["load"] is None
    assert found["nodes"][0]["devices"][0]["busy"] is None


@pytest.mark.slow
def test_watch_shows_a_long_kernel_while_it_runs_and_whose_it_is(services):
    address, size = services[0].address, 3 << 20
    script = r"sys.argv[0] = '/home/ana/heat\x1b[2J\udcff.py'"
    with NodeScan(parse_addresses(address), ClusterKey()) as scan:
        lister, link = NodeLister(scan, measures=False), scan.context.fleet.devices[0].link

        def look():
            return lister.look()["nodes"][0]["devices"][0]

        def doing():
            return [(each["state"], each["kernel"]) for each in look()["masters"] or ()]

        def traffic():
            (device,) = scan.context.engine.call(lambda _: link.status())["devices"]
            return np.array([device["bytes_in"], device["bytes_out"]])

        assert look()["busy"] is None
        with Master(before=script) as master:
            master.connect(repr([address]))
            before = traffic()
            master(f"(x := cluster.array(np.ones({size}, np.uint8))).get().size")
            wait_until(lambda: (traffic() - before >= size).all())
            assert (traffic() - before < 1.01 * size).all()
            wait_until(lambda: doing() == [("idle", None)])

            master("(a := np.ones((8, 8), np.float32)).size")
            master("cluster.matmul(a, a).size")
            assert doing() == [("computing", "matmul")]

            master.send(f"cluster.program({ENDLESS!r}).f((1,), (1,), np.zeros(2, np.int32))")
            wait_until(lambda: doing() == [("computing", "f")] and look()["busy"] > 0.999)
            (owner,) = look()["masters"]
            assert (owner["user"], owner["pid"]) == (getpass.getuser(), master.process.pid)
            done = clspan("nodes", address, "--watch", "--count", 2, "--interval", 0.05)
        wait_until(lambda: not doing() and look()["busy"] == 0)
    assert done.returncode == 0 and "\x1b" not in done.stdout
    assert done.stdout.count(rf" heat\x1b[2J\udcff.py ({master.process.pid})") == 2


@pytest.mark.slow
def test_traffic_between_nodes_is_counted(cluster):
    def traffic():
        context = cluster._context
        links = [device.link for device in context.fleet.devices]
        answers = [context.engine.call(lambda _, link=link: link.status()) for link in links]
        return np.array(
            [[a["devices"][0][way] for way in ("bytes_in", "bytes_out")] for a in answers]
        )

    x = cluster.on("a").array(np.ones(1 << 19, np.uint8))
    first = "kernel void first(global const uchar *x, global int *y) { y[0] = x[y[0]]; }"
    before = traffic()
    run = cluster.on("b").program(first).first((1,), None, x, np.zeros(1, np.int32))
    (_, from_a), (to_b, _) = traffic() - before
    assert run.bytes_between_nodes and min(from_a, to_b) >= run.bytes_between_nodes


@pytest.mark.slow
def test_clspan_node_on_an_imitated_pi_is_watched_on_a_terminal(start_service, tmp_path):
    (vcgencmd := tmp_path / "vcgencmd").write_text("#!/bin/sh\necho throttled=0x50000\n")
    vcgencmd.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    as_command = ["sh", "-c", 'shift; exec "$0" -m master.cli node "$@"']
    pi = start_service("--name", "pi", prefix=as_command, environment=environment)
    reader, screen = pty.openpty()
    command = [*COMMAND, "nodes", pi.address, "--watch", "--interval", "0.05"]
    settings = {"cwd": ROOT, "env": {**os.environ, "TERM": "xterm"}, "stderr": subprocess.PIPE}
    with (
        subprocess.Popen(command, stdout=screen, **settings) as watch,
        open(reader, "rb", 0) as seen,
    ):
        os.close(screen)

        def await_frame(text):
            frames = b""
            while text not in frames.partition(b"\x1b[H")[2]:
                frames += seen.read(1 << 12)

        try:
            await_frame(b"pi: under-voltage and throttled earlier since boot")
            pi.process.send_signal(signal.SIGINT)
            await_frame(b"cannot use")
        finally:
            watch.send_signal(signal.SIGINT)
        threading.Thread(target=drain, args=(seen,), daemon=True).start()
        assert (watch.stderr.read(), watch.wait()) == (b"", 130)
    assert (
        pi.process.wait() == 0 and pi.log.endswith("stopped\n") and pi.log.count("listening") == 1
    )


def drain(terminal):
    with contextlib.suppress(OSError, ValueError):  # its writer has ended
        while terminal.read(1 << 12):
            pass


def test_clspan_node_has_the_options_of_the_service():
    done = clspan("node", "--duty", 2)
    assert done.returncode == 2 and "clspan node: error: --duty must be" in done.stderr


@pytest.mark.slow
def test_bench_reports_each_count(services):
    code, found = report("bench", "--seconds", 0.05, *(each.address for each in services))
    assert code == 0 and sorted(found["nodes"]) == ["a", "b"] and found["verdict"]
    for job in found["jobs"]:
        assert [run["nodes"] for run in job["runs"]] == [1, 2]
        assert job["runs"][0]["speed_up"] == 1 and job["limit"] != "network"
        assert all(run["speed_up"] == 1 for run in job["runs"] if run["nodes_used"] == 1)


@pytest.mark.slow
def test_wrong_results_are_refused(cluster, monkeypatch):
    monkeypatch.setattr(known_answer, "_SOURCE", known_answer._SOURCE.replace("= 0;", "= 1;"))
    with pytest.raises(KernelError, match="768 of 768 results"):
        known_answer.generate(cluster._context, 768, 3)
    matmul = bench_jobs.matmul
    monkeypatch.setattr(bench_jobs, "matmul", lambda *arguments: matmul(*arguments) + 1)
    with pytest.raises(KernelError, match="256 of 256 rows"):
        bench_jobs._multiply(cluster._context, 256)


@pytest.mark.systems
def test_watch_follows_nodes_that_come_and_go(tmp_path):
    with Lan() as lan, open(tmp_path / "out", "w") as output:
        home, other = lan.machine("10.77.0.1/24"), lan.machine("10.77.0.2/24")
        for command in "nodes", "bench":
            done = clspan(command, prefix=home.prefix, CLSPAN_INTERFACES="")
            assert done.returncode == 1 and not done.stdout and "no node was found" in done.stderr

        def shows(names):
            lines = (tmp_path / "out").read_text().split("\n")[:-1]
            nodes = json.loads(lines[-1])["nodes"] if lines else None
            return lines and [n["name"] for n in nodes if n["devices"][0]["gflops"]] == names

        options = "nodes", "--watch", "--json", "--interval", "0.2"
        command = [*home.prefix, "env", "CLSPAN_INTERFACES=", *COMMAND, *options]
        watch = subprocess.Popen(command, stdout=output, cwd=ROOT)
        lan.callback(watch.kill)
        wait_until(lambda: shows([]))
        service = other.service("--name", "late")
        wait_until(lambda: shows(["late"]))
        service.process.kill()
        wait_until(lambda: shows([]))
        watch.send_signal(signal.SIGINT)
        assert watch.wait(30) == 130


@pytest.mark.systems
def test_bench_blames_a_slow_link():
    with Lan() as lan:
        home, other = lan.machine("10.77.0.1/24"), lan.machine("10.77.0.2/24")
        lan.shape(other, 20e6)
        address = f"10.77.0.2:{other.service().port}"
        settings = {"prefix": home.prefix, "CLSPAN_INTERFACES": ""}
        code, found = report("bench", "--seconds", 0.6, address, **settings)
    assert code == 0 and [job["limit"] for job in found["jobs"]] == ["devices", "network"]
