"""The operators of ONNX's machine-learning domain that scikit-learn's MLPs and scalers become."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...plan.views import View
from ..graph.builder import Graph, dtype_of
from . import indexing, reductions
from .registry import among, axis_of, operator

_NORMS = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}


@operator("ai.onnx.ml.Scaler")
def scaler(graph: Graph, x: View, *, offset: Any = 0, scale: Any = 1) -> View:
    centred = graph.apply("subtract", graph.cast(x, float), np.asarray(offset, float))
    return graph.apply("multiply", centred, np.asarray(scale, float))


@operator("ai.onnx.ml.Normalizer", norm=among("the norm", *_NORMS))
def normalizer(graph: Graph, x: View, *, norm: str = "MAX") -> View:
    x, last = graph.cast(x, float), axis_of(-1, len(x.shape))
    return reductions.over_norm(graph, x, reductions.reduced(_NORMS[norm], graph, x, [last]))


@operator("ai.onnx.ml.Binarizer")
def binarizer(graph: Graph, x: View, *, threshold: float = 0.0) -> View:
    return graph.cast(graph.apply("less", float(threshold), x), dtype_of(x))


@operator("ai.onnx.ml.ArrayFeatureExtractor", indices=[1])
def extract_features(graph: Graph, x: View, indices: View) -> View:
    y = indexing.gather(graph, x, graph.reshape(indices, (indices.size,)), axis=-1)
    return y if len(y.shape) > 1 else graph.reshape(y, (1, y.size))
