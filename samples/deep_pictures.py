"""Reads and writes the TIFF and PNG files of over 8 bits that Pillow would cut down or refuse.

Their planes are (height, width, channels): grey or RGB, and then any alpha.
"""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
import png
import tifffile
from PIL import ExifTags, Image

TIFF_STARTS = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_COLOURS = {tifffile.PHOTOMETRIC.MINISBLACK: 1, tifffile.PHOTOMETRIC.RGB: 3}
_ALPHAS = tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA


def opaque(dtype: np.dtype) -> float:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def upright(planes: np.ndarray, orientation: int) -> np.ndarray:
    """Undoes one of EXIF's eight orientations."""
    if orientation in (5, 6, 7, 8):
        planes = planes.swapaxes(0, 1)
    down, across = (-1 if orientation in each else 1 for each in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return planes[::down, ::across]


def read_tiff(path: str | Path) -> tuple[np.ndarray, bytes | None] | None:
    """Returns the planes and the colour profile, or None to leave the file to Pillow."""
    with tifffile.TiffFile(path) as file:
        page = file.pages[0]
        if page.bitspersample not in (16, 32, 64) or page.photometric not in _COLOURS:
            return None
        # LZW and the floating-point predictor need the imagecodecs package.
        decoders, unpredictors = tifffile.TIFF.DECOMPRESSORS, tifffile.TIFF.UNPREDICTORS
        if page.compression not in decoders or page.predictor not in unpredictors:
            return None
        if page.imagewidth * page.imagelength > 2 * Image.MAX_IMAGE_PIXELS:  # Pillow's own limit
            raise ValueError(f"{page.imagewidth} x {page.imagelength} pixels are too many")
        has_alpha = any(each in _ALPHAS for each in page.extrasamples[:1])
        if page.samplesperpixel != _COLOURS[page.photometric] + has_alpha:
            raise ValueError(f"its {page.samplesperpixel} bands are not grey or RGB, and alpha")
        if page.dtype.kind not in "uif":
            raise ValueError(f"its values are {page.dtype}")
        try:
            planes = page.asarray()
        except ImportError:  # as for Zstandard, which only the newest Pythons have
            return None
        planes = np.moveaxis(planes, 0, 2) if page.axes == "SYX" else np.atleast_3d(planes)
        if page.extrasamples == (tifffile.EXTRASAMPLE.ASSOCALPHA,):
            cover = planes[..., -1:] / opaque(planes.dtype)
            colours = planes[..., :-1] / np.where(cover > 0, cover, 1)
            limit = None if planes.dtype.kind == "f" else opaque(planes.dtype)
            planes[..., :-1] = colours if limit is None else colours.round().clip(None, limit)
        tag = page.tags.valueof
        return upright(planes, tag("Orientation", 1)), tag("InterColorProfile")


def read_png(path: str | Path, opened: Image.Image) -> np.ndarray:
    """For one of 16 bits."""
    width, height, rows, _ = png.Reader(bytes=Path(path).read_bytes()).read()
    planes = np.array(list(rows), np.uint16).reshape(height, width, -1)
    if (key := opened.info.get("transparency")) is not None:
        planes = np.dstack([planes, (planes != key).any(axis=2) * np.uint16(65535)])
    return upright(planes, opened.getexif().get(ExifTags.Base.Orientation, 1))


def tiff_bytes(planes: np.ndarray, profile: bytes | None) -> bytes:
    file, count = io.BytesIO(), planes.shape[2]
    tifffile.imwrite(
        file,
        planes[..., 0] if count == 1 else planes,
        photometric="rgb" if count > 2 else "minisblack",
        planarconfig="contig" if count > 1 else None,
        extrasamples=None if count % 2 else ["unassalpha"],
        extratags=[(ExifTags.Base.InterColorProfile, 7, len(profile), profile)] if profile else [],
    )
    return file.getvalue()


def png_bytes(planes: np.ndarray) -> bytes:
    file, (height, width, count) = io.BytesIO(), planes.shape
    writer = png.Writer(width, height, greyscale=count < 3, alpha=count % 2 == 0, bitdepth=16)
    writer.write_packed(file, (row.astype(">u2").tobytes() for row in planes))
    return file.getvalue()
