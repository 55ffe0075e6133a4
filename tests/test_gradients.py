"""Layers, losses and optimisers against PyTorch, with each batch shared by two services."""

import dataclasses
import pickle
import re

import numpy as np
import pytest
import torch
from networks import assert_close, run_onnx_runtime
from sklearn.base import clone
from test_tensor_kernels import VARIANTS
from torch_twins import assert_alike, check_gradients, loss_of, twin_of

from master import Cluster, KernelError
from master.nn import (
    SGD,
    Adam,
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Logistic,
    MaxPool,
    ReLU,
    Residual,
    Sequential,
    Tanh,
    load_checkpoint,
)
from master.ops import tuning
from master.ops.tensor import folds, methods

pytestmark = pytest.mark.slow

EVERY_KIND = [
    *(Conv(5, 3, padding=1), BatchNorm(), ReLU(), MaxPool(3, 2, 1)),
    *(Conv(17, (2, 3), (1, 2), 1), Tanh(), AveragePool(2, 1), Dense(70), Logistic(), Dense(3)),
]
RESIDUAL = [
    Residual([Conv(4, 3, padding=1), BatchNorm(), ReLU(), Conv(4, 3, padding=1, groups=4)]),
    ReLU(),
    Residual([Conv(6, 1), Residual([Conv(6, 3, padding=2, dilation=2, groups=2)]), Conv(4, 1)]),
    *(MaxPool(), Dense(3)),
]
NETWORKS = {
    "every kind": (EVERY_KIND, (3, 7, 9)),
    "one dense": ([Dense(2)], (1,)),
    "wide dense": ([Dense(300), ReLU(), Dense(257), Tanh(), Dense(131)], (333,)),
    "dense with norms": ([BatchNorm(), Dense(9), BatchNorm(), Logistic(), Dense(4)], (21,)),
    "one channel": ([Conv(1, 3), ReLU(), Conv(1, 2, padding=1), Dense(3)], (1, 6, 5)),
    "lenet": (
        [Conv(16, 5), ReLU(), MaxPool(), Conv(32, 5), ReLU(), MaxPool(), Dense(10)],
        (1, 28, 28),
    ),
    "atari": ([Conv(16, 8, 4), ReLU(), Conv(32, 4, 2), ReLU(), Dense(4)], (4, 36, 44)),
    "many channels": (
        [Conv(67, 1), Conv(70, 3, padding="same"), Conv(65, 1), Dense(3)],
        (35, 9, 8),
    ),
    "strides past the window": ([Conv(3, 1), Conv(4, 2, 3), MaxPool(1, 2), Dense(2)], (2, 10, 9)),
    "padding past the window": (
        [Conv(3, 1), Conv(4, 2, padding=3), Conv(2, 1, padding=1)],
        (2, 3, 4),
    ),
    "window as large as the image": ([Conv(6, 1), Conv(40, (4, 5)), Dense(3)], (3, 4, 5)),
    "images out": ([Conv(4, 3), Logistic(), AveragePool(3, 2, 1), Conv(3, 2), Tanh()], (2, 8, 8)),
    "pools first": ([Tanh(), MaxPool(), AveragePool(), Conv(3, 1), ReLU(), ReLU()], (5, 9, 9)),
    "norm after flatten": ([Conv(3, 2), Flatten(), BatchNorm(), Tanh(), Dense(3)], (2, 4, 3)),
    "samples of rank two": ([Dense(4), ReLU(), Dense(2)], (3, 5)),
    "residual blocks": (RESIDUAL, (4, 6, 5)),
    "residual vectors": (
        [Residual([Tanh()]), Residual([Dense(5), Residual([Flatten()])]), BatchNorm(), Dense(2)],
        (5,),
    ),
    "groups": (
        [Conv(6, 1), Conv(9, 3, 2, 1, groups=3), Conv(9, (2, 3), groups=9), Conv(18, 1, groups=9)],
        (2, 8, 9),
    ),
    "dilation": (
        [Conv(4, 2, dilation=3), Conv(5, 3, padding="same", dilation=2), Conv(3, 2, 3, 4, (2, 1))],
        (3, 9, 8),
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_gradients(cluster, name):
    check_gradients(cluster, *NETWORKS[name], samples=9)
    assert len(cluster.last_run.work) == 2


def test_residual_networks_resume_pickle_and_export(cluster, tmp_path):
    random, file = np.random.default_rng(0), tmp_path / "net.safetensors"
    x, y = random.normal(size=(12, 4, 6, 5)).astype("f"), np.arange(12) % 3
    layers = [*RESIDUAL[:3], Residual([Dropout(), Dropout()]), *RESIDUAL[3:]]
    settings = {"optimizer": SGD(0.01, 0.5), "batch_size": 6, "random_state": 0, "cluster": cluster}
    whole = Sequential(layers, epochs=2, **settings).fit(x, y)
    assert "2.1.0.weight" in whole.get_weights()
    Sequential(layers, epochs=1, **settings).fit(x, y, checkpoint=file)
    resumed = Sequential(layers, epochs=2, **settings).fit(x, y, checkpoint=file)
    for net in resumed, load_checkpoint(file), pickle.loads(pickle.dumps(clone(whole).fit(x, y))):
        assert_alike(net.get_weights(), whole.get_weights())
    whole.export_onnx(tmp_path / "net.onnx")
    assert_close(run_onnx_runtime(tmp_path / "net.onnx", x), whole.predict_proba(x))


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        (lambda: [Residual([Conv(3, 1)])], r"layer 0, Residual.*give shape \(3, 5, 5\)"),
        (
            lambda: [ReLU(), Residual([Conv(3, 1, groups=3)])],
            "layer 1.0, .*do not divide 4 channels",
        ),
        (lambda: [Conv(4, 1, groups=3)], "3 groups do not divide 4 filters"),
        (lambda: [Conv(4, 3, dilation=3)], "the window is larger"),
        (lambda: [Residual([])], "at least one layer"),
        (lambda: [Residual([ReLU])], "layers are such as"),
    ],
)
def test_layers_that_do_not_fit_are_named(layers, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Sequential(layers(), loss="squared_error").build((4, 5, 5))


def test_gradients_in_float64(cluster):
    check_gradients(cluster, *NETWORKS["every kind"], dtype="float64")


@pytest.mark.heavy
def test_a_large_batch_is_taken_in_several_passes(cluster):
    check_gradients(
        cluster, [Dense(100), Tanh(), Dense(70), Tanh(), Dense(5)], (900,), samples=5003
    )


def test_ties_in_a_maximum_go_to_the_first(cluster):
    net = Sequential([Conv(2, 1), MaxPool(3, 2), Dense(2)], random_state=0, cluster=cluster)
    x, y = np.random.default_rng(0).integers(2, size=(4, 2, 7, 7)).astype("f"), np.arange(4) % 2
    weights = net.build(x.shape[1:]).get_weights()
    net.set_weights({**weights, "0.weight": np.ones((2, 2, 1, 1))})
    loss_of(twin := twin_of(net, x.shape[1:]), x, y).backward()
    assert_alike(net.gradients(x, y)[1], {k: each.grad for k, each in twin.named_parameters()})


def test_norms_are_accurate_far_from_zero(cluster):
    net = Sequential([BatchNorm(momentum=1), Dense(2)], random_state=0, cluster=cluster)
    x = np.random.default_rng(0).normal(3000, 1, (500, 3)).astype("f")
    net.train_step(x, np.arange(500) % 2)
    variance = x.astype(float).var(0, ddof=1)
    np.testing.assert_allclose(net.get_weights()["0.running_var"], variance, rtol=1e-3)


def test_large_logits_give_a_finite_loss(cluster):
    net = Sequential([Dense(2)], cluster=cluster).build(1)
    net.set_weights({"0.weight": [[1], [-1]], "0.bias": [0, 0]})
    assert net.gradients([[1e4], [-1e4]], [1, 1])[0] == 1e4


@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_weights_of_samples_and_of_outputs(cluster, shape):
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(6, 4)), random.normal(size=(6, 3)), random.random(shape)
    net = Sequential([Dense(3)], loss="squared_error", random_state=0, cluster=cluster).build(4)
    (loss := loss_of(twin := twin_of(net, (4,)), x, y, weights)).backward()
    value, gradients = net.gradients(x, y, weights)
    assert value == pytest.approx(loss.item(), 1e-5)
    assert_alike(gradients, {name: each.grad for name, each in twin.named_parameters()})


@pytest.mark.parametrize(
    ("ours", "kind", "options"),
    [
        (SGD(0.1), torch.optim.SGD, {}),
        (SGD(0.1, 0.9, 0.05), torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.05}),
        (SGD(0.1, 0.8, nesterov=True), torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (
            Adam(0.01, 0.8, 0.9, 1e-3, 0.1),
            torch.optim.Adam,
            {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1},
        ),
    ],
)
def test_an_epoch_of_steps(cluster, ours, kind, options):
    """The last batch is so short that one node has no sample of it."""
    random, shape = np.random.default_rng(0), (3, 7, 9)
    x, y = random.normal(size=(26, *shape)).astype("f"), random.integers(3, size=26)
    settings = {"epochs": 1, "batch_size": 8, "shuffle": False, "warm_start": True}
    net = Sequential(EVERY_KIND, optimizer=ours, random_state=0, cluster=cluster, **settings)
    twin = twin_of(net.build(shape), shape)
    theirs, total = kind(twin.parameters(), ours.learning_rate, **options), 0
    for start in range(0, 26, 8):
        theirs.zero_grad()
        (loss := loss_of(twin, x[start : start + 8], y[start : start + 8])).backward()
        theirs.step()
        total += loss.item() * len(y[start : start + 8])
    assert_alike(net.fit(x, y).get_weights(), twin.state_dict())
    assert net.loss_curve_ == [pytest.approx(total / 26, 1e-5)]


def dropped(cluster, seed=0, steps=0):
    """The mask of 2 samples, which the gradient of a sum shows."""
    layers = [BatchNorm(), Dropout(0.25)]
    options = {"loss": "squared_error", "optimizer": SGD(0), "random_state": seed}
    net, x = Sequential(layers, cluster=cluster, **options).build(4000), np.zeros((2, 4000))
    net.set_weights({**net.get_weights(), "0.bias": np.ones(4000)})
    for _ in range(steps):
        net.train_step(x, x)
    assert np.allclose(net.outputs(x), 1)
    return np.array([net.gradients(x, x, each)[1]["0.bias"] * 2000 for each in np.eye(2)])


def test_dropout_is_keyed_by_seed_step_and_sample(cluster):
    mask = dropped(cluster)
    np.testing.assert_allclose(mask[mask != 0], 1 / 0.75**2, rtol=1e-5)
    assert (mask == 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_array_equal(dropped(cluster.on("b")), mask)
    for other in mask[1], dropped(cluster, seed=1)[0], dropped(cluster, steps=1)[0]:
        assert abs(np.corrcoef(mask[0], other)[0, 1]) < 0.06


@pytest.mark.heavy
def test_a_build_that_loses_a_short_vectors_second_lane_is_never_used(services, monkeypatch):
    """VC4CL makes such builds. A check with one channel past a whole vector would pass them."""
    right, line = folds._source, "sum += owed;"

    def wrong(arch):
        text = right(arch).text.replace(line, f"if (count < WIDTH) owed.s1 = 0; {line}")
        return dataclasses.replace(right(arch), text=text)

    monkeypatch.setattr(folds, "_source", wrong)
    with Cluster([services[0].address]) as cluster, pytest.raises(KernelError, match="known-ans"):
        check_gradients(cluster, [Conv(3, 1), MaxPool(), Dense(2)], (1, 4, 4))


def test_winograd_both_ways(cluster, monkeypatch):
    monkeypatch.setattr(methods, "_WINOGRAD_MARGIN", 0)
    check_gradients(
        cluster, [Conv(7, 1), Conv(19, 3, padding=1), ReLU(), Conv(5, 5, padding=2)], (3, 7, 6)
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "group_limit"),
    [("cpu-6x16", 12), ("gpu-64x64x8-by-64", 256), ("videocore-2x16", 12)],
)
def test_oclgrind_finds_no_fault(
    start_service, oclgrind_environment, monkeypatch, name, group_limit
):
    """Its devices also have memory of their own, which exchanges must keep up to date."""
    monkeypatch.setattr(tuning, "candidates", lambda *_: [VARIANTS[name]])
    monkeypatch.setattr(tuning, "_load", lambda *_: {name: 1e6})
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_MAX_WGSIZE": str(group_limit)}
    services = [start_service(environment={**oclgrind_environment, **checks}) for _ in range(2)]
    layers = [*EVERY_KIND[:7], Dense(18), Logistic(), Dense(3)]
    with Cluster([each.address for each in services], min_nodes=2, split="always") as cluster:
        check_gradients(cluster, layers, (2, 4, 5), samples=3)
        check_gradients(cluster, RESIDUAL, (4, 3, 2), samples=3)
        x, y = np.random.default_rng(0).normal(size=(7, 5)), np.arange(7) % 3
        small = [Dense(4), BatchNorm(), Dropout(), Dense()]
        net = Sequential(small, optimizer=SGD(0.1, 0.5), epochs=2, batch_size=4, random_state=0)
        alone = net.set_params(cluster=cluster.on(cluster.nodes[0])).fit(x, y).get_weights()
        assert_alike(net.set_params(cluster=cluster).fit(x, y).get_weights(), alone)
    for service in services:
        assert not re.search(r"Kernel:|OCLGRIND FATAL", service.log), service.log[:4000]


@pytest.mark.heavy
def test_a_team_of_unlike_devices(services, start_service, oclgrind_environment, monkeypatch):
    """One has the CPU's kernels and the node's memory, and the other a GPU's and its own."""
    usual, load, gpu = tuning.candidates, tuning._load, VARIANTS["gpu-8x16x4-by-8"]

    def candidates(traits, dtype):
        return usual(traits, dtype) if traits.shares_host_memory else [gpu]

    monkeypatch.setattr(tuning, "candidates", candidates)
    monkeypatch.setattr(tuning, "_load", lambda p, v: {gpu.name: 1e6} if v == [gpu] else load(p, v))
    other, layers = start_service(environment=oclgrind_environment), [*EVERY_KIND[:4], Dense()]
    x, y = np.random.default_rng(0).normal(size=(10, 2, 4, 4)), np.arange(10) % 3
    net = Sequential(layers, optimizer=SGD(0.1, 0.5), epochs=2, batch_size=4, random_state=0)
    with Cluster([services[0].address, other.address], min_nodes=2, split="always") as cluster:
        alone = net.set_params(cluster=cluster.on("a")).fit(x, y).get_weights()
        assert_alike(net.set_params(cluster=cluster).fit(x, y).get_weights(), alone)
        assert cluster.last_run.mixed
