"""Reads a picture upright, with its grey, alpha and depth, and writes one without losing them."""

from __future__ import annotations

import io
import math
import warnings
from pathlib import Path
from typing import NamedTuple

import deep_pictures
import numpy as np
from PIL import ExifTags, Image, ImageOps


class Picture(NamedTuple):
    values: np.ndarray  # (height, width, 1 or 3)
    alpha: np.ndarray | None = None  # of the same type
    profile: bytes | None = None
    was_deeper: bool = False  # Pillow, where it must be used, reads 16 bits of colour as 8

    @classmethod
    def of(cls, planes: np.ndarray, profile: bytes | None) -> Picture:
        if planes.shape[2] % 2:
            return cls(planes, None, profile)
        return cls(planes[..., :-1], planes[..., -1], profile)

    def flattened(self) -> Picture:
        """As a viewer would show it: in 8 bits, with white behind whatever is transparent."""
        values = self.values if self.values.dtype == np.uint8 else to_bytes(self.values)
        if self.alpha is not None:
            cover = self.alpha[..., None] / np.float32(deep_pictures.opaque(self.alpha.dtype))
            values = (255 - cover.clip(0, 1) * (255 - values)).round().astype(np.uint8)
        return Picture(values, None, self.profile)

    def planes(self) -> np.ndarray:
        return self.values if self.alpha is None else np.dstack([self.values, self.alpha])

    def image(self) -> Image.Image:
        planes = self.planes()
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
        with warnings.catch_warnings(), open(path, "rb") as file:
            warnings.simplefilter("ignore")  # of odd metadata, which is not needed
            if file.read(4) in deep_pictures.TIFF_STARTS and (
                deep := deep_pictures.read_tiff(path)
            ):
                return Picture.of(*deep)
            with Image.open(file) as stored:
                is_plain = stored.mode.startswith("I") and "transparency" not in stored.info
                if stored.format == "PNG" and ";16" in _layout(stored) and not is_plain:
                    planes = deep_pictures.read_png(path, stored)
                    return Picture.of(planes, stored.info.get("icc_profile"))
                return _decoded(stored)
    except Image.UnidentifiedImageError:
        hint = "; `pip install imagecodecs` may help" if ".tif" in Path(path).suffix.lower() else ""
        raise OSError(f"{path}: not a picture, or of a kind that cannot be read{hint}") from None
    except Exception as error:  # the decoders raise a dozen kinds for damaged files
        raise OSError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _layout(stored: Image.Image) -> str:
    """Has Pillow's name for how the file packs a pixel, such as RGB;16B, until it is loaded."""
    return str(stored.tile[0][3]) if stored.tile else ""


def _decoded(stored: Image.Image) -> Picture:
    was_deeper = any(f";16{order}" in _layout(stored) for order in "BLN")
    image, profile = ImageOps.exif_transpose(stored), stored.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        values, tags = np.asarray(image), getattr(stored, "tag_v2", None)
        if image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM")):
            values = values.astype(np.uint16)
        elif tags and tags.get(ExifTags.Base.SampleFormat, (1,)) == (1,):
            values = values.view(np.uint32)  # Pillow takes these for signed
        return Picture(values[..., None], None, profile)

    planes = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    values, alpha = planes[..., :3], planes[..., 3] if image.has_transparency_data else None
    if image.mode in ("1", "L", "LA"):
        values = values[..., :1]
    elif image.mode in ("P", "PA") and (values == values[..., :1]).all():
        values, profile = values[..., :1], None
    elif image.mode in ("CMYK", "LAB"):
        profile = None  # it describes the colours as they were
    return Picture(values, alpha, profile, was_deeper)


def format_of(path: Path) -> str:
    name = Image.registered_extensions().get(path.suffix.lower())
    if name not in Image.SAVE:
        raise ValueError(f"{path}: end the name with a format that can be written, such as .png")
    return name


def write_picture(picture: Picture, path: Path) -> None:
    """Raises ValueError, and leaves any old file alone, if the format cannot hold the picture."""
    content = _encoded(picture, format_of(path))
    opaque = deep_pictures.opaque(picture.values.dtype)
    if content is None and picture.alpha is not None and picture.alpha.min() == opaque:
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
    dtype, file = picture.values.dtype, io.BytesIO()
    if is_deep := dtype != np.uint8:
        if name == "TIFF":
            return deep_pictures.tiff_bytes(picture.planes(), picture.profile)
        if picture.planes().shape[2] > 1:
            is_able = name == "PNG" and dtype == np.uint16
            return deep_pictures.png_bytes(picture.planes()) if is_able else None
    try:
        image = picture.image()
        if name == "GIF" and image.mode == "LA":  # its writer keeps transparency only from RGBA
            image = image.convert("RGBA")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image.save(file, name, **{"icc_profile": picture.profile} if picture.profile else {})
        if not is_deep and picture.alpha is None:
            return file.getvalue()
        with Image.open(file) as stored:
            back = _decoded(stored)
    except (OSError, ValueError, TypeError):
        return None
    if is_deep:
        is_whole = np.array_equal(back.values, picture.values, equal_nan=True)
    else:
        is_whole = np.array_equal(back.alpha, picture.alpha)
    return file.getvalue() if is_whole else None
