"""The input and output of the programs that train a classifier on LIBSVM or IDX files."""

from __future__ import annotations

import argparse
import bz2
import codecs
import gzip
import io
import lzma
import math
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import idx2numpy
import numpy as np
from rescaling import Scaling
from scipy import sparse
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.model_selection import train_test_split

from master.nn import MLPClassifier, Sequential

OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
TEST_NAME = re.compile(r"(?<![a-z])(t10k|test)|\.t\b", re.IGNORECASE)
# LIBSVM leaves zeros out, so the blank pixels that end MNIST's pictures leave no trace.
MNIST_WIDTHS = range(650, 785)


class Samples(NamedTuple):
    x: np.ndarray | sparse.csr_matrix  # a row for each; sparse if from LIBSVM
    y: np.ndarray
    shape: tuple[int, ...] = ()  # of one, if the file says


def add_training_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        nargs="*",
        type=Path,
        help="a LIBSVM file, IDX files of images and labels, or a folder like MNIST's; files named"
        " t10k*, test* or *.t are for testing; default: scikit-learn's digits",
    )
    parser.add_argument("--test", nargs="+", type=Path, help="default: hold out a fifth")
    parser.add_argument("--checkpoint", type=Path, help="saved to, and resumed from if it exists")
    parser.add_argument("--onnx", type=Path, help="a file for the trained network")


def load(options: argparse.Namespace) -> tuple[Samples, Samples]:
    """Returns the samples to train on and to test on, as their files have them."""
    for output in options.checkpoint, options.onnx:
        if output and not output.parent.is_dir():  # better found before the training than after
            raise ValueError(f"{output}: there is no folder {output.parent}")
    files, test_files = expand(options.data), expand(options.test or [])
    if not test_files and not all(TEST_NAME.search(file.name) for file in files):
        test_files = [file for file in files if TEST_NAME.search(file.name)]
    files = [file for file in files if file not in test_files] or files
    if test_files and not files:
        raise ValueError("--test needs data to train on too")

    train = read_samples(files) if files else Samples(*load_digits(return_X_y=True), (8, 8))
    if len(train.y) < 5 or len(set(train.y)) < 2:
        raise ValueError(f"{names(files)}: training needs at least five samples and two classes")
    if test_files:
        test = read_samples(test_files)
        if test.shape != train.shape:
            raise ValueError(f"{names(test_files)}: not the format and size of {names(files)}")
    else:
        x, test_x, y, test_y = train_test_split(train.x, train.y, test_size=0.2, random_state=0)
        train, test = train._replace(x=x, y=y), train._replace(x=test_x, y=test_y)
    if sparse.issparse(train.x):
        train, test = align(train, test)

    print(
        f"{len(train.y)} samples to train on and {len(test.y)} to test on: "
        f"{len(set(train.y))} classes, {train.x.shape[1]} features"
    )
    return train, test


def report(
    model: MLPClassifier | Sequential,
    seconds: float,
    test: Samples,
    scaling: Scaling,
    onnx: Path | None,
) -> None:
    """`test` is scaled already."""
    print(f"Trained in {seconds:.1f} s, on {scaling}")
    print(f"Test accuracy: {model.score(test.x, test.y):.2%}")
    if onnx:
        model.export_onnx(onnx)
        scaling.record_in(onnx)
        print(f"Wrote {onnx}, which takes {scaling.formula()}")


def expand(paths: list[Path]) -> list[Path]:
    """Replaces each folder with its IDX files, taking one of a packed and an unpacked copy."""
    files = []
    for path in paths:
        found = [path]
        if path.is_dir():
            found = [file for file in sorted(path.glob("[!.]*idx[0-9]*")) if file.is_file()]
        if not found:
            raise ValueError(f"{path}: holds no IDX file, such as train-images-idx3-ubyte.gz")
        files += found
    return [f for f in files if not (f.suffix in OPENERS and f.with_suffix("") in files)]


def names(files: list[Path]) -> str:
    return ", ".join(map(str, files))


def read_samples(files: list[Path]) -> Samples:
    contents = [read_file(file) for file in files]
    if len(contents) == 1 and isinstance(contents[0], Samples):
        samples = contents[0]
    else:
        arrays = sorted((each for each in contents if isinstance(each, np.ndarray)), key=np.ndim)
        if len(files) != 2 or len(arrays) != 2 or not 1 == arrays[0].ndim < arrays[1].ndim:
            raise ValueError(
                f"{names(files)}: expected one LIBSVM file, or an IDX file of images and one of"
                " labels; any others go after --test"
            )
        labels, images = arrays
        if len(images) != len(labels):
            raise ValueError(f"{names(files)}: {len(images)} images, but {len(labels)} labels")
        shape = images.shape[1:]
        samples = Samples(images.reshape(len(images), math.prod(shape)), labels, shape)
    if 0 in samples.x.shape:
        raise ValueError(f"{names(files)}: no samples")
    if not np.isfinite([samples.x.min(), samples.x.max(), samples.y.sum()]).all():
        raise ValueError(f"{names(files)}: some values are not finite")
    if (samples.y % 1).any():
        raise ValueError(f"{names(files)}: the labels must be whole numbers, which name classes")
    return samples._replace(y=samples.y.astype(np.int64))


def read_file(path: Path) -> np.ndarray | Samples:
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            content = file.read().removeprefix(codecs.BOM_UTF8)
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    if content.startswith(b"\0\0"):
        try:
            return idx2numpy.convert_from_string(content)
        except (idx2numpy.FormatError, OverflowError) as error:
            raise ValueError(f"{path}: a damaged or incomplete IDX file: {error}") from error
    stream = io.BytesIO(b"\n".join(content.splitlines()))
    try:
        x, y = load_svmlight_file(stream, dtype=np.float32, zero_based=True)
    except (ValueError, OverflowError) as error:
        line = stream.getvalue().count(b"\n", 0, stream.tell() - 1) + 1
        raise ValueError(
            f"{path}, line {line}: not LIBSVM's `label index:value ...`: {error!s:.100}"
        ) from error
    return Samples(sparse.csr_matrix(x), y)


def align(*parts: Samples) -> list[Samples]:
    """Gives LIBSVM files one width. Their indices start at 1, unless one of them has a 0."""
    first = 0 if any(0 in each.x.indices for each in parts) else 1
    width = max(each.x.shape[1] for each in parts) - first
    for each in parts:
        each.x.resize(len(each.y), first + (784 if width in MNIST_WIDTHS else width))
    return [each._replace(x=each.x[:, first:]) for each in parts]
