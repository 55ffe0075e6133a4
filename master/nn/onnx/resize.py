"""ONNX's Resize, as a weighted sum of a few picked elements along each axis in turn."""

from __future__ import annotations

import functools
import math
from operator import methodcaller
from typing import Any

import numpy as np

from ...plan.views import View
from ..graph.builder import Graph, dtype_of
from .indexing import take_along
from .registry import among, axis_of, integers, operator

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_COORDINATES = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}
_REACHES = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
_MOST_TAPS = 1024
_MODE = among("the interpolation", *_REACHES)


@operator(
    "Resize",
    constants=(1, 2, 3),
    is_slow_to_fold=True,
    mode=_MODE,
    nearest_mode=among("the rounding", *_ROUNDINGS),
    coordinate_transformation_mode=among("the alignment of pixels", *_COORDINATES),
    keep_aspect_ratio_policy=among("the aspect ratio's policy", *_POLICIES),
)
def resize(
    graph: Graph,
    x: View,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    keep_aspect_ratio_policy: str = "stretch",
    axes: Any = None,
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    opset: int = 11,
) -> View:
    if opset < 11 and scales is None and sizes is None:  # then it had no region
        return upsample(graph, x, roi, mode=mode)
    alignment, rank, dtype = coordinate_transformation_mode, len(x.shape), dtype_of(x)
    listed = [axis_of(axis, rank) for axis in integers(axes) or range(rank)]
    lengths = [x.shape[axis] for axis in listed]
    factors, counts = _sizes(lengths, scales, integers(sizes), _POLICIES[keep_aspect_ratio_policy])
    graph.check_size([dict(zip(listed, counts)).get(axis, n) for axis, n in enumerate(x.shape)])
    is_crop = alignment == "tf_crop_and_resize"
    region = np.repeat([0.0, 1.0], len(listed)) if not is_crop or roi is None else np.ravel(roi)
    if len(region) != 2 * len(listed) or not np.isfinite(region).all():
        raise ValueError(f"its region should be two numbers for each of {len(listed)} axes")
    outside = np.zeros((), bool)
    for axis, length, factor, count, *ends in zip(
        listed, lengths, factors, counts, *region.reshape(2, -1)
    ):
        if count == length and factor == 1 and ends == [0, 1]:
            continue
        places = _places(alignment, graph.positions(count), length, factor, ends)
        along = methodcaller("reshape", -1, *[1] * (rank - 1 - axis))
        if is_crop:
            outside = outside | along((places < 0) | (places > length - 1))
        if mode == "nearest":
            picks = _ROUNDINGS[nearest_mode](places).clip(0, length - 1).astype(int)
            x = take_along(graph, x, axis, picks)
            continue
        stretch = min(factor, 1) if antialias else 1
        picks, weights = _taps(places.astype(float), _REACHES[mode], stretch, cubic_coeff_a)
        weights *= ((picks >= 0) & (picks < length)) | (not exclude_outside)
        weights /= np.where(totals := weights.sum(0), totals, 1)
        terms = (
            graph.apply(
                "multiply", take_along(graph, x, axis, own.clip(0, length - 1)), along(share)
            )
            for own, share in zip(picks, weights)
        )
        x = functools.reduce(functools.partial(graph.apply, "add"), list(terms))
    if outside.any():
        x = graph.apply("where", outside, float(extrapolation_value), x)
    return x if dtype_of(x) == dtype else graph.cast(graph.apply("rint", x), dtype)


@operator("Upsample", constants=[1], is_slow_to_fold=True, mode=_MODE)
def upsample(graph: Graph, x: View, scales: Any, *, mode: str = "nearest") -> View:
    rounding = "floor" if np.all(np.asarray(scales) >= 1) else "ceil"
    settings = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
    return resize(graph, x, None, scales, mode=mode, **settings)  # type: ignore[arg-type]


def _sizes(lengths: list[int], scales: Any, sizes: list[int], choose: Any) -> tuple[Any, list[int]]:
    """Each resized axis's scale, and its new length."""
    given = np.asarray(sizes or (() if scales is None else scales), float).ravel()
    if len(given) != len(lengths) or not ((given > 0) & (given < 2**31)).all() or 0 in lengths:
        raise ValueError(f"sizes or scales of {given.tolist()!r:.80} do not suit lengths {lengths}")
    if not sizes:
        return given, [int(np.float32(factor) * np.float32(n)) for factor, n in zip(given, lengths)]
    if not choose:
        return given / lengths, sizes
    factor = choose(given / lengths)
    return [factor] * len(lengths), [int(factor * length + 0.5) for length in lengths]


def _places(alignment: str, outputs: np.ndarray, length: int, factor: float, ends: Any) -> Any:
    """Where each output lies among the inputs.

    They are float32, as in ONNX Runtime and PyTorch, so that the same pixel is nearest.
    """
    at, scale, exact = outputs.astype(np.float32), np.float32(factor), length * factor
    if alignment in ("align_corners", "tf_crop_and_resize"):
        start, stop = (np.float32(end * (length - 1)) for end in ends)
        if len(at) > 1:
            return start + at * (stop - start) / np.float32(len(at) - 1)
        return at + (0 if alignment == "align_corners" else (start + stop) / 2)
    if alignment == "asymmetric" or (alignment == "pytorch_half_pixel" and len(at) == 1):
        return at / scale
    shifts = {
        "half_pixel_symmetric": length / 2 * (1 - len(at) / exact),
        "tf_half_pixel_for_nn": 0.5,
    }
    return (at + 0.5) / scale + np.float32(shifts.get(alignment, 0) - 0.5)


def _taps(places: np.ndarray, reach: int, stretch: float, a: float) -> tuple[Any, Any]:
    """The inputs around each place, and their weights. Both have a row for each tap."""
    if 2 * (half := math.ceil(reach / stretch)) > _MOST_TAPS:
        raise ValueError(f"each output would be a mean of over {_MOST_TAPS} inputs")
    picks = np.floor(places).astype(int) + np.arange(1 - half, half + 1)[:, None]
    far = abs(picks - places) * stretch
    if reach == 1:
        return picks, np.maximum(1 - far, 0)
    near, outer = ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
    return picks, np.where(far <= 1, near, np.where(far < 2, outer, 0))
