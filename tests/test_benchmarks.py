"""The benchmarks' harness, with contenders that report on themselves."""

import os
import time
from pathlib import Path

import psutil
import pytest
from comparison import comparison
from contender import Work, only
from services import wait_until

pytestmark = pytest.mark.slow


def describing_itself():
    def describe():
        cache = Path(os.environ["XDG_CACHE_HOME"])
        return os.getpid(), cache, list(cache.iterdir()), os.environ.get("OPENBLAS_CORETYPE")

    return only(Work(describe))


def with_one_good_configuration():
    def configure(name):
        return lambda threads: Work(
            lambda: time.sleep(0.3 * (name != "good") + 0.3 * (threads != 1)),
            lambda _: (name, threads),
        )

    return {name: configure(name) for name in ("default", "good")}


def test_each_side_starts_afresh_and_the_peer_rests_between_turns(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Nehalem")
    with comparison(threads=[1]) as sides:
        first, second = (
            sides.measure(describing_itself, describing_itself, rounds=1) for _ in "12"
        )
        (ours, our_cache, our_files, _), (peer, its_cache, its_files, core) = first.results
        wait_until(lambda: psutil.Process(peer).status() == psutil.STATUS_STOPPED)
        assert psutil.Process(ours).status() != psutil.STATUS_STOPPED
    assert our_cache != its_cache and our_files == its_files == [] and core is None
    assert first.cold and not second.cold
    assert not psutil.pid_exists(ours) and not psutil.pid_exists(peer)


def test_the_peer_is_timed_in_its_best_configuration():
    with comparison(threads=[2, 1]) as sides:
        outcome = sides.measure(describing_itself, with_one_good_configuration, rounds=1)
    assert outcome.results[1] == ("good", 1) and outcome.best == "good"
