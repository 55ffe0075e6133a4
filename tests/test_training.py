"""Training on several nodes: the same result as on one, whatever happens to them."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from farm import kill_worker_during
from scipy import sparse
from services import Service, wait_until
from sklearn.base import clone
from torch_twins import assert_alike

from master import Cluster, KernelError
from master.nn import (
    LBFGS,
    SGD,
    BatchNorm,
    Conv,
    Dense,
    DivergenceError,
    Dropout,
    MaxPool,
    ReLU,
    Sequential,
    Tanh,
)
from master.nn.training.samples import Layout
from master.plan.totals import Recruit, choose_team, slices
from master.runtime.execute import schedule
from master.runtime.memory import moves

pytestmark = pytest.mark.slow

# Its first Dense is large enough to be summed in slices.
LAYERS = [Conv(4, 3), BatchNorm(), Tanh(), MaxPool(), Dropout(0.2), Dense(4100), Tanh(), Dense()]


@pytest.fixture(scope="module")
def services():
    with (
        Service("--name", "a", "--threads", 1) as a,
        Service("--name", "b", "--threads", 1) as b,
        Service("--name", "c", "--threads", 1) as c,
    ):
        yield [a, b, c]


def images(count=203):
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 2, 10, 10)).astype("f")
    return x, x[:, 0, :3].sum((1, 2)).clip(-4, 4).astype(int) // 4


def network(cluster, **settings):
    settings = {"optimizer": SGD(0.003, 0.9, 0.01), "epochs": 2, "batch_size": 20, **settings}
    return Sequential(LAYERS, random_state=0, cluster=cluster, **settings)


@pytest.fixture(scope="module")
def alone(cluster):
    return network(cluster.on("a")).fit(*images())


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_team_matches_one_device(cluster, alone, names):
    net = network(cluster.on(*names)).fit(*images())
    run = cluster.last_run
    assert len(run.work) == len(names) and run.bytes_between_nodes > 20 * 4 * 260_000
    assert_alike(net.get_weights(), alone.get_weights())
    assert net.loss_curve_ == pytest.approx(alone.loss_curve_, 1e-5)
    assert {"compute", "relay"} <= {event.kind for event in run._tally.traffic.events}


def test_adam_does_not_follow_the_rounding_of_biases_that_norms_cancel(cluster):
    layers = [Conv(4, 3), MaxPool(), BatchNorm(), Dense(5), BatchNorm(), Tanh(), Dense()]
    net = Sequential(layers, epochs=2, batch_size=29, random_state=0)
    one, team = (
        net.set_params(cluster=c).fit(*images()).get_weights() for c in (cluster.on("a"), cluster)
    )
    assert_alike(team, one)
    assert [team[f"{n}.bias"].any() for n in (0, 2, 3, 4, 6)] == [False, False, False, True, True]


def test_nodes_without_a_route_sum_through_the_master(cluster, alone, monkeypatch):
    async def none(*_):
        return None

    monkeypatch.setattr(schedule, "find_route", none)
    monkeypatch.setattr(moves, "find_route", none)
    assert_alike(network(cluster).fit(*images()).get_weights(), alone.get_weights())
    assert cluster.last_run.bytes_received > 20 * 4 * 260_000


def test_steps_of_ones_own_are_those_of_fit(cluster):
    x, y = images(60)
    fitted, stepped = network(cluster, shuffle=False).fit(x, y), network(cluster.on("b", "c"))
    losses = [stepped.train_step(x[n : n + 20], y[n : n + 20]) for n in [0, 20, 40] * 2]
    assert_alike(stepped.get_weights(), fitted.get_weights())
    assert np.reshape(losses, (2, 3)).mean(1) == pytest.approx(fitted.loss_curve_, 1e-5)


@pytest.mark.parametrize("optimizer", [SGD(0.01), LBFGS()])
def test_the_data_is_sent_once(cluster, optimizer):
    x = np.random.default_rng(0).normal(size=(6000, 300)).astype("f")
    net = Sequential([Dense(2)], optimizer=optimizer, epochs=5, batch_size=600, cluster=cluster)
    net.fit(x, x[:, 0] > 0)
    assert x.nbytes < cluster.last_run.bytes_sent < 1.5 * x.nbytes


def test_sparse_samples_stay_sparse(cluster):
    x = sparse.random(101, 20_000, 0.001, "lil", "f", np.random.default_rng(0))
    x[::3] = 0
    y, net = np.arange(101) % 3, Sequential([Dense(4), ReLU(), Dense()], optimizer=SGD(0.5))
    net.set_params(epochs=2, batch_size=16, random_state=0, cluster=cluster)
    weights = net.fit(x, y).get_weights()
    assert cluster.last_run.bytes_sent < 1e6
    assert_alike(weights, clone(net).fit(x.toarray(), y).get_weights())
    np.testing.assert_array_equal(net.outputs(x), net.outputs(x.toarray()))


@pytest.mark.parametrize(("total", "slots"), [(1, 1), (7, 1), (7, 7), (23, 5), (40, 8)])
def test_an_epoch_takes_each_sample_once_from_its_own_slot(total, slots):
    layout = Layout(total, slots, False, 1, 0)
    order = layout.order(np.random.default_rng(0))
    taken = [order[: layout.batch(turn), turn] for turn in range(layout.turns)]
    assert sorted(np.concatenate(taken)) == list(range(total))
    edges = layout.first_row(np.arange(slots + 1))[:, None]
    assert ((edges[:-1] <= order) & (order < edges[1:])).all()
    assert total == slots or (order != layout.order(None)).any()


@pytest.mark.parametrize("members", [1, 2, 3, 9])
@pytest.mark.parametrize("size", [1, 70_000, 3_000_001])
def test_slices_cover_a_sum(members, size):
    parts = slices(size, 4, members, True, True)
    assert [n for part, _ in parts for n in (part.start, part.stop)][1:-1:2] == [
        part.start for part, _ in parts[1:]
    ]
    assert (parts[0].elements.start, parts[-1].elements.stop) == (0, size)
    assert size < 10**6 or [each.summers for each in parts] == [(n,) for n in range(members)]


def test_a_team_grows_only_while_that_saves_time():
    def size(alone, link, measured=lambda team: 0):
        recruits = {n: Recruit(alone, 0, link) for n in range(8)}
        return len(choose_team(recruits, [4 << 20], 1, range(1, 9), measured))

    assert (size(10, 1e8), size(0.05, 1e7), size(1e-4, 1e9)) == (8, 1, 1)
    assert size(10, 1e8, lambda team: 20 * (len(team) > 2)) == 2


@pytest.mark.heavy
def test_shares_follow_speed(services, start_service):
    slow = start_service("--name", "slow", "--threads", 1, "--duty", 0.2)
    x, y = np.random.default_rng(0).normal(size=(4000, 500)).astype("f"), np.arange(4000) % 2
    with Cluster([services[0].address, slow.address], min_nodes=2, split="always") as cluster:
        Sequential([Dense(500), Dense()], epochs=4, batch_size=1000, cluster=cluster).fit(x, y)
        assert 0.05 < cluster.last_run.work["slow/cpu0"] < 0.35


def during(net, epoch, action, monkeypatch):
    """Acts while the nodes are at work on a later job of that epoch."""
    issue, jobs = schedule.ScheduleRun._issue, []

    async def issue_and_act(team):
        await issue(team)
        jobs.append(team)
        if len(jobs) == epoch + 2:
            action()

    monkeypatch.setattr(schedule.ScheduleRun, "_issue", issue_and_act)
    return net


@pytest.mark.parametrize("fault", ["killed", "frozen", "worker killed"])
def test_a_lost_node_costs_only_time(services, start_service, alone, monkeypatch, fault):
    victim = start_service("--threads", 1)

    def is_first_launch(device, commands):
        is_victims = device.link.address == victim.address and commands[-1][0] == "launch"
        return is_victims and not struck

    def kill_worker():
        """At its next launch: one that dies idle is replaced, and no work is done again."""
        nonlocal struck
        struck = kill_worker_during(monkeypatch, victim, is_first_launch)

    struck = []
    actions = {
        "killed": victim.process.kill,
        "frozen": lambda: victim.process.send_signal(signal.SIGSTOP),
        "worker killed": kill_worker,
    }
    addresses = [victim.address, *(each.address for each in services[:2])]
    with Cluster(addresses, min_nodes=3, split="always") as cluster:
        net = during(network(cluster), 1, actions[fault], monkeypatch).fit(*images())
        assert cluster.last_run.retries
        assert_alike(net.get_weights(), alone.get_weights())
    victim.process.kill()


def test_the_only_node_may_be_lost_between_steps(start_service, cluster):
    x, y = images(20)
    first, sound = start_service("--threads", 1), network(cluster.on("a"))
    with Cluster([first.address]) as single:
        net, port = network(single), first.port
        for each in [net, sound] * 2:
            each.train_step(x, y)
        first.stop()
        start_service("--threads", 1, "--port", port)
        assert net.train_step(x, y) == pytest.approx(sound.train_step(x, y), 1e-5)
        assert_alike(net.get_weights(), sound.get_weights())


def test_a_newcomer_joins(services, start_service):
    late = start_service("--name", "late", "--threads", 1)
    port, (x, y) = late.port, images(20)
    with Cluster([services[0].address, late.address], min_nodes=2, split="always") as cluster:
        late.stop()
        wait_until(lambda: len(cluster.nodes) == 1)
        net, sound = network(cluster), network(cluster.on("a"))
        assert net.train_step(x, y) == sound.train_step(x, y)
        start_service("--name", "late", "--threads", 1, "--port", port)
        wait_until(lambda: len(cluster.nodes) == 2)
        sound.train_step(x, y), net.train_step(x, y)
        assert len(cluster.last_run.work) == 2
        assert_alike(net.get_weights(), sound.get_weights())


def test_a_set_larger_than_the_nodes_streams_through(start_service, cluster):
    x = np.random.default_rng(0).normal(size=(30_003, 200)).astype("f")
    y, net = x[:, 0] > 0, Sequential([Dense(8), Tanh(), Dense()], epochs=1, batch_size=500)
    expected = net.set_params(random_state=0, cluster=cluster).fit(x, y).get_weights()
    with Cluster([start_service("--memory", "8M").address]) as small:
        assert_alike(net.set_params(cluster=small).fit(x, y).get_weights(), expected)
        with pytest.raises(KernelError, match=r"needs \d+ bytes of memory"):
            net.set_params(optimizer=LBFGS()).fit(x, y)


def test_a_set_streams_once_the_survivors_cannot_hold_it(start_service, cluster, monkeypatch):
    x = np.random.default_rng(0).normal(size=(13_003, 200)).astype("f")
    y, net = x[:, 0] > 0, Sequential([Dense(8), Tanh(), Dense()], epochs=2, batch_size=100)
    expected = net.set_params(random_state=0, cluster=cluster).fit(x, y).get_weights()
    pair = [start_service("--memory", "8M", "--threads", 1) for _ in range(2)]
    with Cluster([each.address for each in pair], min_nodes=2) as small:
        during(net.set_params(cluster=small), 3, pair[0].process.kill, monkeypatch).fit(x, y)
        assert small.last_run.retries
    assert_alike(net.get_weights(), expected)


def test_the_samples_of_a_short_batch_count_for_no_more(cluster):
    """Nothing tells the classes apart, so the answer is how common each is."""
    x, y = np.zeros((210, 1)), np.arange(210) % 200 < 10
    net = Sequential([Dense()], optimizer=SGD(2), epochs=40, batch_size=200, cluster=cluster)
    assert net.fit(x, y).predict_proba(x[:1])[0, 1] == pytest.approx(y.mean(), abs=0.02)


def test_a_loss_that_is_not_finite_is_an_error_and_changes_nothing(cluster):
    x, y = np.ones((8, 3)), np.ones(8)
    net = Sequential([Dense()], loss="squared_error", optimizer=SGD(1e6), cluster=cluster)
    with pytest.raises(DivergenceError, match=r"loss is (inf|nan) at step \d+. Lower the learning"):
        net.fit(x, y)
    assert not hasattr(net, "n_features_in_")
    net.set_params(optimizer=SGD(0.01)).train_step(x, y)
    before = net.get_weights()
    with pytest.raises(DivergenceError, match="loss is inf at step 2"):
        net.train_step(x, y * 1e30)
    for bad, cause in (np.inf, "infinity"), (1e39, "too large for float32"):
        with pytest.raises(ValueError, match=cause):
            net.train_step(x * bad, y)
    assert_alike(net.get_weights(), before, 0)


def test_ctrl_c_ends_a_fit_and_leaves_the_cluster_usable(cluster, alone, monkeypatch):
    def interrupt():
        threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT)).start()
        time.sleep(0.05)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        during(network(cluster, epochs=1000), 1, interrupt, patch).fit(*images())
    assert_alike(network(cluster).fit(*images()).get_weights(), alone.get_weights())


def test_verbose_shows_epoch_loss_and_rate(cluster, capsys):
    net = network(cluster, verbose=True).fit(*images(40))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and lines[1].endswith(" samples/s")
    assert lines[1].startswith(f"epoch 2/2, loss {net.loss_curve_[1]:.4g}, ")
