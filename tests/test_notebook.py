"""Clusters in a real Jupyter kernel."""

import os
import time

import nbformat
import psutil
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from services import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

PRELUDE = """
import asyncio, threading
import numpy as np
from master import Cluster, nn

a = np.ones((8, 8), "f")
BULK = [[n] for n in range(50_000)]
SPIN = "kernel void spin(volatile global int *x) { while (x[0]); }"

def network(cluster, epochs=1):
    return nn.Sequential([nn.Dense(2)], epochs=epochs, cluster=cluster)

def fail(*held):
    raise ZeroDivisionError
"""


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, interrupt_at=None):
        """Returns the name of the cell's error, if it has one."""

        def hear(message):
            nonlocal interrupt_at
            text = message["content"].get("text", "")
            assert "Error in callback" not in text
            if interrupt_at and interrupt_at in text:
                interrupt_at = None
                self.manager.interrupt_kernel()

        reply = self.client.execute_interactive(
            code, output_hook=hear, timeout=120, stop_on_error=False
        )
        return reply["content"].get("ename")

    def nodes(self):
        children = psutil.Process(self.manager.provisioner.pid).children()
        return len(children)

    def await_nodes(self, count):
        deadline = time.monotonic() + 30
        while self.nodes() > count and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.nodes() == count


@pytest.fixture(scope="module", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        yield


@pytest.fixture(scope="module")
def notebook(environment):
    manager, client = start_new_kernel()
    try:
        notebook = Notebook(manager, client)
        assert not notebook.run(PRELUDE)
        yield notebook
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_running_a_cell_again_leaves_no_nodes_behind(notebook):
    cell = """
cluster = Cluster.local(2)
x, program, net = cluster.array(a), cluster.program(SPIN), network(cluster)
"""
    for ending, error in [
        ("cluster", None),
        ("net.fit(a, np.arange(8) % 2)", None),
        ("fail(cluster, x, program)", "ZeroDivisionError"),
        ("{'all': [cluster.on('local-0'), x, program.spin, net], 'bulk': BULK}", None),
        ("program.spin((1,), None, cluster.zeros(1, 'i')).wait()", None),
        ("", None),
    ]:
        assert notebook.run(cell + ending) == error
        notebook.await_nodes(2)
    assert not notebook.run("assert _.work and (x.get() == 1).all()")
    assert not notebook.run("del x, program, net")


def test_a_cluster_stays_open_while_anything_but_history_holds_it(notebook):
    assert not notebook.run("old = Cluster.local(); kept = old.array(a); kept, old")
    assert not notebook.run("del old; cluster = Cluster.local()")
    for move in [
        "kept = lambda array=kept: array",
        "box = np.empty(1, object); box[0] = kept(); del kept",  # the collector cannot see into it
        """
def hold(box):
    array, box[0] = box[0], None
    taken.set(), wanted.wait()
    box[0] = array
taken, wanted = threading.Event(), threading.Event()
thread = threading.Thread(target=hold, args=[box])
thread.start(); taken.wait();""",
        "wanted.set(); thread.join(); _ = box[0]; del box",
        "assert (_.get() == 1).all()",
    ]:
        assert not notebook.run(move)
        notebook.await_nodes(2)
    assert not notebook.run("del _")
    notebook.await_nodes(1)


def test_it_works_in_the_event_loop_and_an_interrupt_cancels(notebook):
    awaited = """
product = await asyncio.wrap_future(cluster.submit(cluster.matmul, a, a))
assert (product == 8).all() and (cluster.matmul(a, a) == 8).all()
"""
    assert not notebook.run("cluster = Cluster.local()" + awaited)
    for endless, bar in [
        ("cluster.program(SPIN).spin((1,), None, np.ones(1, 'i'))", "spin:"),
        ("network(cluster, 10**8).fit(a, np.arange(8) % 2)", "fit:"),
    ]:
        assert notebook.run(endless, interrupt_at=bar) == "KeyboardInterrupt"
        assert not notebook.run(awaited)


def test_the_tour_runs():
    tour = nbformat.read(ROOT / "samples" / "tour.ipynb", 4)
    cells = [cell for cell in tour.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    NotebookClient(tour, timeout=200).execute()
    outputs = [output for cell in cells for output in cell.outputs]
    pages = "".join(each.get("data", {}).get("text/html", "") for each in outputs)
    for expected in "2 devices on 2 nodes", "Plan for laplace", "<svg", "closed":
        assert expected in pages
    printed = "".join(each.get("text", "") for each in outputs)
    assert "The hottest point is at 0.074" in printed and "Warning" not in printed
