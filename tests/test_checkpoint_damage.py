"""Damaged checkpoints, made from the files of format 1."""

import copy
import json
import os
import pickle
import random

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from mutations import damage_bytes, damage_json, other_array
from services import ROOT
from sklearn.base import clone
from sklearn.datasets import load_digits

from master.nn import Dense, Sequential, load_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")

FILES = {path.stem: path for path in sorted((ROOT / "tests/format_1").glob("*.safetensors"))}
SEEDS = range(*map(int, os.environ.get("DAMAGE_SEEDS", "0:160").split(":")))
X, Y = (each[:100] for each in load_digits(return_X_y=True))
X = (X / 16).astype("f")
GONE = object()


def parts_of(name):
    with safetensors.safe_open(FILES[name], "np") as file:
        contents = json.loads(file.metadata()["contents"])
    return contents, safetensors.numpy.load_file(FILES[name])


def joined(contents, tensors):
    text = contents if isinstance(contents, str) else json.dumps(contents)
    metadata = {"format": "clspan", "format_version": "1", "contents": text}
    return safetensors.numpy.save(tensors, metadata)


def with_value(name, place, value):
    """The file, with another value at a place in its JSON such as "networks 0 seed"."""
    contents, tensors = parts_of(name)
    *keys, last = (int(key) if key.isdigit() else key for key in place.split())
    holder = contents
    for key in keys:
        holder = holder[key]
    if value is GONE:
        del holder[last]
    else:
        holder[last] = value
    return joined(contents, tensors)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("mlp", "estimator", ["MLPClassifier"], "its estimator cannot be"),
        ("mlp", "networks", [], "it has no network"),
        ("mlp", "networks 0", 7, "network 0 cannot be 7"),
        ("mlp", "networks 0 seed", GONE, "'seed' is missing from network 0"),
        ("mlp", "networks 0 losses 1", "low", "one of losses cannot be 'low'"),
        ("mlp", "networks 0 slowdowns", 2**40, "slowdowns must be from 0 to 6"),
        ("mlp", "networks 0 dtype", "(,)f", "is not a dtype"),
        ("mlp", "networks 0 input_shape", [10**8], r"'0.weight' must have shape \(9, 100000000\)"),
        ("mlp", "networks 0 layers 1 kind", "Swish", "'Swish' is not a layer"),
        ("mlp", "networks 0 layers 0 units", 9.5, "in a Dense, units must be a whole number"),
        ("mlp", "parameters activation", GONE, "'activation' is missing from its parameters"),
        ("mlp", "parameters activation", "tanh", "with the activation tanh"),
        ("mlp", "parameters alpha", None, "in its parameters, alpha must be a number"),
        ("mlp", "fitted classes_", GONE, "'classes_' is missing"),
        ("mlp", "fitted classes_ values 9", GONE, "9 classes, but its network has 10 outputs"),
        ("mlp", "fitted classes_ dtype", "U400000000", "cannot have elements as wide as"),
        ("mlp", "fitted predict", 1, "'predict' does not belong"),
        ("regressor", "fitted _target_shape", [2], "does not suit its outputs"),
        ("sequential", "parameters layers", 3, "layers must be a list"),
        ("autoencoder", "fitted n_features_in_", 63, "n_features_in_ must be from 64"),
    ],
)
def test_damage_to_the_contents_is_named(path, name, place, value, cause):
    path.write_bytes(with_value(name, place, value))
    with pytest.raises(ValueError, match=f"run cannot be read as a checkpoint: .*{cause}"):
        load_checkpoint(path)


@pytest.mark.parametrize("unused", [{"batch_size": None}, {"epochs": 1e3}, {"optimizer": "adam"}])
def test_settings_that_only_training_needs_are_not_damage(path, unused):
    built = Sequential([Dense(3)], **unused).build(4)
    built.save(path)
    loaded = load_checkpoint(path)
    assert loaded.get_params() == built.get_params()
    np.testing.assert_equal(loaded.get_weights(), built.get_weights())


@pytest.mark.parametrize("depth", [100, 100_000])
def test_deep_json_is_refused(path, depth):
    path.write_bytes(joined("[" * depth + "]" * depth, parts_of("mlp")[1]))
    with pytest.raises(ValueError, match="nested too deeply"):
        load_checkpoint(path)


@pytest.mark.parametrize(
    ("bias", "cause"), [(np.full(9, np.nan, "f"), "not finite"), (np.ones(9, "i4"), "type I32")]
)
def test_damage_to_the_weights_is_named(path, bias, cause):
    contents, tensors = parts_of("mlp")
    path.write_bytes(joined(contents, {**tensors, "0.bias": bias}))
    with pytest.raises(ValueError, match=cause):
        load_checkpoint(path)


@pytest.mark.parametrize("warm_start", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_a_failed_resume_changes_neither_the_estimator_nor_the_file(
    cluster, path, name, warm_start
):
    estimator = load_checkpoint(FILES[name], cluster)
    if "warm_start" in estimator.get_params():
        estimator.set_params(warm_start=warm_start)
    before, contents = pickle.dumps(estimator), with_value(name, "networks 0 steps", "many")
    path.write_bytes(contents)
    with pytest.raises(ValueError, match="steps cannot be 'many'"):
        estimator.fit(X, Y, checkpoint=path)
    assert pickle.dumps(estimator) == before and path.read_bytes() == contents


def damaged(seed, name):
    generator, (contents, tensors) = random.Random(seed), parts_of(name)
    if (choice := generator.random()) < 0.25:
        whole = FILES[name].read_bytes()
        return damage_bytes(generator, whole, 8 + int.from_bytes(whole[:8], "little"))
    if choice < 0.9:
        damage_json(generator, contents)
    elif (key := generator.choice(sorted(tensors))) and choice < 0.93:
        del tensors[key]
    else:
        tensors[key] = np.ascontiguousarray(other_array(generator, tensors[key]))
    return joined(contents, tensors)


@pytest.mark.slow
@pytest.mark.heavy
def test_a_file_damaged_at_random_works_or_raises_value_error(cluster, path):
    def use():
        loaded = load_checkpoint(path, cluster.on("a"))
        repr(copy.deepcopy(loaded))
        (loaded.transform if name == "autoencoder" else loaded.predict)(X[:2])
        loaded.save(path.with_name("again"))

    def resume():
        clone(load_checkpoint(FILES[name], cluster.on("a"))).fit(X, Y, checkpoint=path)

    refused = 0
    for seed in SEEDS:
        name = sorted(FILES)[seed % len(FILES)]
        path.write_bytes(damaged(seed, name))
        try:
            use(), resume()
        except ValueError:
            refused += 1
        except Exception as error:
            raise AssertionError(f"with DAMAGE_SEEDS={seed}:{seed + 1}") from error
    assert len(SEEDS) < 100 or 0.5 < refused / len(SEEDS) < 0.98
