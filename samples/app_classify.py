"""Prints the five likeliest labels for each picture."""

from __future__ import annotations

from options import add_cluster_options, connect, run_main

# isort: split
import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import hub_resnet
import hub_vit
import numpy as np
from folders import beside, files_in, model_file, printable
from pictures import read_picture
from PIL import Image
from preparing import PRESETS, Preparation, read_json, read_preparation

from master.nn import Model, load_onnx

PICTURES_AT_ONCE = 128


class Pictures:
    """Reads pictures one by one as a model takes them, and names those that it cannot."""

    def __init__(self, model: Model, preparation: Preparation) -> None:
        shape = model.inputs[0].shape or (None, 3, None, None)
        is_colour = len(shape) == 4 and (shape[1] in (3, None) or shape[3] == 3)
        if len(model.inputs) > 1 or not is_colour:
            inputs = ", ".join(map(str, model.inputs))
            raise ValueError(f"the model takes {inputs}, not colour pictures")
        self.is_planar = shape[1] == 3 or shape[3] != 3
        height, width = shape[2:] if self.is_planar else shape[1:3]
        usual = preparation.size or (224, 224)
        self.size = width or usual[0], height or usual[1]
        if preparation.size not in (None, self.size):
            raise ValueError(
                f"the model takes {self.size[0]} x {self.size[1]} pixels, but its preprocessing "
                f"gives {usual[0]} x {usual[1]}; choose another with --preprocess"
            )
        self.preparation, self.takes_floats = preparation, model.inputs[0].dtype.kind == "f"
        self.has_failed = False

    def read(self, paths: list[Path]) -> Iterator[tuple[Path, np.ndarray]]:
        for given in paths:
            is_folder, is_empty = given.is_dir(), True
            for path in files_in(given, self.complain) if is_folder else [given]:
                try:
                    image = read_picture(path).flattened().image().convert("RGB")
                except OSError as error:
                    # Notes among the pictures are no fault.
                    if is_folder and path.suffix.lower() not in Image.registered_extensions():
                        print(f"skipped {printable(error)}", file=sys.stderr)
                    else:
                        self.complain(error)
                else:
                    is_empty = False
                    yield path, self.prepared(image)
            if is_folder and is_empty:
                self.complain(given, "holds no picture")

    def prepared(self, image: Image.Image) -> np.ndarray:
        pixels = self.preparation.pixels(image, self.size)
        if self.takes_floats:
            pixels = self.preparation.normalised(pixels)
        return pixels.transpose(2, 0, 1) if self.is_planar else pixels

    def complain(self, *parts: object) -> None:
        print("error", *map(printable, parts), sep=": ", file=sys.stderr)
        self.has_failed = True


def find_model(name: str, scratch: Path) -> Path:
    """A ready model is written to `scratch`."""
    if name in ("resnet", hub_resnet.REPOSITORY) and not holds_model(Path(name)):
        hub_resnet.write_resnet(scratch / "model.onnx")
    elif name in ("vit", hub_vit.REPOSITORY) and not holds_model(Path(name)):
        hub_vit.write_vit(scratch)
    else:
        return model_file(Path(name))
    return scratch / "model.onnx"


def holds_model(path: Path) -> bool:
    return path.is_file() or any(path.glob("*.onnx")) or any(path.glob("onnx/*.onnx"))


def find_preparation(choice: str | None, model: Path) -> Preparation:
    if choice in PRESETS:
        return PRESETS[choice]
    if choice and not Path(choice).is_file():
        raise ValueError(f"--preprocess takes {', '.join(PRESETS)} or a JSON file, not {choice}")
    if file := choice or beside(model, "preprocessor_config.json"):
        return read_preparation(Path(file))
    config = beside(model, "config.json")
    return PRESETS["vit" if config and read_json(config).get("model_type") == "vit" else "imagenet"]


def read_labels(file: Path) -> list[str]:
    """From lines of text, or from a config.json, which may have none."""
    if file.suffix.lower() != ".json":
        try:
            return file.read_text("utf-8-sig").strip().splitlines()
        except UnicodeDecodeError:
            raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    labels = read_json(file).get("id2label") or {}
    try:
        return [str(labels[str(number)]) for number in range(len(labels))]
    except (KeyError, TypeError):
        raise ValueError(f"{file}: id2label must have a label for each number from 0") from None


def checked_labels(labels: list[str], file: Path | None, count: int, is_chosen: bool) -> list[str]:
    """Returns a label for each class. A file that was only found may be another model's."""
    if len(labels) == count:
        return labels
    problem = f"{file} has {len(labels)} labels, but the model has {count} classes"
    if is_chosen:
        raise ValueError(problem)
    if labels:
        print(f"{problem}, so they are not used", file=sys.stderr)
    if count == 1000:
        try:
            return hub_resnet.imagenet_labels()
        except OSError as error:
            print(f"ImageNet's labels cannot be fetched: {error}", file=sys.stderr)
    return [f"class {number}" for number in range(count)]


def show(path: Path, scores: np.ndarray, labels: list[str]) -> None:
    if scores.min() < 0 or abs(scores.sum() - 1) > 1e-3:  # logits
        scores = np.exp(scores - scores.max())
        scores /= scores.sum()
    print(printable(path))
    for number in np.argsort(-scores)[:5]:
        print(f"  {scores[number]:6.1%}  {labels[number]}")


def classified(
    model: Model, pictures: Iterator[tuple[Path, np.ndarray]]
) -> Iterator[tuple[Path, np.ndarray]]:
    """Holds one batch at a time."""
    while batch := list(itertools.islice(pictures, PICTURES_AT_ONCE)):
        paths, batch = [path for path, _ in batch], np.stack([pixels for _, pixels in batch])
        outputs, batch = model.predict(batch), None
        table = outputs[0] if isinstance(outputs, list) else outputs
        yield from zip(paths, table.reshape(len(paths), -1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pictures", nargs="+", type=Path, help="files, or folders of them")
    add(
        "--model",
        help="resnet (the default) or vit, both pretrained; or an ONNX file or its folder",
    )
    add("--labels", type=Path, help="one on each line; default: config.json's, or ImageNet's")
    add(
        "--preprocess",
        metavar="{imagenet,vit,FILE}",
        help="default: the preprocessor_config.json beside the model, or imagenet",
    )
    add_cluster_options(parser)
    options = parser.parse_args()

    with connect(options, split="auto") as cluster, tempfile.TemporaryDirectory() as scratch:
        file = find_model(options.model or hub_resnet.REPOSITORY, Path(scratch))
        preparation = find_preparation(options.preprocess, file)
        labels_file = options.labels or beside(file, "config.json")
        labels = read_labels(labels_file) if labels_file else []
        model = load_onnx(file, cluster)
        pictures = Pictures(model, preparation)
        for path, scores in classified(model, pictures.read(options.pictures)):
            labels = checked_labels(labels, labels_file, scores.size, bool(options.labels))
            show(path, scores, labels)
    sys.exit(pictures.has_failed)


if __name__ == "__main__":
    run_main(main)
