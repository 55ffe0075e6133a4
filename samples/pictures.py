"""Reads a picture as a viewer would show it."""

import numpy as np
from PIL import Image, ImageOps


def read_picture(path: str) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent."""
    with Image.open(path) as stored:
        picture = ImageOps.exif_transpose(stored)
    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    white = Image.new("RGBA", picture.size, "white")
    return Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")
