"""Neural networks on a cluster."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .onnx.file import UnsupportedModelError
from .onnx.model import Model, load_onnx
from .training.job import DivergenceError
from .training.layers import (
    AveragePool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    Logistic,
    MaxPool,
    ReLU,
    Tanh,
)
from .training.optimizers import LBFGS, SGD, Adam

if TYPE_CHECKING:
    from .estimators.autoencoder import StackedAutoencoder as StackedAutoencoder
    from .estimators.base import load_checkpoint as load_checkpoint
    from .estimators.mlp import MLPClassifier as MLPClassifier
    from .estimators.sequential import Sequential as Sequential

# These need scikit-learn, which is optional, so they are loaded on first use and not by `import *`.
_ESTIMATORS = {
    "MLPClassifier": "estimators.mlp",
    "Sequential": "estimators.sequential",
    "StackedAutoencoder": "estimators.autoencoder",
    "load_checkpoint": "estimators.base",
}

__all__ = [
    "LBFGS",
    "SGD",
    "Adam",
    "AveragePool",
    "BatchNorm",
    "Conv",
    "Dense",
    "DivergenceError",
    "Dropout",
    "Flatten",
    "Logistic",
    "MaxPool",
    "Model",
    "ReLU",
    "Tanh",
    "UnsupportedModelError",
    "load_onnx",
]


def __getattr__(name: str) -> Any:
    if name not in _ESTIMATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f".{_ESTIMATORS[name]}", __name__), name)
    except ImportError as error:
        raise ImportError(f'{name} needs `pip install "clspan[train]"`: {error}') from error


def __dir__() -> list[str]:
    return [*__all__, *_ESTIMATORS]
