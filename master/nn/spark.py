"""The perceptron and the autoencoder as stages of a Spark ML pipeline.

Fitting collects the features on the driver, which sends them to the nodes. A fitted stage is
only matrices, which Spark's own tasks apply, so that it stays lazy and needs no cluster.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from pyspark.ml import Estimator, Model
from pyspark.ml.linalg import DenseVector, SparseVector, VectorUDT
from pyspark.ml.param import Param, Params
from pyspark.ml.param.shared import (
    HasFeaturesCol,
    HasLabelCol,
    HasOutputCol,
    HasPredictionCol,
    HasProbabilityCol,
    HasRawPredictionCol,
)
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql.functions import udf
from scipy import sparse
from scipy.special import expit, softmax

from ..cluster import Cluster
from .estimators import autoencoder, mlp

__all__ = ["MLPClassifier", "MLPClassifierModel", "StackedAutoencoder", "StackedAutoencoderModel"]

_ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "identity": np.asarray,
    "logistic": expit,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
}


def _param(name: str, about: str) -> Any:
    return Param(Params._dummy(), name, about)


class _Stage(HasFeaturesCol, DefaultParamsReadable, DefaultParamsWritable):
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.setParams(**settings)

    def setParams(self, **settings: Any) -> Any:
        if unknown := [name for name in settings if not self.hasParam(name)]:
            raise TypeError(f"{type(self).__name__} has no parameter {unknown[0]!r}")
        return self._set(**settings)


class _Trainer(_Stage, Estimator):
    """The base of the stages to be fitted. Each has its scikit-learn estimator's parameters."""

    _trains: Any
    _makes: Any

    def __init_subclass__(cls) -> None:
        for name in cls._defaults():
            setattr(cls, name, _param(name, f"as in master.nn.{cls._trains.__name__}"))

    def __init__(self, cluster: Cluster | None = None, **settings: Any) -> None:
        """Without a `cluster`, each fit starts nodes on the executors for as long as it takes."""
        super().__init__(**settings)
        self._setDefault(**self._defaults())
        self._cluster = cluster

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        return {name: x for name, x in cls._trains().get_params().items() if name != "cluster"}

    @contextlib.contextmanager
    def _estimator(self, dataset: Any) -> Iterator[Any]:
        settings = {name: self.getOrDefault(name) for name in self._defaults()}
        with contextlib.ExitStack() as stack:
            cluster = self._cluster or stack.enter_context(Cluster.from_spark(dataset.sparkSession))
            yield self._trains(**settings, cluster=cluster)

    def _model(self, fitted: Any, **more: Any) -> Any:
        layers = [[w.tolist(), b.tolist()] for w, b in zip(fitted.coefs_, fitted.intercepts_)]
        return self._copyValues(self._makes(layers=layers, **more))


class _Network(_Stage, Model):
    """The base of the fitted stages. Their weights are Spark parameters, so Spark can save them."""

    layers = _param("layers", "each layer's matrix of weights, and its biases")
    activation = _param("activation", "of the hidden layers")

    def _forward(self) -> tuple[Callable[[Any], np.ndarray], Callable[[Any], Any]]:
        """Returns a function from a vector to the last layer's sums, and the activation."""
        layers = [tuple(map(np.array, layer)) for layer in self.getOrDefault("layers")]
        activate = _ACTIVATIONS[self.getOrDefault("activation")]

        def forward(vector: Any) -> np.ndarray:
            (weights, biases), *later = layers
            if vector is None or len(vector) != len(weights):
                given = "null" if vector is None else len(vector)
                raise ValueError(f"the model takes {len(weights)} features, not {given}")
            sums = vector.dot(weights) + biases
            for weights, biases in later:
                sums = activate(sums) @ weights + biases
            return np.asarray(sums)

        return forward, activate


class MLPClassifierModel(_Network, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol):
    classes = _param("classes", "the labels, in the order of the probabilities")

    def _transform(self, dataset: Any) -> Any:
        (forward, _), classes = self._forward(), self.getOrDefault("classes")
        raw = self.getRawPredictionCol()

        def logits(vector: Any) -> Any:
            sums = forward(vector)
            return DenseVector(
                np.append(-sums, sums)[: len(classes)] / 2 if len(sums) == 1 else sums
            )

        chances = udf(lambda x: DenseVector(softmax(x.toArray())), VectorUDT())
        kind = "string" if isinstance(classes[0], str) else "double"
        label = udf(lambda x: classes[int(x.toArray().argmax())], kind)
        dataset = dataset.withColumn(raw, udf(logits, VectorUDT())(self.getFeaturesCol()))
        dataset = dataset.withColumn(self.getProbabilityCol(), chances(raw))
        return dataset.withColumn(self.getPredictionCol(), label(raw))


class StackedAutoencoderModel(_Network, HasOutputCol):
    def _transform(self, dataset: Any) -> Any:
        forward, activate = self._forward()
        encode = udf(lambda vector: DenseVector(activate(forward(vector))), VectorUDT())
        return dataset.withColumn(self.getOutputCol(), encode(self.getFeaturesCol()))


class MLPClassifier(
    _Trainer, HasLabelCol, HasPredictionCol, HasProbabilityCol, HasRawPredictionCol
):
    _trains, _makes = mlp.MLPClassifier, MLPClassifierModel

    def _fit(self, dataset: Any) -> Any:
        x, labels = _collected(dataset, self.getFeaturesCol(), self.getLabelCol())
        classes, y = np.unique(labels, return_inverse=True)
        with self._estimator(dataset) as estimator:
            listed = classes if classes.dtype.kind == "U" else classes.astype(float)
            return self._model(estimator.fit(x, y), classes=listed.tolist())


class StackedAutoencoder(_Trainer, HasOutputCol):
    _trains, _makes = autoencoder.StackedAutoencoder, StackedAutoencoderModel

    def _fit(self, dataset: Any) -> Any:
        (x,) = _collected(dataset, self.getFeaturesCol())
        with self._estimator(dataset) as estimator:
            return self._model(estimator.fit(x))


def _collected(dataset: Any, features: str, *others: str) -> list[Any]:
    """Collects the features as a float32 matrix, sparse if that is smaller, then other columns."""
    if not isinstance(kind := dataset.select(features).schema[0].dataType, VectorUDT):
        raise TypeError(f"the column {features} must hold vectors, not {kind.simpleString()}")
    if not (rows := dataset.select(features, *others).collect()):
        raise ValueError("the data frame has no rows")
    vectors, *columns = zip(*rows)
    for name, column in zip((features, *others), (vectors, *columns)):
        if any(value is None or (isinstance(value, float) and np.isnan(value)) for value in column):
            raise ValueError(f"the column {name} has missing values")
    if len(widths := set(map(len, vectors))) > 1:
        raise ValueError(f"the vectors in {features} differ in size: {sorted(widths)[:5]}")
    (width,) = widths
    indices = [v.indices if isinstance(v, SparseVector) else np.arange(width) for v in vectors]
    starts = np.cumsum([0, *map(len, indices)])
    values = np.concatenate([vector.values for vector in vectors], dtype=np.float32)
    x = sparse.csr_matrix((values, np.concatenate(indices), starts), (len(vectors), width))
    return [x if 2 * x.nnz < len(vectors) * width else x.toarray(), *columns]
