"""Whenever a signal reaches a node, and however often, it ends quietly and leaves nothing."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from services import ROOT, Service, wait_until

from master import Cluster
from master.launch.local import LocalNodes
from master.net.addresses import Address
from master.net.dial import dial
from node import hosted
from node.keys import ClusterKey

pytestmark = pytest.mark.slow

INT, TERM, HUP = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
MOMENTS = [
    ("call module_from_spec", INT),  # before anything is imported
    ("return mkdtemp", TERM),
    ("return _execute_child", INT),  # a driver's probe has just started
    ("return survey", HUP),
    ("call rmtree", TERM),  # the probe is being cleared away
    ("call _shutdown", TERM),  # the interpreter exits, and is about to call its atexit callbacks
]


@pytest.fixture
def leftovers(tmp_path, monkeypatch):
    """Nodes get a cache that they cannot write, so they make a temporary one."""
    (temporary := tmp_path / "temporary").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file/cache"))
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)

    def is_a_node(process):
        with contextlib.suppress(psutil.Error):
            is_ours = process.environ().get("TMPDIR") == str(temporary)
            return is_ours and process.pid != os.getpid()

    def list_them():
        wait_until(lambda: not any(map(is_a_node, psutil.process_iter())))
        return os.listdir(temporary)

    yield list_them


def run_service(_):
    with Service() as service:
        wait_until(lambda: service.process.poll() is not None or "listening" in service.log)
        service.stop()
        sys.stderr.write(service.log)


def run_private(_):
    nodes = LocalNodes(1)
    with contextlib.suppress(OSError, ValueError):
        session = nodes.start(0)
        session.pipe.close()
        session.control.close()
    nodes._processes[0].wait()


def run_hosted(record):
    key = ClusterKey()
    place = hosted.ensure(hosted.Request(key.path.read_text(), str(record), os.getpid(), "worker"))
    with contextlib.suppress(KeyError, OSError):
        session = dial([Address("127.0.0.1", place["port"])], key)
        session.pipe.close()
        session.control.close()


@pytest.mark.parametrize(("moment", "number"), MOMENTS)
@pytest.mark.parametrize(
    ("word", "run"), [("service.py", run_service), ("private", run_private), ("hosted", run_hosted)]
)
def test_signals_at_any_moment(leftovers, tmp_path, monkeypatch, capfd, word, run, moment, number):
    shutil.copy(ROOT / "tests/portability/signal_at.py", tmp_path / "sitecustomize.py")
    note, record = tmp_path / "signalled", tmp_path / "record"
    settings = {"SIGNAL": int(number), "SIGNAL_AT": moment, "SIGNAL_PROCESS": word}
    for name, value in {**settings, "SIGNAL_NOTE": note, "PYTHONPATH": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    run(record)
    assert leftovers() == [] and note.exists() and not record.exists()
    errors = capfd.readouterr().err
    assert "Traceback" not in errors and "Exception" not in errors, errors


@pytest.mark.parametrize("script", [ROOT / "node/service.py", "-mnode.service"], ids=["file", "-m"])
def test_a_busy_service_under_a_stream_of_signals(leftovers, script):
    with Service(script=script, environment={"PYTHONPATH": str(ROOT)}) as service:
        cluster = Cluster([service.address])
        kernel = cluster.program("kernel void one(global int *x) { x[0] = 1; }").one
        kernel((1,), None, np.zeros(1, np.int32))
        assert service.workers
        while service.process.poll() is None:
            for number in INT, TERM, HUP:
                service.process.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                service.process.wait(0.002)
        cluster._shut_down()
        assert service.process.returncode == 0 and service.log.endswith("stopped\n"), service.log
        assert "Traceback" not in service.log and leftovers() == []


def test_under_nohup_a_hang_up_is_ignored(start_service):
    service = start_service(prefix=["nohup"])
    address = service.address
    service.process.send_signal(HUP)
    with Cluster([address]) as cluster:
        assert cluster.nodes and service.process.poll() is None
