"""The scikit-learn estimators that train on a cluster."""

from __future__ import annotations

from typing import Any

from ...cluster import Cluster
from ..training import checkpoints
from ..training.files import FilePath
from .autoencoder import StackedAutoencoder as StackedAutoencoder
from .base import PUBLIC_MODULE
from .mlp import MLPClassifier as MLPClassifier
from .sequential import Sequential as Sequential

_KINDS = {kind.__name__: kind for kind in (MLPClassifier, Sequential, StackedAutoencoder)}


def load_checkpoint(path: FilePath, cluster: Cluster | None = None) -> Any:
    """Returns the fitted estimator that wrote the file."""
    with checkpoints.reading(path) as checkpoint:
        if checkpoint.estimator not in _KINDS:
            raise ValueError(f"it holds a {checkpoint.estimator:.80}, which is unknown")
        return _KINDS[checkpoint.estimator]._from_checkpoint(checkpoint, cluster)


for _public in (*_KINDS.values(), load_checkpoint):
    _public.__module__ = PUBLIC_MODULE
