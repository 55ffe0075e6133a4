"""An autoencoder whose layers are trained one after another."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from ...cluster import Cluster
from ..training.chain import Chain
from ..training.export import export
from ..training.files import FilePath
from ..training.fitting import FitTask, Schedule
from ..training.learner import History, Learner, Objective
from ..training.optimizers import LBFGS, SGD, Adam, Stochastic
from ..training.records import expect_keys
from ..training.samples import Data
from .base import importance_of
from .perceptron import Perceptron, matrices, stored_sizes

_PATIENCE, _MOMENTUM = 10, 0.9  # as MLPClassifier's defaults


class StackedAutoencoder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Perceptron):
    """An autoencoder that is trained one layer at a time.

    Each layer learns to encode the codes of the one before, for a linear decoder to restore.

    Its parameters mean what those of `MLPClassifier` do, and `max_iter` is for each layer.
    """

    def __init__(
        self,
        hidden_layer_sizes: Any = (32,),
        activation: str = "logistic",
        *,
        solver: str = "lbfgs",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate_init: float = 0.001,
        max_iter: int = 100,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool = False,
        cluster: Cluster | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        checkpoint: FilePath | None = None,
    ) -> StackedAutoencoder:
        """Trains each layer in turn.

        With a `checkpoint`, it writes that file as it goes, and resumes from it if it exists.
        """
        if not (hidden := self._check_settings()):
            raise ValueError("hidden_layer_sizes must name at least one layer")
        x, facts = self._validated(X)
        data = Data(x, None, importance_of(sample_weight, x.shape[:1]))
        sizes, dtype, random = [x.shape[1], *hidden], self._dtype_for(x), self._random()
        learners = [self._new_learner([n, m, n], dtype, random) for n, m in zip(sizes, hidden)]
        objective = Objective("squared", 0.5, self.alpha)
        with self._fitting(learners, facts, data, checkpoint) as fitting:
            for learner, later in zip(learners, [*learners[1:], None]):
                # Once the next layer has begun, it depends on this one's staying as it is.
                if not (later and (later.history.losses or later.history.turn)):
                    method = self._method(learner.history)
                    self._solve(fitting, FitTask(learner, data, objective), method, self.max_iter)
                if later:
                    coefs, intercepts = matrices(learner)
                    data = data._replace(x=self._run(data.x, coefs[:1], intercepts[:1], True))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Encodes the samples."""
        check_is_fitted(self)
        x, _ = self._validated(X, reset=False)
        return self._run(x, self.coefs_, self.intercepts_, True)

    def inverse_transform(self, X: Any) -> np.ndarray:
        """Restores samples from their codes."""
        check_is_fitted(self)
        codes: np.ndarray = check_array(X)
        if codes.shape[1] != self._n_features_out:
            raise ValueError(f"codes have {self._n_features_out} features, not {codes.shape[1]}")
        for coefs, intercepts in map(matrices, reversed(self._learners)):
            codes = self._run(codes, coefs[1:], intercepts[1:])
        return codes

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the mean squared error of what is restored, so that more is better."""
        x, _ = self._validated(X, reset=False)
        return -float(np.square(np.asarray(x - self.inverse_transform(self.transform(X)))).mean())

    def export_onnx(self, path: FilePath) -> None:
        """Writes an ONNX model that gives what `transform` does."""
        check_is_fitted(self)
        encoder = self._rebuilt(self.coefs_, self.intercepts_, True)
        export(path, encoder.chain, encoder.weights, "Identity", {})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _check_stored_fit(self, chains: list[Chain], facts: dict[str, Any]) -> None:
        expect_keys("its fitted attributes", facts, ())
        inputs = chains[0].input_size
        for number, sizes in enumerate(map(stored_sizes, chains)):
            if len(sizes) != 3 or sizes[::2] != [inputs, inputs]:
                raise ValueError(
                    f"network {number}, of sizes {sizes}, is no autoencoder of {inputs}"
                )
            inputs = sizes[1]

    def _method(self, history: History) -> LBFGS | Schedule:
        def schedule() -> Stochastic | None:
            if history.judged < len(history.losses):
                history.judge(-history.losses[-1], self.tol)
                if history.stalls > _PATIENCE:
                    history.end_plateau(may_slow=False)
            if history.has_converged:
                return None
            rate = self.learning_rate_init
            return Adam(rate) if self.solver == "adam" else SGD(rate, _MOMENTUM, nesterov=True)

        return LBFGS(self.tol) if self.solver == "lbfgs" else schedule

    def _adopt(self, learners: list[Learner], facts: dict[str, Any]) -> None:
        super()._adopt(learners, facts)
        layers = [matrices(learner) for learner in learners]
        self.coefs_, self.intercepts_ = ([each[n][0] for each in layers] for n in range(2))
        self.loss_curves_ = [list(learner.history.losses) for learner in learners]
        self.n_iter_ = max(map(len, self.loss_curves_))
        self._n_features_out = len(self.intercepts_[-1])
