"""The samples, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import skimage.data
from PIL import ExifTags, Image
from services import ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


@pytest.fixture
def run(services, tmp_path):
    def run_sample(name, *arguments, status=0):
        nodes = ",".join(each.address for each in services)
        if "--local" not in arguments and "--nodes" not in arguments and name != "app_matmul.py":
            arguments, nodes = [*arguments, "--nodes", nodes], "unused:port"
        done = subprocess.run(
            [sys.executable, ROOT / "samples" / name, *arguments],
            env={**os.environ, "CLSPAN_NODES": nodes, "PYTHONPATH": str(ROOT)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return run_sample


@pytest.mark.parametrize("options", [[], ["--local", "2"]], ids=["services", "local"])
def test_matmul_shows_a_split(run, options):
    output = run("app_matmul.py", "--size", "301", *options)
    assert output.count("%") >= 2
    assert "GFLOP/s" in output
    assert "OK" in output


def test_matmul_names_a_bad_address(run):
    assert "is not a node's address" in run("app_matmul.py", "--nodes", "host:port", status=1)


@pytest.mark.parametrize("name", ["app_sum.py", "app_async.py"])
def test_sample_checks_its_result(run, name):
    assert "OK" in run(name)


def test_mandelbrot_is_black_inside_the_set(run, tmp_path):
    run("app_mandelbrot.py", "--width", "90", "--height", "60")
    pixels = np.asarray(Image.open(tmp_path / "mandelbrot.png"))
    assert pixels.shape == (60, 90, 3)
    assert not pixels[30, 55:65].any()
    assert pixels[0].any(axis=1).all()


def test_heat_spreads_as_numpy_says(run, tmp_path):
    n, frames, steps = 70, 3, 8
    output = run("app_heat.py", *f"--size {n} --frames {frames} --steps {steps}".split())
    assert output.count("%") >= 2
    animation = Image.open(tmp_path / "heat.gif")
    assert animation.n_frames == frames
    plate, (y, x) = np.zeros((n, n)), np.mgrid[:n, :n] / n - 0.5
    for frame, angles in enumerate(np.linspace(0, 2 * np.pi, frames * steps).reshape(frames, -1)):
        for angle in angles:
            plate += 0.2 * scipy.ndimage.laplace(plate, mode="nearest")
            plate *= 1 - 0.8 / (frames * steps)
            plate[np.hypot(x - 0.38 * np.sin(angle), y - 0.3 * np.sin(2 * angle)) ** 2 < 0.001] = 1
        animation.seek(frame)
        levels = np.asarray(animation.convert("RGB")).mean(axis=2)
        np.testing.assert_allclose(levels, 255 * plate, atol=0.51)


def test_nbody_moves_stars_and_sums_their_energy_as_numpy_does(run, tmp_path):
    def gaps(stars):
        apart = stars[None, :, :3] - stars[:, None, :3]
        return apart, ((apart**2).sum(axis=2) + 0.01) ** -0.5 * (1 - np.eye(len(stars)))

    output = run("app_nbody.py", "stars.npy", "--stars", "301", "--reports", "2", "--steps", "3")
    assert output.count("%") >= 2
    assert "OK" in output
    states = np.load(tmp_path / "stars.npy").astype(float)
    energies = re.findall(r"energy (-?\d\S+)", output)
    assert len(states) == len(energies) == 3
    stars, speeds = states[0].copy()
    masses = stars[:, 3]
    for state, energy in zip(states, energies):
        np.testing.assert_allclose(state, [stars, speeds], atol=1e-5)
        expected = (masses @ (speeds**2).sum(axis=1) - masses @ gaps(stars)[1] @ masses) / 2
        assert float(energy) == pytest.approx(expected, abs=1e-5)
        for _ in range(3):
            stars += 0.005 * speeds
            apart, nearness = gaps(stars)
            speeds[:, :3] += 0.01 * np.einsum("j,ij,ijk->ik", masses, nearness**3, apart)
            stars += 0.005 * speeds


PHOTOS = Path(skimage.data.__file__).parent


def test_conv_blurs_a_photograph(run, tmp_path):
    run("app_conv.py", PHOTOS / "coffee.png", "out.png", "--filter", "blur")
    original = np.asarray(Image.open(PHOTOS / "coffee.png"), float)
    expected = scipy.ndimage.gaussian_filter(original, (2, 2, 0), mode="nearest", truncate=2.5)
    np.testing.assert_allclose(Image.open(tmp_path / "out.png"), expected, atol=0.51)


def test_classify_labels_photographs_however_they_were_saved(run, tmp_path):
    sideways, turned = Image.open(PHOTOS / "coffee.png").rotate(90, expand=True), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    sideways.convert("CMYK").save(tmp_path / "sideways.jpg", exif=turned)
    (tmp_path / "notes.txt").write_text("not a picture")
    paths = PHOTOS / "chelsea.png", "notes.txt", PHOTOS / "motorcycle_left.png", "sideways.jpg"
    output = run("app_classify.py", *paths, status=1)
    labels = re.findall(r"\d%  (.*)", output)
    assert len(labels) == 15
    for label, expected in zip(labels[::5], [r"\bcat\b", "moped|scooter|brake", "espresso"]):
        assert re.search(expected, label)
    assert "error: notes.txt" in output
