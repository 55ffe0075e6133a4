"""Brings a classifier's inputs to about 1: pixels all alike, and other features each by itself."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import NamedTuple, Union

import numpy as np
import onnx
from scipy import sparse
from sklearn.preprocessing import MaxAbsScaler, StandardScaler

Table = Union[np.ndarray, sparse.csr_matrix]  # a row for each sample
FEWEST_PIXELS = 64


class Scaling(NamedTuple):
    """(x - offset) / divisor. Both are numbers, or both have an element for each feature."""

    offset: float | np.ndarray
    divisor: float | np.ndarray

    def apply(self, x: Table) -> Table:
        """A checkpoint resumes only on the same bits, so this arithmetic must not change."""
        if np.isscalar(self.divisor):
            return x.astype(np.float32) * np.float32(1 / self.divisor)
        if not sparse.issparse(x):
            return ((x - self.offset) / self.divisor).astype(np.float32)
        x = x - sparse.kron(np.ones((x.shape[0], 1)), sparse.csr_matrix(self.offset), "csr")
        x.data /= self.divisor[x.indices]
        return x.astype(np.float32)

    def record_in(self, path: Path) -> None:
        model = onnx.load(path)
        for name, values in zip(self._fields, self):
            model.metadata_props.add(
                key=f"input_{name}", value=json.dumps(np.array(values).tolist())
            )
        onnx.save(model, path)

    def formula(self) -> str:
        if np.isscalar(self.divisor):
            return f"x / {self.divisor:g}"
        return "(x - input_offset) / input_divisor; both are in its metadata, as JSON lists"

    def __str__(self) -> str:
        if np.isscalar(self.divisor):
            return f"features divided by {self.divisor:g}"
        return "features that are each scaled by themselves"


def as_pixels(x: Table) -> Scaling:
    """A pixel that is nearly always blank would be blown up if it were scaled by itself."""
    return Scaling(0, max(float(x.max()), -float(x.min())) or 1)


def as_features(x: Table) -> Scaling:
    """Gives each feature a mean of 0 and a deviation of 1.

    One that is mostly zero is divided by its largest value instead, so sparse data stay sparse.
    """
    x = x.astype(float)
    is_dense = np.ravel((x != 0).sum(axis=0)) > x.shape[0] / 2
    spread = StandardScaler(with_mean=False).fit(x)
    divisor = np.where(is_dense, spread.scale_, MaxAbsScaler().fit(x).scale_)
    return Scaling(np.where(is_dense, spread.mean_, 0), divisor)


def are_pixels(x: Table, shape: tuple[int, ...]) -> bool:
    """They are if their file gives them rows and columns.

    LIBSVM cannot, so there they must fill a grey or colour square, and most must share one range.
    """
    if shape:
        return len(shape) > 1
    count = x.shape[1]
    if count < FEWEST_PIXELS or all(n * math.isqrt(count // n) ** 2 != count for n in (1, 3)):
        return False
    peaks = MaxAbsScaler().fit(x).max_abs_
    return bool(np.median(peaks) >= peaks.max() / 2)
