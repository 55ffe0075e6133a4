"""Neural networks on a cluster."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from .moved import MovedModules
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
    Residual,
    Tanh,
)
from .training.optimizers import LBFGS, SGD, Adam

if TYPE_CHECKING:
    from .estimators import MLPClassifier as MLPClassifier
    from .estimators import Sequential as Sequential
    from .estimators import StackedAutoencoder as StackedAutoencoder
    from .estimators import load_checkpoint as load_checkpoint

# These need scikit-learn, which is optional, so they are loaded on first use and not by `import *`.
_ESTIMATORS = "MLPClassifier", "Sequential", "StackedAutoencoder", "load_checkpoint"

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
    "Residual",
    "Tanh",
    "UnsupportedModelError",
    "load_onnx",
]

# Pickles then name this module, and not the file that happens to hold each class.
for _name in __all__:
    globals()[_name].__module__ = __name__
sys.meta_path.append(MovedModules())


def __getattr__(name: str) -> Any:
    if name not in _ESTIMATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(".estimators", __name__), name)
    except ImportError as error:
        raise ImportError(f'{name} needs `pip install "clspan[train]"`: {error}') from error


def __dir__() -> list[str]:
    return [*__all__, *_ESTIMATORS]
