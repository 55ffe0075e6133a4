"""Telling a node's link from the master's own, on an imaginary clock."""

import contextlib
import time

import pytest

from master.net.speeds import Trunk
from master.plan.rates import Rate
from node.wire import UPLOAD


@pytest.fixture
def send(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def send(trunk, links, speed, times=6):
        """To all the links at once, each at that speed."""
        for _ in range(times):
            with contextlib.ExitStack() as stack:
                for link in links:
                    stack.enter_context(trunk.carrying(UPLOAD, 4_000_000, link))
                now[0] += 4e6 / speed
        return now

    return send


def test_a_crowded_trunk_does_not_make_links_seem_slow(send):
    trunk, links = Trunk(), [Rate() for _ in range(8)]
    send(trunk, links[:1], 12e6)
    send(trunk, links, 1.5e6)
    speeds = [link.current(trunk.untried_link(), time.monotonic()) for link in links]
    assert speeds == pytest.approx([12e6] * 8, rel=0.05)
    assert trunk.bytes_per_second == pytest.approx(12e6, rel=0.05)


def test_a_wide_trunk_is_found_out(send):
    trunk, links = Trunk(), [Rate() for _ in range(8)]
    send(trunk, links[:1], 12e6)
    send(trunk, links, 12e6)
    assert trunk.bytes_per_second == pytest.approx(96e6, rel=0.05)


def test_a_link_that_slows_is_noticed_and_later_given_another_chance(send):
    trunk, link = Trunk(), Rate()
    send(trunk, [link], 100e6)
    now = send(trunk, [link], 10e6, times=10)
    assert link.current(0, time.monotonic()) == pytest.approx(10e6, rel=0.05)
    now[0] += 1000
    assert not link.current(0, time.monotonic())
