"""Turns pictures into what a classifier was trained on, as a preprocessor_config.json says."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width and height
# To these processors a single number is a square, even before a crop.
_SQUARE = "Beit", "DeiT", "EfficientNet", "ViT"


class Preparation(NamedTuple):
    """A picture is resized, its middle is cut out, and its values are normalised."""

    mean: Any  # for values from 0 to 1; one number, or one for each colour
    deviation: Any
    resample: Image.Resampling
    size: Size | None = None  # in the end; None leaves it to the model
    kept: tuple[float, float] = (1, 1)  # the share of the resized picture, across and down
    keeps_shape: bool = False  # if so, `kept` is of the largest part that has the final shape
    is_bgr: bool = False

    def pixels(self, image: Image.Image, size: Size) -> np.ndarray:
        """Resizes only the part that is kept, since a long strip would become huge."""
        whole, resized = np.array(image.size), np.divide(size, self.kept).round()
        if self.keeps_shape:
            tighter = (resized / whole).argmax()
            resized = whole * resized[tighter] // whole[tighter]
        resized = np.maximum(resized, size)
        corner = (resized - size) // 2
        box = np.array([corner, corner + size]) * whole / resized
        pixels = np.asarray(image.resize(size, self.resample, tuple(box.flat)))
        return pixels[..., ::-1] if self.is_bgr else pixels

    def normalised(self, pixels: np.ndarray) -> np.ndarray:
        return ((pixels / 255 - self.mean) / self.deviation).astype(np.float32)


PRESETS = {
    "imagenet": Preparation(
        mean=(0.485, 0.456, 0.406),
        deviation=(0.229, 0.224, 0.225),
        resample=Image.Resampling.BICUBIC,
        kept=(0.875, 0.875),
        keeps_shape=True,
    ),
    "vit": Preparation(0.5, 0.5, Image.Resampling.BILINEAR),
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


def read_preparation(path: Path) -> Preparation:
    """What the file leaves out is as in ViT's processor."""
    config = {key: value for key, value in read_json(path).items() if value is not None}
    if not config.keys() & {"size", "crop_size", "image_mean", "image_std", "do_normalize"}:
        raise ValueError(f"{path} does not say how to prepare pictures")
    try:
        return Preparation(
            *_normalisation(config),
            Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)),
            *_geometry(config),
            is_bgr=bool(config.get("do_flip_channel_order")),
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}; or choose another with --preprocess") from None


def _normalisation(config: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    mean, deviation = np.zeros(3), np.ones(3)
    # MobileViT's processor, the one that flips channels, has no such step.
    if config.get("do_normalize", "do_flip_channel_order" not in config):
        mean, deviation = (np.array(config.get(x, 0.5), float) for x in ("image_mean", "image_std"))
    if {mean.shape, deviation.shape} - {(), (1,), (3,)} or not (deviation > 0).all():
        raise ValueError("image_mean and image_std take one or three numbers, the latter above 0")
    if config.get("rescale_offset"):  # this and the next are EfficientNet's
        mean = mean + 1
    if config.get("include_top"):
        deviation = deviation * np.array(config.get("image_std", 0.5))
    factor = float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1
    if not factor > 0:
        raise ValueError("rescale_factor must be above 0")
    return mean / (255 * factor), deviation / (255 * factor)


def _geometry(config: dict[str, Any]) -> tuple[Size | None, tuple[float, float], bool]:
    """Returns `size`, `kept` and `keeps_shape`."""
    is_cropped = "crop_size" in config and config.get("do_center_crop", True)
    crop = _size(config["crop_size"]) if is_cropped else None
    if "size" not in config or not config.get("do_resize", True):
        return crop, (1, 1), bool(crop)
    given = config["size"]
    size, is_edge = _size(given), isinstance(given, dict) and "shortest_edge" in given
    kind = str(config.get("image_processor_type", config.get("feature_extractor_type", "")))
    if kind.startswith("Levit") and crop:
        size = size[0] * 256 // 224, size[1] * 256 // 224
    if "crop_pct" in config:  # ConvNeXt's and ResNet's, which crop nothing from 384 up
        if not 0 < (share := float(config["crop_pct"])) <= 1:
            raise ValueError("crop_pct must be above 0, and at most 1")
        if not crop and size[0] >= 384:
            return size, (1, 1), False
        crop, size, is_edge = crop or size, (int(size[0] / share), int(size[1] / share)), True
    elif crop and isinstance(given, int):
        is_edge = not kind.startswith(_SQUARE)
    if not crop:
        return size, (1, 1), is_edge
    if is_edge:
        return crop, (min(crop) / min(size),) * 2, True
    return crop, (crop[0] / size[0], crop[1] / size[1]), False


def _size(given: Any) -> Size:
    sides = [given] * 2
    if isinstance(given, dict):
        sides = [given.get(side) or given.get("shortest_edge") for side in ("width", "height")]
    elif isinstance(given, list):
        sides = given[::-1]
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"{given} is not a size, a height and width, or a shortest_edge")
    return sides[0], sides[1]
