"""Starting and stopping nodes, their options, and their drivers."""

import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from machines import ENDLESS, Master, has_ended
from services import ROOT, oclgrind_library, wait_until

from master import Cluster
from node import drivers
from node.service import memory_size, parse_options

SPIN = f"cluster.program({ENDLESS!r}).f((1,), (1,), np.zeros(2, np.int32))"


@pytest.fixture(scope="module")
def pocl():
    """The ICD file of each PoCL."""
    files = [file for file in drivers._driver_files() if "pocl" in file.name]
    if not files:
        pytest.skip("PoCL is not among the drivers")
    return files


@pytest.fixture
def vendors(tmp_path, monkeypatch):
    folder = tmp_path / "vendors"
    folder.mkdir()
    monkeypatch.setenv("OCL_ICD_VENDORS", str(folder))
    return folder


def failure(*options, **environment):
    """What `python -m node.service` says when it cannot start."""
    result = subprocess.run(
        [sys.executable, "-m", "node.service", "--port", "0", *map(str, options)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def busy_descendants(process):
    """Waits until one of them has computed for longer than starting up takes."""

    def is_busy(child):
        try:
            return child.cpu_times().user > 1.2
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: any(map(is_busy, descendants(process))))
    return descendants(process)


def test_a_first_start(start_service, tmp_path):
    key = tmp_path / "cluster.pem"
    options = "--name", "étagère 1", "--threads", 1, "--memory", "64M"
    service = start_service(*options, environment={"CLSPAN_KEY": str(key)})
    address = service.address
    assert not service.workers
    assert psutil.Process(service.process.pid).memory_info().rss < 60e6
    with Cluster([address], key=key) as cluster:
        assert [(node.name, node.memory) for node in cluster.nodes] == [("étagère 1", 64 << 20)]
    wait_until(lambda: "master 127.0.0.1 left" in service.log)
    assert "--port" in failure("--port", service.port)
    assert service.stop() == 0
    story = f"made a new cluster key, {key}.*scp.*device 0: .*listening.*connected.*stopped\n$"
    assert re.search(story, service.log, re.DOTALL)
    assert "Traceback" not in service.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["TERM", "KILL"])
@pytest.mark.slow
def test_stopping_in_a_kernel_leaves_no_worker(start_service, number):
    service = start_service("--threads", 1)
    with Master() as master:
        master.connect(repr([service.address]))
        master.send(SPIN)
        workers = busy_descendants(service.process)
        service.process.send_signal(number)
        assert service.process.wait() == (0 if number == signal.SIGTERM else -number)
        wait_until(lambda: all(map(has_ended, workers)))
    assert "Traceback" not in service.log


@pytest.mark.slow
def test_local_nodes_end_when_their_master_is_killed():
    with Master() as master:
        master("(cluster := Cluster.local(2)).nodes")
        master("(os := __import__('os'), time := __import__('time'))")
        # A forked child keeps the nodes' sockets open.
        bystander = master("os.fork() or (time.sleep(200), os._exit(0))")
        try:
            master.send(SPIN)
            nodes = [each for each in busy_descendants(master.process) if each.pid != bystander]
            master.process.kill()
            wait_until(lambda: all(map(has_ended, nodes)))
        finally:
            os.kill(bystander, signal.SIGKILL)


@pytest.mark.parametrize("victim", ["service", "killed service", "master"])
def test_stopping_while_a_driver_hangs(start_service, vendors, victim):
    os.mkfifo(vendors / "hangs.icd")
    with Master() if victim == "master" else start_service() as owner:
        if victim == "master":
            owner.send("Cluster.local()")
        wait_until(lambda: len(descendants(owner.process)) > (victim == "master"))
        with open(vendors / "hangs.icd", "w"):  # returns once the loader is reading it
            processes = descendants(owner.process)
            owner.process.send_signal(signal.SIGTERM if victim == "service" else signal.SIGKILL)
            wait_until(lambda: all(map(has_ended, processes)), drivers._PROBE_SECONDS * 0.8)


@pytest.mark.parametrize(
    "options",
    [
        "--port=-1",
        "--port=65536",
        "--threads=0",
        "--duty=0",
        "--duty=nan",
        "--duty=2",
        "--name=",
        "--name=a\nb",
        "--memory=lots",
        "--memory=512",
        "--memory=1e99G",
    ],
)
def test_bad_options_are_named(options, capsys):
    with pytest.raises(SystemExit):
        parse_options([options])
    assert options.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_memory_sizes():
    sizes = {"512M": 512 << 20, "1.5GiB": 3 << 29, "2GB": 2 * 10**9, "1e7": 10**7}
    assert {text: memory_size(text) for text in sizes} == sizes


@pytest.mark.parametrize("interfaces", ["eth0", "0.0.0.0"])
def test_bad_interfaces_are_named(interfaces):
    assert "CLSPAN_INTERFACES" in failure(CLSPAN_INTERFACES=interfaces)


def test_broken_drivers_hide_no_other(pocl, vendors, monkeypatch):
    monkeypatch.setattr(drivers, "_driver_files", lambda: [*sorted(vendors.iterdir()), *pocl])
    expected = {"garbage": "no usable device", "hangs": "did not list"}
    (vendors / "garbage.icd").write_bytes(bytes(range(1, 256)))
    os.mkfifo(vendors / "hangs.icd")
    if shutil.which("cc"):
        library = vendors.parent / "crash.so"
        source = b"__attribute__((constructor)) void f(void) { *(volatile int *)0 = 0; }"
        subprocess.run(["cc", "-shared", "-xc", "-o", library, "-"], input=source, check=True)
        (vendors / "crashes.icd").write_text(f"{library}\n")
        expected["crashes"] = "killed by signal"
    collect = drivers._collect

    def impatient(deadline, environment, *probe):
        hangs = environment["OCL_ICD_VENDORS"].endswith("hangs.icd")
        return collect(0 if hangs else deadline, environment, *probe)

    monkeypatch.setattr(drivers, "_collect", impatient)
    (device,), problems = drivers.find_devices(1, None)  # one, however many PoCLs there are
    assert (device.traits["platform"], device.traits["compute_units"]) == (drivers.POCL, 1)
    for name, text in expected.items():
        assert any(f"{name}.icd" in problem and text in problem for problem in problems)


def test_choosing_among_drivers(pocl, vendors, monkeypatch):
    if not oclgrind_library():
        pytest.skip("Oclgrind is not installed")
    twice = [vendors / "a.icd", vendors / "b.icd"]
    for file in twice:
        file.write_text(f"{oclgrind_library()}\n")
    probes = drivers._probe([{"OCL_ICD_VENDORS": str(file)} for file in [pocl[0], *twice]])
    monkeypatch.setattr(drivers, "_probe", lambda _: probes)

    def platforms(wanted):
        return [device.traits["platform"] for device in drivers.find_devices(1, wanted)[0]]

    assert platforms(None) == platforms("0, OCLGRIND") == [drivers.POCL, "Oclgrind"]
    assert platforms("pocl") == [drivers.POCL]
    assert platforms("1") == ["Oclgrind"]
    with pytest.raises(drivers.NoDeviceError, match=r"no device matches 'fpga'.*1: Oclgrind"):
        platforms("fpga")


@pytest.mark.slow
def test_a_user_with_no_cache_folder_can_run_nodes(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with Master() as master:
        assert master("doubled(cluster := Cluster.local())")
        master("cluster.close()")
    assert not list(tmp_path.glob("clspan-*"))


def test_a_missing_driver_gives_the_command(tmp_path):
    assert "apt install pocl-opencl-icd" in failure(OCL_ICD_VENDORS=str(tmp_path / "missing.icd"))


def test_a_missing_linker_gives_the_command(pocl, tmp_path):
    message = failure(PATH=str(tmp_path), OCL_ICD_VENDORS=str(pocl[-1]))
    assert "apt install binutils" in message
    assert "install a driver" not in message


def test_a_missing_package_gives_the_command():
    command = [sys.executable, "-I", "-S", ROOT / "node/service.py"]
    message = subprocess.run(command, capture_output=True, text=True).stderr
    assert f"pip install -r {ROOT / 'node/requirements.txt'}" in message
