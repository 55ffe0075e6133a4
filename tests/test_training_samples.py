"""The training samples, run as a user would, and the files and memory that they learn from."""

import argparse
import bz2
import codecs
import gzip
import importlib
import json
import os
import re
import shutil
import struct
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from services import ROOT
from sklearn.datasets import dump_svmlight_file, load_digits, load_wine

from master.nn import load_checkpoint

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

DIGITS, LABELS = (each.astype(np.uint8) for each in load_digits(return_X_y=True))
TRAIN, TEST = slice(1500), slice(1500, None)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def libsvm(x, y, first=1):
    rows = (" ".join(f"{i + first}:{row[i]:g}" for i in np.flatnonzero(row)) for row in x)
    return "".join(f"{label:+} {row}\n" for label, row in zip(y, rows)).encode()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "samples")
    return tmp_path


@pytest.fixture
def run(services):
    def run_sample(command, status=0):
        name, *arguments = command.split()
        done = subprocess.run(
            [sys.executable, ROOT / "samples" / name, *arguments],
            env={**os.environ, "CLSPAN_NODES": services[0].address, "PYTHONPATH": str(ROOT)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run_sample


@pytest.fixture
def load(folder):
    def write_and_load(files, arguments=None):
        for name, content in files.items():
            (folder / name).write_bytes(content)
        labelled, parser = importlib.import_module("labelled"), argparse.ArgumentParser()
        labelled.add_training_options(parser)
        return labelled.load(parser.parse_args(arguments.split() if arguments else list(files)))

    return write_and_load


def accuracy(output):
    return float(re.search(r"Test accuracy: (\S+)%", output)[1]) / 100


def onnx_accuracy(path, shape):
    session = onnxruntime.InferenceSession(path)
    x = (DIGITS[TEST] / np.float32(16)).reshape(-1, *shape)
    scores = session.run(None, {session.get_inputs()[0].name: x})[0]
    return np.mean(scores.argmax(axis=1) == LABELS[TEST])


def test_the_digits_serve_when_no_file_is_given(load):
    train, test = load({})
    assert (train.x.shape, test.x.shape) == ((1437, 64), (360, 64))
    assert train.x.sum() + test.x.sum() == DIGITS.sum()


def test_mlp_pretrains_on_libsvm_files_and_exports(run, folder):
    (folder / "digits.bz2").write_bytes(bz2.compress(libsvm(DIGITS[TRAIN], LABELS[TRAIN])))
    (folder / "digits.t").write_bytes(libsvm(DIGITS[TEST], LABELS[TEST]))
    output = run("app_mlp.py digits.bz2 digits.t --pretrain --iterations 50 --onnx mlp.onnx")
    assert "Pre-trained" in output
    assert "mlp.onnx, which takes x / 16" in output
    assert accuracy(output) > 0.85
    assert onnx_accuracy("mlp.onnx", [64]) == pytest.approx(accuracy(output), abs=0.004)


@pytest.fixture
def mlp(cluster, folder, monkeypatch, capsys):
    """Runs app_mlp.py in this process, which saves loading scikit-learn, on the wine data."""
    dump_svmlight_file(*load_wine(return_X_y=True), "wine", zero_based=False)

    def run_sample(arguments):
        nodes = "--nodes", cluster.nodes[0].address
        monkeypatch.setattr(sys, "argv", ["app_mlp.py", "wine", *arguments.split(), *nodes])
        importlib.import_module("app_mlp").main()
        return capsys.readouterr().out

    return run_sample


def test_mlp_scales_each_feature_of_a_table_and_tells_the_exported_model(mlp):
    mlp("--iterations 3 --checkpoint saved")
    output = mlp("--iterations 20 --checkpoint saved --onnx wine.onnx")
    assert accuracy(output) > 0.94
    assert "was begun with" not in output
    assert "takes (x - input_offset) / input_divisor" in output
    session, (x, y) = onnxruntime.InferenceSession("wine.onnx"), load_wine(return_X_y=True)
    notes = session.get_modelmeta().custom_metadata_map
    x = (x - json.loads(notes["input_offset"])) / json.loads(notes["input_divisor"])
    assert np.mean(session.run(None, {"input": np.float32(x)})[0].argmax(axis=1) == y) > 0.98


def test_mlp_resumes_a_checkpoint_of_the_first_release_with_its_scaling(mlp):
    """Commit 4ff5479 wrote it, by `app_mlp.py wine --iterations 5 --checkpoint FILE`."""
    shutil.copy(ROOT / "tests/sample_checkpoints/wine.safetensors", "old")
    before = load_checkpoint("old").loss_curve_
    with pytest.raises(ValueError, match="the training data was not the same"):
        mlp("--checkpoint old --scale features")
    with pytest.raises(ValueError, match=r"run: hidden_layer_sizes was \[32\]\. Remove"):
        mlp("--checkpoint old --hidden 8")
    output = mlp("--checkpoint old --iterations 12")
    assert "old was begun with --scale pixels" in output
    assert "divided by 1547" in output
    after = load_checkpoint("old").loss_curve_
    assert (len(after), after[:5]) == (12, before)
    assert after[-1] < after[5] <= before[-1]


def test_pixels_are_told_from_other_features():
    are_pixels = importlib.import_module("rescaling").are_pixels
    assert are_pixels(DIGITS[:, :6], (2, 3))
    assert are_pixels(sparse.csr_matrix(DIGITS), ())
    assert are_pixels(sparse.csr_matrix(np.tile(DIGITS, 3) / 8 - 1), ())  # colour, from -1 to 1
    assert not are_pixels(DIGITS, (64,))
    assert not are_pixels(sparse.csr_matrix(DIGITS[:, :63]), ())
    assert not are_pixels(sparse.csr_matrix(DIGITS * 1.2 ** np.arange(64)), ())


@pytest.mark.parametrize("kind", [np.array, sparse.csr_matrix])
def test_features_are_standardised_unless_they_are_mostly_zero(kind):
    x = np.float32([[1000, 7, 0, 0], [1002, 7, 0, 0], [1000, 7, 0, -8], [1002, 7, 0, 0]])
    scaled = importlib.import_module("rescaling").as_features(kind(x)).apply(kind(x))
    assert sparse.issparse(scaled) == (kind is not np.array)
    expected = [[-1, 0, 0, 0], [1, 0, 0, 0], [-1, 0, 0, -1], [1, 0, 0, 0]]
    assert_array_equal(sparse.csr_matrix(scaled).toarray(), expected)


def test_convnet_learns_from_an_idx_folder_and_resumes(run, folder):
    for name, part in ("train", TRAIN), ("t10k", TEST):
        images = gzip.compress(idx(DIGITS[part].reshape(-1, 8, 8)))
        (folder / f"{name}-images-idx3-ubyte.gz").write_bytes(images)
        (folder / f"{name}-labels.idx1-ubyte").write_bytes(idx(LABELS[part]))
    early = run("app_convnet.py . --epochs 1 --checkpoint saved")
    output = run("app_convnet.py . --epochs 8 --checkpoint saved --onnx net.onnx")
    assert accuracy(early) < accuracy(output) > 0.8
    assert onnx_accuracy("net.onnx", [1, 8, 8]) == pytest.approx(accuracy(output), abs=0.004)


def test_a_bad_file_is_named_in_one_line(run, folder):
    (folder / "table.csv").write_text("1,2,3\n")
    assert re.fullmatch(r"error: table.csv, line 1: .*\n", run("app_mlp.py table.csv", status=1))


@pytest.mark.parametrize(("first", "top", "last"), [(1, 255, 780), (1, 1, 692), (0, 255, 778)])
def test_libsvm_pixels_keep_their_places(load, first, top, last):
    x, y = np.random.default_rng(0).integers(2, size=(12, 784)), np.resize([-1, 1], 12)
    x[:, last:] = x[8:, last - 2 :] = 0
    text = b"# a comment\n" + libsvm(top * x[:8], y[:8], first).replace(b"\n", b" # more\r\n")
    files = {"mnist": codecs.BOM_UTF8 + text, "other": libsvm(top * x[8:], y[8:], first)}
    train, test = load(files, "mnist --test other")
    assert_array_equal([*train.y, *test.y], y)
    pictures = importlib.import_module("app_convnet").pictures
    both = np.concatenate([pictures(train, None), pictures(test, None)])
    assert_allclose(both, top * x.reshape(12, 1, 28, 28), rtol=1e-6)


IMAGES, ANSWERS = idx(DIGITS[:10].reshape(10, 8, 8)), idx(LABELS[:10])


def test_a_folder_may_hold_packed_and_unpacked_copies(load):
    files = {"train-images-idx3-ubyte": IMAGES, "train-labels-idx1-ubyte": ANSWERS}
    files |= {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    train, test = load(files, ".")
    assert (len(train.y), len(test.y)) == (8, 2)
    assert_allclose(train.x, DIGITS[train.y])  # the first ten are 0 to 9


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, "absent", "absent: No such file"),
        ({}, ".", "holds no IDX file"),
        ({"a": b""}, "", "a: no samples"),
        ({"a": b"1 1:1\n2 1:1\n1 2:1 1:1\n1 1:1\n"}, "", "a, line 3: .* sorted"),
        ({"a": b"1 1:nan\n"}, "", "a: some values are not finite"),
        ({"a": b"0.5 1:1\n"}, "", "a: the labels must be whole"),
        ({"a": b"1 1:1\n" * 9}, "", "a: .* two classes"),
        ({"a.gz": gzip.compress(IMAGES)[:-20]}, "", "a.gz: Compressed file ended"),
        ({"a": IMAGES[:-1], "b": ANSWERS}, "", "a: a damaged or incomplete IDX"),
        ({"a": IMAGES}, "", "a: expected .* one of labels"),
        ({"a": IMAGES, "b": idx(LABELS[:9])}, "", "a, b: 10 images, but 9 labels"),
        ({"a": IMAGES, "b": ANSWERS, "c.t": b"1 1:1"}, "", "c.t: not the format and size"),
        ({}, "--onnx absent/net.onnx", "there is no folder absent"),
    ],
)
def test_bad_input_is_explained(load, files, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(files, arguments)


def test_dqn_plays_breakout_beside_random_play(run):
    output = run("app_dqn.py --steps 32 --games 1")
    assert "after 32 steps" in output
    trained, random = map(float, re.findall(r": (\d+\.\d\d)$", output, re.MULTILINE))
    assert 0 <= trained < 12
    assert 0 <= random < 12


def test_a_game_of_breakout_ends_after_five_lives():
    game, rng = importlib.import_module("atari").Game("Breakout", 0), np.random.default_rng(0)
    steps = []
    while len(game.scores) < 3:
        before = game.state
        steps.append(game.step(rng.integers(len(game.actions))))
        assert_array_equal(game.state[:-1], before[1:])
    points, ends = np.sum(steps, axis=0)
    assert (points, ends) == (sum(game.scores), 15)
    assert points > 0


def test_dqn_suggests_a_game():
    find_rom = importlib.import_module("atari").find_rom
    assert find_rom("SpaceInvaders").endswith("space_invaders.bin")
    with pytest.raises(ValueError, match="nearest are breakout"):
        find_rom("Brakeout")


class Signpost:
    """A game that pays for the action whose side of the screen is lit."""

    actions = range(2)

    def __init__(self, name, seed):
        self.rng, self.points, self.scores = np.random.default_rng(seed), [], []
        self.state, self.side = np.zeros((4, 84, 84), np.uint8), 0

    def step(self, action):
        self.points.append(int(action == self.side))
        if len(self.points) == 20:
            self.scores.append(sum(self.points))
        self.side, self.state = self.rng.integers(2), np.roll(self.state, -1, axis=0)
        self.state[-1] = 0
        self.state[-1, 30:50, 10 + 40 * self.side :][:, :20] = 100
        return self.points[-1], True


def test_dqn_learns_a_simple_game(cluster, monkeypatch):
    app = importlib.import_module("app_dqn")
    monkeypatch.setattr(app, "Game", Signpost)
    monkeypatch.setattr(app, "WARM_UP", 20)
    one_node = cluster.on(cluster.nodes[0])
    trained, random, _ = app.train_and_play(one_node, games=10, steps=40 * app.EMULATORS)
    assert trained > 18
    assert 7 < random < 13


def test_the_memory_sums_rewards_until_a_life_ends():
    memory = importlib.import_module("atari").Memory(length=20, games=2)
    for time in range(50):  # the second game loses a life at every fifth step
        states = np.stack([np.full((4, 84, 84), 100 * game + time) for game in range(2)])
        memory.add(states, [time, time], [7, -7], [False, time % 5 == 0])
    states, actions, rewards, later, worth = memory.sample(300, 3, 0.5, np.random.default_rng(0))
    games, times = np.divmod(states[:, -1, 0, 0].astype(int), 100)
    assert set(times) == set(range(33, 47))
    assert_array_equal(actions, times)
    assert_array_equal(states[:, :, 0, 0], (100 * games + times)[:, None] + np.arange(-3, 1))
    assert_array_equal(later, states + 3)
    assert_allclose(
        rewards, np.where(games, np.take([-1, -1.75, -1.75, -1.75, -1.5], times % 5), 1.75)
    )
    assert_allclose(worth, np.where(games & ~np.isin(times % 5, [1, 2]), 0, 0.125))
