"""What `clspan bench` concludes from given samples."""

import math
import random

import pytest

from master.cli import bench_machines
from master.cli.bench_link import LinkProbe
from master.cli.bench_machines import RestSample
from master.cli.bench_verdicts import JobSample, LinkSample, Spread, judge, verdict

STEADY = 1.0, 1.01, 0.99, 1.02, 0.98
NOISY = 1.0, 1.6, 0.7, 1.3, 0.8
QUIET, LOADED = [RestSample(0.1, 4, 3.0)] * 5, [RestSample(2.0, 2, 5.0)] * 5


def runs(seconds, used=1, kernels=0.9, megabytes=0, noise=STEADY):
    return [JobSample(seconds * n, kernels * seconds * n, used, megabytes * 1e6, 0) for n in noise]


def link(megabytes=100, use=0.1, is_loopback=False, noise=STEADY):
    return [LinkSample(megabytes * 1e6 * n, use, is_loopback) for n in noise]


def test_more_samples_leave_out_more_outliers():
    assert Spread.of(range(5)) == (0, 2, 4)
    assert Spread.of(range(8)) == (1, 3.5, 6)
    assert Spread.of(range(11)) == (2, 5, 8)


@pytest.mark.parametrize(
    ("several", "gain", "speed_up", "words"),
    [
        (runs(0.5, used=2), "faster", 2, "2.00 times as fast"),
        (runs(2, used=2), "slower", 0.5, "is slower"),
        (runs(1 / 1.45), "one node", 1, "no speed-up"),
        (runs(0.5)[:3] + runs(0.5, used=2)[:2], "one node", 1, "no speed-up"),
        (runs(0.7, used=2, noise=NOISY), "unclear", 1, "beyond the noise"),
        (runs(0.95, used=2), "unclear", 1, "beyond the noise"),
        (runs(0.3, used=2), "unclear", 1, "disturbed"),
    ],
)
def test_gains(several, gain, speed_up, words):
    row = judge(2, several, runs(1), link())
    assert (row["gain"], row["speed_up"]) == (gain, speed_up) and words in verdict("x", row)[0]


@pytest.mark.parametrize("repeats", [5, 8, 20])
def test_noise_alone_seldom_passes_for_a_gain_or_a_loss(repeats):
    rng = random.Random(repeats)

    def noisy(used):
        return runs(1, used, noise=[rng.lognormvariate(0, 0.4) for _ in range(repeats)])

    gains = [judge(2, noisy(2), noisy(1), link())["gain"] for _ in range(300)]
    assert gains.count("unclear") >= 0.97 * len(gains)


@pytest.mark.parametrize(
    ("kernels", "megabytes", "probes", "limit"),
    [
        (0.9, 10, link(), "devices"),
        (0.2, 90, link(), "network"),
        (0.1, 10, link(), "overhead"),
        (0.2, 90, link(is_loopback=True), "copying"),
        (0.2, 90, link(use=0.8), "copying"),
        (0.2, 90, link(use=math.inf), "copying"),
        (0.6, 61, link(), "unclear"),
        (0.6, 70, link(noise=NOISY), "unclear"),
        (0.3, 20, link(), "unclear"),  # on the edge of overhead
        (0.2, 300, link(), "unclear"),  # the job outran the probe
    ],
)
def test_limits(kernels, megabytes, probes, limit):
    samples = runs(1, kernels=kernels, megabytes=megabytes)
    row = judge(1, samples, samples, probes)
    (words,) = verdict("x", row)
    assert row["limit"] == limit and ("The network limits" in words) == (limit == "network")


def test_sending_and_then_receiving_is_no_overhead():
    samples = [run._replace(bytes_received=40e6) for run in runs(1, kernels=0.01, megabytes=45)]
    assert judge(1, samples, samples, link())["limit"] == "network"


@pytest.mark.parametrize(
    ("cores_used", "machine", "limit"),
    [(0.2, QUIET, "network"), (0.2, LOADED, "copying"), (0.02, LOADED, "network")],
)
def test_a_loaded_machine_needs_stronger_evidence_against_the_network(cores_used, machine, limit):
    probe = LinkProbe(100e6, {"a": cores_used}, is_loopback=False).sample({"a": machine})
    samples = runs(1, kernels=0.2, megabytes=90)
    assert judge(1, samples, samples, [probe] * 5)["limit"] == limit


def test_warnings():
    assert not bench_machines.warnings({"a": QUIET[:3] + [RestSample(4, 4, 4)] * 2})
    shared, hot = (
        QUIET[0]._replace(has_other_master=True),
        RestSample(0, 4, 0, False, ["throttled"]),
    )
    load, master, heat = bench_machines.warnings({"a": LOADED, "b": [shared], "c": [*QUIET, hot]})
    assert "a (2.0 of 2 cores)" in load and "using b" in master and "c reported throttled" in heat
