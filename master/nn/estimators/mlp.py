"""scikit-learn's multi-layer perceptron, trained on a cluster."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels
from sklearn.utils.validation import check_is_fitted, column_or_1d

from ...cluster import Cluster
from ...runtime.context import Context
from ..training.arguments import number, one_of, whole
from ..training.chain import Chain
from ..training.export import export
from ..training.files import FilePath
from ..training.fitting import FitTask
from ..training.learner import History, Learner, Objective
from ..training.optimizers import LBFGS, SGD, Adam, Stochastic
from ..training.records import expect, expect_keys, to_json
from ..training.samples import Data
from .autoencoder import StackedAutoencoder
from .base import class_numbers, importance_of, stored_classes
from .perceptron import Perceptron, matrices, stored_sizes

_LEAST_RATE, _RATE_DIVISOR = 1e-6, 5  # of learning_rate="adaptive"


class MLPClassifier(ClassifierMixin, Perceptron):
    """A multi-layer perceptron. It takes the parameters of scikit-learn's, and a `cluster`."""

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        cluster: Cluster | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        start: StackedAutoencoder | None = None,
        checkpoint: FilePath | None = None,
    ) -> MLPClassifier:
        """Trains the network. Its first hidden layers begin as those of `start`, if given.

        With a `checkpoint`, it writes that file as it goes, and resumes from it if it exists.
        """
        hidden, is_new = self._check_settings(), not (self.warm_start and hasattr(self, "coefs_"))
        data, facts = self._prepared(X, y, sample_weight, is_new)
        if not is_new and not np.array_equal(given := unique_labels(y), self.classes_):
            raise ValueError(f"warm_start needs the classes {self.classes_}, but y has {given}")
        learner = self._first_learner(hidden, data, facts) if is_new else self._current()[0]
        learner.reset_moments(0)
        learner.history.forget_scores()
        learner.history.begin_fit()
        if start is not None:
            self._take_over(learner, start, hidden)
        learners = [learner]
        with self._fitting(learners, facts, data, checkpoint) as fitting:
            (learner,), held_out = learners, None
            if self.early_stopping and self.solver != "lbfgs":
                data, held_out = self._split(data, facts, learner.history.seed)

            def schedule() -> Stochastic | None:
                return self._next_optimizer(fitting.context, learner, held_out)

            method = LBFGS(self.tol, 10, self.max_fun) if self.solver == "lbfgs" else schedule
            iterations = learner.history.before + self.max_iter
            self._solve(fitting, FitTask(learner, data, self._objective(facts)), method, iterations)
        return self

    def _is_stochastic(self) -> bool:
        return self.solver != "lbfgs"

    @available_if(_is_stochastic)
    def partial_fit(
        self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None
    ) -> MLPClassifier:
        """Trains for one more epoch on these samples.

        The first call must list all the `classes`.
        """
        hidden, is_new = self._check_settings(), not hasattr(self, "coefs_")
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if classes is None and is_new:
            raise ValueError("classes must be passed on the first call to partial_fit")
        if not (classes is None or is_new or np.array_equal(unique_labels(classes), self.classes_)):
            raise ValueError(f"classes={classes!r} is not the same as before, {self.classes_}")
        data, facts = self._prepared(X, y, sample_weight, is_new, classes)
        learner = self._first_learner(hidden, data, facts) if is_new else self._current()[0]
        history = learner.history
        history.begin_fit()
        with self._fitting([learner], facts, data, None) as fitting:

            def schedule() -> Stochastic:
                self._next_optimizer(fitting.context, learner, None)
                return self._optimizer(history)

            settings = self._batch_size(), len(history.losses) + 1, bool(self.shuffle)
            fitting.descend(FitTask(learner, data, self._objective(facts)), schedule, *settings)
        return self

    def predict(self, X: Any) -> np.ndarray:
        decided = _decided(self._outputs(X), self._is_multilabel)
        return decided if self._is_multilabel else np.take(self.classes_, decided, mode="clip")

    def predict_proba(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        if self.out_activation_ == "softmax":
            return np.asarray(softmax(outputs, axis=1))
        return np.asarray(expit(outputs if self._is_multilabel else np.hstack([-outputs, outputs])))

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self.predict_proba(X)))

    def export_onnx(self, path: FilePath) -> None:
        """Writes an ONNX model that gives what `predict_proba` does."""
        check_is_fitted(self)
        coefs, intercepts = list(self.coefs_), list(self.intercepts_)
        if self.n_outputs_ == 1:
            coefs[-1], intercepts[-1] = (np.hstack([-x[-1], x[-1]]) for x in (coefs, intercepts))
        learner = self._rebuilt(coefs, intercepts)
        last = "Softmax" if self.out_activation_ == "softmax" else "Sigmoid"
        notes = {"classes": to_json(self.classes_.tolist())}
        export(path, learner.chain, learner.weights, last, notes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _check_settings(self) -> list[int]:
        hidden = super()._check_settings()
        one_of("learning_rate", self.learning_rate, "constant", "invscaling", "adaptive")
        number("power_t", self.power_t)
        number("validation_fraction", self.validation_fraction, below=1)
        whole("max_fun", self.max_fun)
        if self.n_iter_no_change != math.inf:
            whole("n_iter_no_change", self.n_iter_no_change)
        SGD(momentum=self.momentum), Adam(1, self.beta_1, self.beta_2, self.epsilon)
        return hidden

    def _check_stored_fit(self, chains: list[Chain], facts: dict[str, Any]) -> None:
        expect_keys("its fitted attributes", facts, ("classes_", "_is_multilabel"))
        expect("_is_multilabel", facts["_is_multilabel"], bool)
        classes, sizes = stored_classes(facts), stored_sizes(chains[0])
        if chains != [self._chain(sizes, chains[0].dtype)]:
            raise ValueError(f"it must hold one network, with the activation {self.activation}")
        if sizes[-1] != _outputs_for(facts):
            raise ValueError(f"it has {classes} classes, but its network has {sizes[-1]} outputs")

    def _prepared(
        self, X: Any, y: Any, weights: Any, is_new: bool, classes: Any = None
    ) -> tuple[Data, dict[str, Any]]:
        """Checks the training set. Returns it, and the fitted attributes that come from it."""
        (x, y), facts = self._validated(X, y, multi_output=True, reset=is_new)
        y = y.toarray() if sparse.issparse(y) else y
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        check_classification_targets(y)
        if y.ndim > 1 and type_of_target(y) != "multilabel-indicator":
            raise ValueError("y must have one label for each sample, or a 0 or 1 for each label")
        if is_new:
            known = unique_labels(y if classes is None else classes)
            facts |= {"classes_": known, "_is_multilabel": y.ndim > 1}
        else:
            facts, known = self._facts, self.classes_
        if y.shape[1:] != ((len(known),) if facts["_is_multilabel"] else ()):
            raise ValueError(f"y's shape, {y.shape}, does not suit the classes {known}")
        targets = y == y.max(initial=1) if y.ndim > 1 else class_numbers(y, known)
        return Data(x, targets, importance_of(weights, y.shape[:1])), facts

    def _first_learner(self, hidden: list[int], data: Data, facts: dict[str, Any]) -> Learner:
        sizes = data.x.shape[1], *hidden, _outputs_for(facts)
        return self._new_learner(sizes, self._dtype_for(data.x), self._random())

    def _take_over(self, learner: Learner, start: StackedAutoencoder, hidden: list[int]) -> None:
        """Copies an autoencoder's weights into the learner's first layers."""
        if not isinstance(start, StackedAutoencoder):
            raise TypeError(f"start must be a fitted StackedAutoencoder, not {start!r:.80}")
        check_is_fitted(start)
        theirs = [start.n_features_in_, *map(len, start.intercepts_)], start.activation
        ours = [learner.chain.input_size, *hidden][: len(theirs[0])], self.activation
        if ours != theirs:
            raise ValueError(f"the autoencoder's sizes and activation are {theirs}, not {ours}")
        encoder = self._rebuilt(start.coefs_, start.intercepts_).weights
        learner.weights[: len(encoder)] = encoder

    def _objective(self, facts: dict[str, Any]) -> Objective:
        return Objective("softmax" if _is_multiclass(facts) else "logistic", 1, self.alpha)

    def _split(self, data: Data, facts: dict[str, Any], seed: int) -> tuple[Data, Data]:
        strata = None if facts["_is_multilabel"] or _is_multiclass(facts) else data.targets
        rows, share = np.arange(data.x.shape[0]), self.validation_fraction
        kept, held = train_test_split(rows, test_size=share, random_state=seed, stratify=strata)
        if len(held) < 2:
            raise ValueError("the validation set is too small: raise validation_fraction")
        return data.take(kept), data.take(held)

    def _optimizer(self, history: History) -> Stochastic:
        if self.solver == "adam":
            return Adam(self.learning_rate_init, self.beta_1, self.beta_2, self.epsilon)
        rate = self.learning_rate_init / _RATE_DIVISOR**history.slowdowns
        if self.learning_rate == "invscaling":
            rate /= (history.seen + 1) ** self.power_t
        return SGD(rate, self.momentum, 0, self.nesterovs_momentum)

    def _next_optimizer(
        self, context: Context, learner: Learner, held_out: Data | None
    ) -> Stochastic | None:
        """Scores the last epoch, and returns the next one's optimiser, or None to stop."""
        history = learner.history
        if history.judged < len(history.losses):
            score = -history.losses[-1]
            if held_out:
                x, targets, importance = held_out
                decided = _decided(learner.outputs(context, x), np.asarray(targets).ndim > 1)
                score = float(accuracy_score(targets, decided, sample_weight=importance))
                history.validation_scores.append(score)
            if history.judge(score, self.tol) and held_out:
                learner.keep_as_best()
            if history.stalls > self.n_iter_no_change:
                is_adaptive = self.solver == "sgd" and self.learning_rate == "adaptive"
                may_slow = is_adaptive and self._optimizer(history).learning_rate > _LEAST_RATE
                history.end_plateau(may_slow)
        return None if history.has_converged else self._optimizer(history)

    def _current(self) -> list[Learner]:
        (last,), edited = self._learners, self._rebuilt(self.coefs_, self.intercepts_)
        moments = last.moments if edited.chain == last.chain else None
        return [Learner(edited.chain, edited.weights, copy.deepcopy(last.history), moments)]

    def _adopt(self, learners: list[Learner], facts: dict[str, Any]) -> None:
        super()._adopt(learners, facts)
        history, losses = learners[0].history, learners[0].history.losses
        self.coefs_, self.intercepts_ = matrices(learners[0])
        self.n_layers_, self.n_outputs_ = len(self.coefs_) + 1, len(self.intercepts_[-1])
        self.out_activation_ = "softmax" if _is_multiclass(facts) else "logistic"
        self.n_iter_, self.t_ = len(losses) - history.before, history.seen
        self.loss_curve_, self.loss_ = list(losses), losses[-1] if losses else math.nan
        self.validation_scores_ = scores = list(history.validation_scores) or None
        self.best_validation_score_ = max(scores) if scores else None
        self.best_loss_ = None if scores else min(losses, default=math.inf)

    def _outputs(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        x, _ = self._validated(X, reset=False)
        return self._run(x, self.coefs_, self.intercepts_)


def _is_multiclass(facts: dict[str, Any]) -> bool:
    return len(facts["classes_"]) > 2 and not facts["_is_multilabel"]


def _outputs_for(facts: dict[str, Any]) -> int:
    classes = len(facts["classes_"])
    return classes if classes > 2 or facts["_is_multilabel"] else 1


def _decided(outputs: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """Turns outputs into each sample's class number, or its 0 or 1 for each label."""
    if is_multilabel:
        return (outputs > 0).astype(int)
    return np.asarray(outputs.argmax(1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0) * 1)
