"""`clspan doctor`, on machines that are broken in one way or another."""

import shutil
import signal
import socket
import subprocess
import threading

import pytest
from commands import clspan, free_port, report
from machines import Lan

from master.cli import doctor_network
from master.cli.doctor_findings import Check, Finding
from node.keys import ClusterKey


def doctor(*arguments, **settings):
    """The exit code, and the checks that found something wrong."""
    code, found = report("doctor", "--port", free_port(), *arguments, **settings)
    wrong = [each for each in found["checks"] if each["status"] != "ok"]
    assert found["ok"] == (code == 0) and all(each["fix"] for each in wrong)
    return code, {(each["check"], each["status"]): each for each in wrong}


@pytest.fixture
def no_driver(tmp_path):
    (tmp_path / "broken.icd").write_text("libnothing.so\n")
    return {"OCL_ICD_VENDORS": tmp_path / "broken.icd"}


@pytest.fixture
def alone():
    """The settings for a machine on an empty network."""
    with Lan() as lan:
        yield {"prefix": lan.machine("10.77.0.1/24").prefix, "CLSPAN_INTERFACES": ""}


def test_a_check_neither_hangs_nor_raises():
    def raises():
        yield Finding("x", "ok", "so far")
        raise KeyError("odd")

    assert [each.status for each in Check("x", raises, 60, "fix").findings()] == ["ok", "failed"]
    release = threading.Event()
    (finding,) = Check("x", lambda: [release.wait()], 0.01, "fix").findings()
    release.set()
    assert finding == ("x", "failed", "no answer in 0.01 s", "fix")


def test_key_files(tmp_path, monkeypatch):
    def examine():
        (finding,) = doctor_network.key_file([])
        return finding

    path = tmp_path / "key.pem"
    monkeypatch.setenv("CLSPAN_KEY", str(path))
    assert examine().status == "ok" and not path.exists()
    ClusterKey()
    for mode, status in (0o600, "ok"), (0o640, "ok"), (0o644, "failed"), (0o660, "failed"):
        path.chmod(mode)
        assert examine().status == status
    path.write_text("rubbish")
    assert "holds no certificate" in examine().detail
    monkeypatch.setenv("CLSPAN_KEY", str(tmp_path))
    assert "is not a file" in examine().detail


@pytest.mark.slow
def test_a_healthy_cluster(services):
    done = clspan("doctor", "--port", services[0].port, services[0].address)
    assert done.returncode == 0, done.stdout
    for text in "served by the node a", "a/cpu0 gives", "local-0/cpu0 gives", "warnings: 0":
        assert text in done.stdout


@pytest.mark.slow
def test_a_master_needs_no_driver(services, no_driver):
    code, wrong = doctor(services[0].address, **no_driver)
    assert code == 0 and set(wrong) == {("driver", "warning")}


@pytest.mark.systems
def test_bad_variables(no_driver):
    code, wrong = doctor(CLSPAN_NODES="a:b", CLSPAN_INTERFACES="eth0", **no_driver)
    assert code == 1 and set(wrong) == {(c, "failed") for c in ("node", "interfaces", "driver")}


@pytest.mark.systems
def test_another_key(services, no_driver, tmp_path):
    key, node = ClusterKey(tmp_path / "other.pem").path, services[0]
    code, wrong = doctor("--port", node.port, node.address, CLSPAN_KEY=key, **no_driver)
    assert code == 1
    assert "another cluster key" in wrong["node", "failed"]["detail"]
    assert "another cluster key" in wrong["port", "failed"]["detail"]


@pytest.mark.systems
def test_a_silent_program_has_the_port(no_driver):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        _, wrong = doctor("--port", port, f"127.0.0.1:{port}", **no_driver)
    assert "is taken by a program" in wrong["port", "failed"]["detail"]
    assert "does not answer" in wrong["node", "failed"]["detail"]


@pytest.mark.systems
def test_a_frozen_node(start_service, no_driver):
    service = start_service()
    address = service.address
    service.process.send_signal(signal.SIGSTOP)
    assert ("node", "failed") in doctor(address, **no_driver)[1]


@pytest.mark.systems
def test_a_device_that_takes_too_long(services):
    code, wrong = doctor("--timeout", 0.01, services[0].address)
    assert code == 1 and "no answer in" in wrong["kernel", "failed"]["detail"]


@pytest.mark.systems
def test_having_no_nodes_is_fine(alone):
    assert doctor(**alone) == (0, {})


@pytest.mark.systems
def test_no_linker(alone, tmp_path):
    prefix = [*alone.pop("prefix"), "env", f"PATH={tmp_path}"]
    code, wrong = doctor(prefix=prefix, **alone)
    assert code == 1 and wrong["driver", "failed"]["fix"].endswith("binutils gcc libc6-dev")


@pytest.mark.systems
@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
@pytest.mark.parametrize(
    ("call", "message"),
    [("abort()", "killed by signal 6"), ("pause()", "did not list its devices")],
)
def test_a_driver_that_crashes_or_hangs(alone, tmp_path, call, message):
    source = "#include <stdlib.h>\n#include <unistd.h>\n"
    source += f"__attribute__((constructor)) void load(void) {{ {call}; }}"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=source, text=True, check=True)
    (tmp_path / "driver.icd").write_text(f"{tmp_path / 'driver.so'}\n")
    code, wrong = doctor(OCL_ICD_VENDORS=tmp_path / "driver.icd", **alone)
    assert code == 1 and message in wrong["driver", "failed"]["detail"]


@pytest.mark.systems
def test_an_unreadable_key(alone, no_driver, tmp_path):
    (key := ClusterKey(tmp_path / "key.pem").path).chmod(0)
    prefix = [*alone.pop("prefix"), "setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    _, wrong = doctor(prefix=prefix, CLSPAN_KEY=key, **alone, **no_driver)
    assert "Permission denied" in wrong["key", "failed"]["detail"]


@pytest.mark.systems
def test_a_program_keeps_the_multicast_port():
    with Lan() as lan:
        machine = lan.machine("10.77.0.1/24")
        with machine.call(lambda: socket.socket(type=socket.SOCK_DGRAM)) as holder:
            holder.bind(("", 5353))
            code, wrong = doctor(prefix=machine.prefix, CLSPAN_INTERFACES="")
    assert code == 0 and "cannot share UDP port 5353" in wrong["discovery", "warning"]["detail"]
