"""Keeps the old names of modules importable, because pickles that users have saved name them.

New pickles name only `master.nn` itself, so nothing more needs to be added here when a file moves.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NEW_NAMES = {
    "master.nn.autoencoder": "master.nn.estimators.autoencoder",
    "master.nn.estimator": "master.nn.estimators",
    "master.nn.layers": "master.nn.training.layers",
    "master.nn.mlp": "master.nn.estimators.mlp",
    "master.nn.model": "master.nn.onnx.model",
    "master.nn.onnx_file": "master.nn.onnx.file",
    "master.nn.optimizers": "master.nn.training.optimizers",
    "master.nn.sequential": "master.nn.estimators.sequential",
    "master.nn.training.tape": __name__,
}


class Discarded:
    """Stands in for a class whose objects old pickles hold, but nothing needs any more."""

    def __new__(cls, *_: Any) -> Discarded:
        return super().__new__(cls)


Place = Discarded


class MovedModules:
    """A finder and loader for `sys.meta_path`, which gives the new module for an old name."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_NAMES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_NEW_NAMES[module.__name__])
