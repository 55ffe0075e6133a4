"""The real planners and scheduler on simulated clusters: races, faults and scaling."""

import asyncio
import random
import time

import pytest
from simulator import jobs
from simulator.clock import Hang, simulate
from simulator.machines import Settings, SimulatedCluster
from simulator.network import Network, Port
from simulator.stencil import Step, seconds_a_step

from master.net.outcome import together


def test_transfers_share_a_link_and_take_up_what_others_leave():
    async def carry(network, source, target, nbytes):
        await network.carry(source, target, nbytes)
        return time.monotonic()

    async def main():
        network, source = Network(latency=0.5), Port(100)
        targets = (Port(20), 100), (Port(100), 80), (Port(100), 240)
        return await together(carry(network, source, *target) for target in targets)

    assert simulate(main) == pytest.approx([5.5, 2.5, 4.5])


def test_a_hang_is_noticed():
    with pytest.raises(Hang):
        simulate(lambda: asyncio.Event().wait())


def with_faults(seed):
    """A job in which nodes die, freeze, slow down and appear. Its result is checked in `run`."""
    chance = random.Random(seed)

    def freeze(cluster, node):
        node.freeze()
        cluster.after(*chance.choice([(3, node.kill), (chance.uniform(0, 3), node.thaw)]))

    async def main():
        settings = Settings(chance.choice([1e8, 1e9]), jitter=chance.choice([0, 0.5]), seed=seed)
        cluster = SimulatedCluster(chance.randint(1, 6), settings, has_faults=True)
        if chance.random() < 0.5:
            await cluster.warm_up()
        for node in cluster.nodes:
            faults = [(node.kill,), (freeze, cluster, node), (node.slow_down, 30), (bool,)]
            cluster.after(chance.expovariate(1), *chance.choice(faults))
        cluster.after(chance.expovariate(0.5), cluster.add, chance.choice([1e9, 1e10]))
        return await jobs.run(cluster, chance.choice([jobs.product(1400), jobs.resnet(8)]))

    return simulate(main, limit=300)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.slow)])
def test_whatever_fails_each_task_is_delivered_once(seeds):
    tallies = [with_faults(seed).tally for seed in seeds]
    assert any(tally.retries for tally in tallies)
    assert any(tally.duplicates for tally in tallies)


def test_a_seed_fixes_the_run():
    assert len({with_faults(3).seconds for _ in range(2)}) == 1


@pytest.mark.parametrize("event", ["straggler", "newcomer"])
def test_work_goes_to_the_nodes_that_can_do_it(event):
    async def main():
        cluster = SimulatedCluster(3 if event == "straggler" else 1, Settings())
        await cluster.warm_up()
        cluster.after(
            1, *(cluster.nodes[0].slow_down, 100) if event == "straggler" else [cluster.add]
        )
        return await jobs.run(cluster, jobs.product(3000))

    assert simulate(main).seconds < 1.2 * (1 + 2 * 3000**3 / 3e9 / 2)


@pytest.mark.parametrize(("count", "link"), [(4, 1e8), (13, 1e9)])
def test_a_product_comes_close_to_its_bound_and_its_operands_are_sent_once(count, link):
    timing = jobs.timed(jobs.product(4096), count, Settings(link))
    assert 1 < timing.seconds / timing.bound <= 1.35
    assert timing.cluster.sending.carried == 2 * 4 * 4096**2


def test_a_stencil_step_is_its_kernel_and_its_halos_unless_the_master_is_slower():
    settings = Settings()
    halos = {pair: 16384 for n in range(3) for pair in [(n, n + 1), (n + 1, n)]}
    expected = 0.01 + 0.0003 + settings.latency + 2 * 16384 / settings.bytes_per_second
    for master, seconds in (0.0001, expected), (0.005, 0.02):
        step = Step([0.01] * 4, halos, master, 0.0003)
        assert seconds_a_step(step, settings) == pytest.approx(seconds, rel=0.02)
