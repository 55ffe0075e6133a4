"""Reads a picture upright, with its grey, alpha and depth, and writes one without losing them."""

from __future__ import annotations

import io
import math
import struct
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

# Pillow's decoders raise all of these for damaged files.
_DAMAGE = ValueError, SyntaxError, EOFError, IndexError, TypeError, struct.error


class Picture(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3); only grey may be uint16, int32 or float32
    alpha: np.ndarray | None = None
    profile: bytes | None = None
    was_deeper: bool = False  # Pillow reads 16 bits of colour as 8

    def flattened(self) -> Picture:
        """As a viewer would show it: in 8 bits, with white behind whatever is transparent."""
        values = self.values if self.values.dtype == np.uint8 else to_bytes(self.values)
        if self.alpha is not None:
            cover = self.alpha[..., None] / np.float32(255)
            values = (255 - cover * (255 - values)).round().astype(np.uint8)
        return Picture(values, None, self.profile)

    def image(self) -> Image.Image:
        planes = self.values if self.alpha is None else np.dstack([self.values, self.alpha])
        return Image.fromarray(planes[..., 0] if planes.shape[2] == 1 else planes)

    def kind(self) -> str:
        dtype = self.values.dtype
        depth = "float" if dtype.kind == "f" else f"{8 * dtype.itemsize}-bit"
        colour = "grey" if self.values.shape[2] == 1 else "colour"
        return f"{depth} {colour}{'' if self.alpha is None else ' with transparency'}"


def to_bytes(values: np.ndarray) -> np.ndarray:
    """White is the next power of two, since a file seldom says how many of its bits are in use."""
    finite = values[np.isfinite(values)]
    black, top = float(finite.min(initial=0)), float(finite.max(initial=0))
    span = top - black or 1
    if values.dtype.kind == "f":
        span = 2 ** math.ceil(math.log2(span))
    else:
        span = 2 ** int(span).bit_length() - 1
    levels = (values.astype(float) - black) * (255 / span)
    return np.nan_to_num(levels).round().clip(0, 255).astype(np.uint8)


def read_picture(path: str | Path) -> Picture:
    """Raises OSError, which names the file and the cause, if it cannot be read."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of odd metadata, which is not needed
            with Image.open(path) as stored:
                return _decoded(stored)
    except Image.UnidentifiedImageError:
        raise OSError(f"{path}: not a picture, or of a kind that Pillow cannot read") from None
    except (OSError, Image.DecompressionBombError, *_DAMAGE) as error:
        raise OSError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _is_unsigned_tiff(stored: Image.Image) -> bool:
    return stored.format == "TIFF" and stored.tag_v2.get(ExifTags.Base.SampleFormat, (1,)) == (1,)


def _decoded(stored: Image.Image) -> Picture:
    layout = str(stored.tile[0][3]) if stored.tile else ""  # as in the file; loading clears it
    image, profile = ImageOps.exif_transpose(stored), stored.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        values, key = np.asarray(image), image.info.get("transparency")
        if image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM")):
            values = values.astype(np.uint16)
        elif _is_unsigned_tiff(stored) and values.min() < 0:
            values = values.view(np.uint32).astype(np.float32)  # Pillow has no such type
        alpha = None if key is None else np.where(values == key, 0, 255).astype(np.uint8)
        return Picture(values[..., None], alpha, profile)

    planes = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    values, alpha = planes[..., :3], planes[..., 3] if image.has_transparency_data else None
    if image.mode in ("1", "L", "LA") or layout.startswith("LA;"):
        values = values[..., :1]
    elif image.mode in ("P", "PA") and (values == values[..., :1]).all():
        values, profile = values[..., :1], None
    elif image.mode in ("CMYK", "LAB"):
        profile = None  # it describes the colours as they were
    return Picture(values, alpha, profile, ";16B" in layout or ";16L" in layout or ";16N" in layout)


def format_of(path: Path) -> str:
    name = Image.registered_extensions().get(path.suffix.lower())
    if name not in Image.SAVE:
        raise ValueError(f"{path}: end the name with a format that can be written, such as .png")
    return name


def write_picture(picture: Picture, path: Path) -> None:
    """Raises ValueError, and leaves any old file alone, if the format cannot hold the picture."""
    content = _encoded(picture, format_of(path))
    if content is None and picture.alpha is not None and picture.alpha.min() == 255:
        content = _encoded(picture := picture._replace(alpha=None), format_of(path))
    if content is None:
        able = [f".{name.lower()}" for name in ("PNG", "TIFF") if _encoded(picture, name)]
        fixes = [f"write {' or '.join(able)}"] if able else []
        if picture.alpha is not None or picture.values.dtype != np.uint8:
            fixes.append("give --flatten for 8 bits on white")
        height, width, _ = picture.values.shape
        raise ValueError(
            f"{path}: {format_of(path)} cannot hold {width} x {height} pixels of {picture.kind()}; "
            + ", or ".join(fixes)
        )
    path.write_bytes(content)


def _encoded(picture: Picture, name: str) -> bytes | None:
    """Reads the file back, since many of Pillow's writers drop alpha or bits without a word."""
    is_deep, file = picture.values.dtype != np.uint8, io.BytesIO()
    if is_deep and picture.alpha is not None:
        return None
    image = picture.image()
    if name == "GIF" and image.mode == "LA":  # its writer keeps transparency only from RGBA
        image = image.convert("RGBA")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image.save(file, name, **{"icc_profile": picture.profile} if picture.profile else {})
        if not is_deep and picture.alpha is None:
            return file.getvalue()
        with Image.open(file) as stored:
            back = _decoded(stored)
    except (OSError, *_DAMAGE):
        return None
    if is_deep:
        is_whole = np.array_equal(back.values, picture.values, equal_nan=True)
    else:
        is_whole = np.array_equal(back.alpha, picture.alpha)
    return file.getvalue() if is_whole else None
