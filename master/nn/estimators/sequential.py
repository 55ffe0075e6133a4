"""A network of the user's own layers."""

from __future__ import annotations

import copy
import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, check_array
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ...cluster import Cluster
from ...plan.views import Shape
from ..graph.builder import MOST_AXES
from ..training.arguments import one_of, whole
from ..training.chain import Chain
from ..training.export import export
from ..training.files import FilePath
from ..training.fitting import FitTask
from ..training.layers import Dense, Layer, Tensors, checked_layers
from ..training.learner import Learner, Objective
from ..training.optimizers import LBFGS, SGD, Adam
from ..training.records import expect, expect_count, expect_dtype, expect_keys, to_json
from ..training.samples import Data, TrainingSet
from .base import FLOATS, Estimator, class_numbers, importance_of, new_history, stored_classes


class Sequential(Estimator):
    """A classifier, or with `loss="squared_error"` a regressor. docs/training.md describes it."""

    def __init__(
        self,
        layers: Sequence[Layer],
        *,
        loss: str = "cross_entropy",
        optimizer: SGD | Adam | LBFGS | None = None,
        epochs: int = 10,
        batch_size: int = 128,
        shuffle: bool = True,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: bool = False,
        dtype: Any = "float32",
        cluster: Cluster | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _classifies(self) -> bool:
        return bool(self.loss != "squared_error")

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, checkpoint: FilePath | None = None
    ) -> Sequential:
        """Trains the network for `epochs`.

        With a `checkpoint`, it writes that file as it goes, and resumes from it if it exists.
        """
        epochs, batch = whole("epochs", self.epochs), whole("batch_size", self.batch_size)
        optimizer, is_new = self._optimizer(), not (self.warm_start and hasattr(self, "_learners"))
        learner, facts, data = self._prepared(X, y, sample_weight, is_new)
        learners = [learner if is_new else copy.deepcopy(learner)]
        learners[0].history.begin_fit()
        with self._fitting(learners, facts, data, checkpoint) as fitting:
            (learner,), end = learners, learners[0].history.before + epochs
            fit = FitTask(learner, data, self._objective(learner.chain))
            if isinstance(optimizer, LBFGS):
                problem = fitting.minimise(fit, optimizer, end)
                if problem and len(learner.history.losses) < end:
                    warnings.warn(f"L-BFGS stopped early: {problem}", ConvergenceWarning, 2)
            else:
                fitting.descend(fit, lambda: optimizer, batch, end, bool(self.shuffle))
        return self

    def build(self, sample_shape: int | Sequence[int], classes: Any = None) -> Sequential:
        """Gives it fresh weights without training. By default, output n stands for class n."""
        shape = tuple(whole("sample_shape", n) for n in np.atleast_1d(sample_shape))
        labels = None if classes is None else np.unique(classes)
        learner = self._new_learner(shape, None if labels is None else len(labels))
        facts = {"n_features_in_": shape[0], **self._target_facts(learner.chain, labels)}
        self._adopt([learner], facts)
        return self

    def train_step(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Takes one step of the optimiser on this batch. Returns the loss from before it."""
        if isinstance(optimizer := self._optimizer(), LBFGS):
            raise ValueError("train_step takes SGD or Adam: L-BFGS needs one fixed training set")
        learner, samples = self._batch(X, y, sample_weight)
        order, batch = samples.layout.order(None), [samples.layout.total]
        method = self._objective(learner.chain), optimizer
        return float(learner.descend(samples, order, batch, method)[0])

    def gradients(self, X: Any, y: Any, sample_weight: Any = None) -> tuple[float, Tensors]:
        """The loss that the next `train_step` would see, and its gradient by weight."""
        learner, samples = self._batch(X, y, sample_weight)
        chain = learner.chain
        loss, vector = learner.gradient(samples, self._objective(chain), learner.weights, None)
        return loss, _copies(chain.tensors(vector[: chain.learnt_size]))

    def outputs(self, X: Any) -> np.ndarray:
        """Runs the network on the samples, and returns what its last layer gives."""
        learner = self._learner()
        x, _ = self._validated(X, reset=False, allow_nd=True)
        _check_samples(x, learner.chain)
        return learner.outputs(self._context(), x)

    def predict(self, X: Any) -> np.ndarray:
        outputs = self.outputs(X)
        if self._classifies():
            return np.asarray(self.classes_[outputs.argmax(1)])
        # As in scikit-learn, only float32 input gives float32 predictions.
        dtype = outputs.dtype if getattr(X, "dtype", None) == np.float32 else np.float64
        return outputs.reshape(len(outputs), *self._target_shape).astype(dtype, copy=False)

    @available_if(_classifies)
    def predict_proba(self, X: Any) -> np.ndarray:
        return np.asarray(softmax(self.outputs(X), axis=1))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Accuracy, or for a regressor R²."""
        predicted = self.predict(X)
        if self._classifies():
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        tables = (np.reshape(np.asarray(each), (len(predicted), -1)) for each in (y, predicted))
        return float(r2_score(*tables, sample_weight=sample_weight))

    def get_weights(self) -> Tensors:
        """Returns the weights, named and shaped as in the `state_dict` of PyTorch's Sequential."""
        check_is_fitted(self)
        (learner,) = self._learners
        return _copies(learner.chain.tensors(learner.weights))

    def set_weights(self, weights: Mapping[str, Any]) -> Sequential:
        """Replaces the weights with ones in the form that `get_weights` gives."""
        check_is_fitted(self, msg="%(name)s has no weights yet: call build() or fit() first")
        (learner,) = self._learners
        chain = learner.chain
        vector = chain.vector(weights, chain.size)
        unknown = weights.keys() - chain.tensors(vector).keys()
        if unknown := {name for name in unknown if not name.endswith(".num_batches_tracked")}:
            raise ValueError(f"the network has no weights named {', '.join(sorted(unknown))}")
        if not np.isfinite(vector).all():
            raise ValueError("the weights have values that are not finite")
        learner.set_weights(vector)
        return self

    def export_onnx(self, path: FilePath) -> None:
        """Writes an ONNX model that gives what `predict_proba` does, or a regressor's `outputs`."""
        learner = self._learner()
        notes = {"classes": to_json(self.classes_.tolist())} if self._classifies() else {}
        last = "Softmax" if self._classifies() else "Identity"
        export(path, learner.chain, learner.weights, last, notes)

    def set_params(self, **parameters: Any) -> Sequential:
        """Sets parameters, including the optimiser's, such as `optimizer__learning_rate`."""
        inner = [name for name in parameters if name.startswith("optimizer__")]
        changes = {name.partition("__")[2]: parameters.pop(name) for name in inner}
        super().set_params(**parameters)
        if changes:
            self.optimizer = dataclasses.replace(self._optimizer(), **changes)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.target_tags.required = True
        if self._classifies():
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        else:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
            tags.target_tags.multi_output = True
        return tags

    def _adopt(self, learners: list[Learner], facts: dict[str, Any]) -> None:
        self.__dict__.pop("classes_", None)
        super()._adopt(learners, facts)
        self.loss_curve_ = list(learners[0].history.losses)
        self.n_iter_ = len(self.loss_curve_)

    def _check_stored_settings(self) -> None:
        """Checks only those that make the network, since `save` works whatever the others are."""
        if self.dtype is not None:
            expect_dtype(self.dtype)
        self._layers(None)

    def _check_stored_fit(self, chains: list[Chain], facts: dict[str, Any]) -> None:
        """Checks a checkpoint's network against its targets, but not against its parameters.

        The parameters may have been changed since the fit, which `_learner` reports.
        """
        if len(chains) != 1:
            raise ValueError(f"it must hold one network, not {len(chains)}")
        name = "_target_shape" if "_target_shape" in facts else "classes_"
        expect_keys("its fitted attributes", facts, [name])
        if name == "classes_":
            agrees = chains[0].output_shape == (stored_classes(facts),)
        else:
            lengths = [
                expect_count(f"a length in {name}", n) for n in expect(name, facts[name], list)
            ]
            agrees = len(lengths) < MOST_AXES and math.prod(lengths) == chains[0].output_size
        if not agrees:
            raise ValueError(f"{name} does not suit its outputs, of shape {chains[0].output_shape}")

    def _optimizer(self) -> SGD | Adam | LBFGS:
        if not isinstance(self.optimizer, (SGD, Adam, LBFGS, type(None))):
            raise TypeError(
                f"optimizer must be SGD(), Adam() or LBFGS(), not {self.optimizer!r:.80}"
            )
        return self.optimizer or Adam()

    def _objective(self, chain: Chain) -> Objective:
        if self._classifies():
            return Objective("softmax")
        return Objective("squared", 1 / chain.output_size)

    def _learner(self) -> Learner:
        """Returns the fitted learner, if the parameters still describe it."""
        check_is_fitted(self)
        (learner,) = self._learners
        chain = learner.chain
        last = [layer.units for layer in chain.layers if isinstance(layer, Dense)][-1:]
        is_same = self._layers(*last or [None]) == chain.layers and chain.dtype == self.dtype
        if not is_same or self._classifies() != hasattr(self, "classes_"):
            raise ValueError("layers, loss or dtype have changed: fit without warm_start, or build")
        return learner

    def _new_learner(self, shape: Shape, outputs: int | None) -> Learner:
        chain, random = Chain(self._layers(outputs), shape, np.dtype(self.dtype)), self._random()
        return Learner(chain, chain.initial_weights(random), new_history(random))

    def _layers(self, outputs: int | None) -> tuple[Layer, ...]:
        """Checks the settings that make the network. `outputs` are for a last `Dense()`."""
        one_of("loss", self.loss, "cross_entropy", "squared_error")
        if np.dtype(self.dtype) not in (np.float32, np.float64):
            raise TypeError(f"dtype must be float32 or float64, not {np.dtype(self.dtype)}")
        layers = list(checked_layers(self.layers))
        last = max((n for n, each in enumerate(layers) if isinstance(each, Dense)), default=None)
        if last is not None and layers[last] == Dense():
            layers[last] = Dense(outputs)
        return tuple(layers)

    def _target_facts(self, chain: Chain, labels: np.ndarray | None) -> dict[str, Any]:
        shape, units = chain.output_shape, chain.output_size
        if not self._classifies():
            return {"_target_shape": list(shape)}
        if len(shape) != 1 or units < 2:
            raise ValueError(
                f"a classifier ends in a vector with an output for each class, and for more than "
                f"one class; this one ends in shape {shape}"
            )
        numbered = np.arange(units)
        if labels is not None and len(labels) != units:
            if labels.dtype.kind not in "iuf" or not np.isin(labels, numbered).all():
                raise ValueError(
                    f"y has {len(labels)} classes, but the network has {units} outputs"
                )
            labels = numbered.astype(np.promote_types(labels.dtype, np.min_scalar_type(units)))
        return {"classes_": numbered if labels is None else labels}

    def _batch(self, X: Any, y: Any, weights: Any) -> tuple[Learner, TrainingSet]:
        is_new = not hasattr(self, "_learners")
        learner, facts, data = self._prepared(X, y, weights, is_new)
        if is_new:
            self._adopt([learner], facts)
        batch, dtype = data.x.shape[0], learner.chain.dtype
        return learner, TrainingSet(data, batch, dtype, self._context(), stays=False)

    def _prepared(
        self, X: Any, y: Any, weights: Any, is_new: bool
    ) -> tuple[Learner, dict[str, Any], Data]:
        """Checks a training set.

        Returns the learner for it, its fitted attributes, and its data.
        """
        if y is None:
            raise ValueError("Sequential requires y to be passed, but the target y is None")
        x, facts = self._validated(X, reset=is_new, allow_nd=True)
        y = _labels(y) if self._classifies() else _numbers(y)
        if len(y) != x.shape[0]:
            raise ValueError(f"X has {x.shape[0]} samples, but y has {len(y)}")
        if not is_new:
            learner, facts = self._learner(), self._facts
        elif self._classifies():
            labels = np.unique(y)
            if len(labels) == 1 and Dense() in self._layers(None):
                raise ValueError("y has only one class, so Dense() cannot tell how many there are")
            learner = self._new_learner(x.shape[1:], len(labels))
            facts |= self._target_facts(learner.chain, labels)
        else:
            learner = self._new_learner(x.shape[1:], y[0].size)
            facts["_target_shape"] = list(y.shape[1:])
        chain = learner.chain
        _check_samples(x, chain)
        if self._classifies():
            targets = class_numbers(y, facts["classes_"])
            return learner, facts, Data(x, targets, importance_of(weights, y.shape))
        if y[0].size != chain.output_size or (y.ndim > 2 and y.shape[1:] != chain.output_shape):
            raise ValueError(
                f"the network gives shape {chain.output_shape}, but y has {y.shape[1:]}"
            )
        return learner, facts, Data(x, y, importance_of(weights, y.shape[:1], y.shape))


def _labels(y: Any) -> np.ndarray:
    labels: np.ndarray = column_or_1d(y, warn=True)
    if labels.dtype.kind not in "iub":
        check_classification_targets(
            check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        )
    return labels


def _numbers(y: Any) -> np.ndarray:
    return np.asarray(check_array(y, ensure_2d=False, allow_nd=True, dtype=FLOATS, input_name="y"))


def _check_samples(x: Any, chain: Chain) -> None:
    if x.shape[1:] != chain.input_shape:
        raise ValueError(
            f"the network takes samples of shape {chain.input_shape}, not {x.shape[1:]}"
        )


def _copies(tensors: Tensors) -> Tensors:
    return {name: view.copy() for name, view in tensors.items()}
