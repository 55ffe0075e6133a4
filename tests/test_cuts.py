"""Cutting networks into stages, against every cut that there is. The networks are seeded."""

import itertools
import math
import random
from typing import NamedTuple

import pytest

from master.plan.cuts import Candidate, StageCutter
from master.plan.micro_batches import deal_batches, sizes_up_to
from master.plan.pipelines import layer_needs, loading_peak, stage_needs, to_hold_first
from master.plan.regions import Region
from master.plan.tasks import OUTPUT, Derived, Launch, Port, Read, Scratch, Source

SEEDS = range(40)
FAST_LINK = 1e15


class Node(NamedTuple):
    launches: list
    work: float
    live: tuple


def launch(*arguments):
    return Launch(Source(""), "layer", (1,), (1,), arguments)


def raw(name, nbytes):
    return Read(name, Region.span(0, nbytes))


def packed(name, nbytes):
    return Derived(nbytes, launch(raw(name, nbytes), OUTPUT), lasting=True)


def chain(weights, work=None, values=None):
    """What each layer needs, if it reads these weights and the result of the one before."""
    count = len(weights)
    values = [Scratch(n % 2, size) for n, size in enumerate(values or [1] * (count - 1))]
    ends = [Port(0, 1), *values, Port(1, 1)]
    nodes = [
        Node([launch(ends[n], ends[n + 1], *own)], work[n] if work else 1, tuple(values[n : n + 1]))
        for n, own in enumerate(weights)
    ]
    return layer_needs(nodes, 1, 1)


def even(count, size=1000):
    return chain([[packed(n, size)] for n in range(count)])


def device(layers, memory, rate=1, held=(), link=FAST_LINK):
    return Candidate(layers, rate, link, memory, 1 << 30, held)


def lengths(cut):
    return {name: len(cost.layers) for name, cost in cut.items()}


def seeded(seed):
    """A network in which some layers share weights, and three unlike devices."""
    rng = random.Random(seed)
    sizes = [rng.randrange(10, 1000) for _ in range(rng.randrange(3, 9))]
    names = [rng.choice([n, n, n, 0]) for n in range(len(sizes))]
    weights = [[rng.choice([raw, packed, packed])(n, sizes[n])] for n in names]
    values = [rng.randrange(1, 30) for _ in sizes[1:]]
    layers = chain(weights, [rng.uniform(1, 9) for _ in sizes], values)
    memories = (int(sum(sizes) * rng.uniform(0.3, 1)) for _ in "abc")
    return layers, {n: device(layers, size, rng.uniform(1, 3)) for n, size in zip("abc", memories)}


def every_cut(layers, devices):
    for count in range(1, len(devices) + 1):
        for inner in itertools.combinations(range(1, len(layers)), count - 1):
            parts = list(map(range, (0, *inner), (*inner, len(layers))))
            needs = [stage_needs([layers], part).memory(1) for part in parts]
            for order in itertools.permutations(devices, count):
                if all(need <= devices[name].memory for name, need in zip(order, needs)):
                    yield dict(zip(order, parts))


def pace(layers, devices, cut):
    return max(sum(layers[n].work for n in own) / devices[name].rate for name, own in cut.items())


def arrays(layers, part):
    return {weight.array for n in part for weight in layers[n].weights}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cut_is_found_if_any_fits(seed):
    layers, devices = seeded(seed)
    possible, found = list(every_cut(layers, devices)), StageCutter(devices).pipelines()
    assert bool(found) == bool(possible)
    assert sum(map(len, found)) == len({name for cut in found for name in cut})
    cuts = [{name: cost.layers for name, cost in cut.items()} for cut in found]
    for cut in cuts:
        assert cut in possible and [n for own in cut.values() for n in own] == [*range(len(layers))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_cut_is_near_the_fastest_that_leaves_memory_free(seed):
    layers, devices = seeded(seed)
    larger = {name: each._replace(memory=2 * each.memory + 2000) for name, each in devices.items()}
    spare = {name: each._replace(memory=0.75 * each.memory - 200) for name, each in larger.items()}
    ours = {name: cost.layers for name, cost in StageCutter(larger).pipelines()[0].items()}
    least = min(pace(layers, larger, cut) for cut in every_cut(layers, spare))
    assert pace(layers, larger, ours) <= 1.05 * least


@pytest.mark.parametrize("seed", SEEDS)
def test_other_rates_move_no_weight(seed):
    (layers, devices), rng = seeded(seed), random.Random(seed)
    devices = {name: each._replace(memory=2 * each.memory + 2000) for name, each in devices.items()}
    cut = StageCutter(devices).pipelines()[0]
    held = {name: arrays(layers, cost.layers) for name, cost in cut.items()}
    later = {n: devices[n]._replace(rate=10 ** rng.uniform(-2, 2), held=held[n]) for n in cut}
    for name, cost in StageCutter(later).refit(list(cut)).items():
        assert arrays(layers, cost.layers) <= held[name]


def test_stages_follow_speed_as_far_as_memory_allows():
    layers = even(12)
    for memory, expected in (20_000, 8), (7500, 6):
        devices = {"fast": device(layers, memory, 4), **dict.fromkeys("ab", device(layers, 9000))}
        (cut, *_) = StageCutter(devices).pipelines()
        assert lengths(cut)["fast"] == expected


def test_a_stage_leaves_memory_free_where_that_costs_no_time():
    layers = chain([[raw(n, 1000)] for n in range(11)], work=[1] * 10 + [20])
    assert len(StageCutter(dict.fromkeys("abc", device(layers, 20_000))).pipelines()[0]) == 2
    assert len(StageCutter(dict.fromkeys("abc", device(layers, 10_100))).pipelines()[0]) == 3


def test_only_what_stays_is_counted():
    """Room for 40% of the weights holds a third of them."""
    layers = even(72)
    (cut,) = StageCutter(dict.fromkeys("abc", device(layers, 72 * 400))).pipelines()
    assert lengths(cut) == dict.fromkeys("abc", 24)


def test_a_large_layer_is_packed_first_on_the_device_with_room():
    layers = chain([[packed(n, 5000 if n == 4 else 1000)] for n in range(9)])
    devices = {"large": device(layers, 10_000), **dict.fromkeys("ab", device(layers, 5500))}
    (cut,) = StageCutter(devices).pipelines()
    assert list(cut)[1] == "large" and cut["large"].layers == range(3, 6)


def test_a_slow_link_is_crossed_where_least_is_live():
    layers = chain([[packed(n, 1000)] for n in range(6)], values=[90, 1, 90, 90, 90])
    (cut, *_) = StageCutter(dict.fromkeys("ab", device(layers, 6000, link=10))).pipelines()
    assert sorted(lengths(cut).values()) == [2, 4]


def test_devices_that_a_pipeline_cannot_use_form_another():
    layers = even(4)
    found = StageCutter(dict.fromkeys("abcdefg", device(layers, 3800))).pipelines()
    assert list(map(len, found)) == [4, 2]


def test_a_device_that_does_not_pay_gets_a_stage_only_if_all_must():
    layers = even(12)
    devices = {"slow": device(layers, 9000, 0.01), **dict.fromkeys("ab", device(layers, 9000))}
    assert lengths(StageCutter(devices).pipelines()[0]) == {"a": 6, "b": 6}
    assert lengths(StageCutter(devices, uses_all=True).pipelines()[0])["slow"] == 1


@pytest.mark.parametrize("lost", range(4))
@pytest.mark.parametrize(("newcomers", "most"), [(0, 12), (1, 6)])
def test_a_loss_moves_few_weights(lost, newcomers, most):
    layers = even(24)
    held = {n: set(range(6 * n, 6 * n + 6)) for n in range(4) if n != lost}
    held.update({"new": set()} if newcomers else {})
    devices = {name: device(layers, 12_000, held=own) for name, own in reversed(held.items())}
    (cut,) = StageCutter(devices).pipelines()
    assert sum(len(arrays(layers, cost.layers) - held[n]) for n, cost in cut.items()) <= most
    assert max(lengths(cut).values()) <= 24 / len(held) + 1


def test_an_output_that_two_stages_write_is_handed_on():
    nodes = [Node([launch(Port(0, 4), Port(1, 8), raw(n, 100))], 1, ()) for n in range(2)]
    first, second = layer_needs(nodes, 1, 1)
    assert (first.outputs, first.live) == ({}, {(Port, 1): 8})
    assert (second.inputs, second.outputs, second.live) == ({0: 4}, {1: 8}, {})


def test_present_weights_are_let_go_only_if_a_new_one_needs_their_room():
    layers = chain([[packed(n, size)] for n, size in enumerate([100, 100, 500])])
    weights = stage_needs([layers], range(3)).weights
    assert loading_peak(weights) == 1000
    for memory, kept in (1200, 2), (1100, 1), (1000, 0):
        assert len(to_hold_first(weights, lambda each: each.sent == 100, memory)) == kept


@pytest.mark.parametrize("seed", SEEDS)
def test_micro_batches_keep_the_stages_busy(seed):
    rng = random.Random(seed)
    samples, seconds = rng.randrange(200, 5000), 10 ** rng.uniform(-2, 1)
    pipelines = [[seconds * slowness] * rng.randrange(1, 5) for slowness in (1, 2)]
    dealing = deal_batches(samples, pipelines, dict.fromkeys(sizes_up_to(samples, 256), 1.0))
    assert sum(dealing.counts) == math.ceil(samples / dealing.size)
    assert 1 <= dealing.seconds / (samples * seconds / 1.5) < 1.2


def test_one_sample_needs_one_pipeline():
    assert deal_batches(1, [[1.0, 1.0]], {1: 1.0})[1:] == (1, [1])
    assert deal_batches(1, [[1.0], [1.0]], {1: 1.0}) is None
