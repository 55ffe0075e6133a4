"""A long call's bar, on a terminal, in a notebook and in a pipe."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest
from jupyter_client.manager import run_kernel
from services import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

BAR = r"matmul: +\d+%\|"


@pytest.fixture
def script(start_service):
    """The node idles so much that the call takes seconds on any machine."""
    address = start_service("--duty", 0.02, "--threads", 1).address
    return f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import master, numpy
with master.Cluster([{address!r}]) as cluster:
    n = 500
    while not cluster.last_run or cluster.last_run.kernel_seconds < 1.7:
        n = n * 5 // 4
        cluster.matmul(*numpy.ones((2, n, n), "f"))
"""


def on_a_terminal(script):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", 0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    return shown.decode()


def test_a_terminal_gets_a_bar(script):
    assert re.search(BAR, on_a_terminal(script))


def test_a_fit_shows_epoch_loss_and_rate(script):
    connect = script[: script.index("    n = 500")]
    fit = """    from master import nn
    net = nn.Sequential([nn.Dense(200), nn.Dense()], epochs=3, cluster=cluster)
    net.fit(numpy.ones((2000, 400), "f"), numpy.arange(2000) % 2)"""
    assert re.search(
        r"fit: +\d+%\|.*epoch [123]/3, loss \S+, [\d,]+ samples/s", on_a_terminal(connect + fit)
    )


def test_a_pipe_gets_none(script):
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert not re.search("%|elapsed", done.stdout + done.stderr)


def test_a_notebook_gets_a_bar(script):
    shown = []
    with run_kernel() as client:
        reply = client.execute_interactive(
            script, output_hook=lambda message: shown.append(message["content"].get("text", ""))
        )
    assert reply["content"]["status"] == "ok"
    assert re.search(BAR, "".join(shown))
