"""What the classifier and the autoencoder share: scikit-learn's settings for dense networks."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from ..training.arguments import number, one_of, whole
from ..training.chain import Chain
from ..training.fitting import FitTask, Fitting, Schedule
from ..training.layers import Dense, Layer, Logistic, ReLU, Tanh
from ..training.learner import History, Learner
from ..training.optimizers import LBFGS
from .base import Estimator, new_history

_ACTIVATIONS: dict[str, tuple[Layer, ...]] = {
    "identity": (),
    "logistic": (Logistic(),),
    "tanh": (Tanh(),),
    "relu": (ReLU(),),
}
_AUTO_BATCH = 200
# The network that each estimator last ran, so that unchanged weights are not sent again.
_RUNNING: weakref.WeakKeyDictionary[Perceptron, Learner] = weakref.WeakKeyDictionary()


class Perceptron(Estimator):
    """The base of the estimators that have dense layers and keep their weights in `coefs_`."""

    hidden_layer_sizes: Any
    activation: str
    solver: str
    alpha: float
    batch_size: int | str
    learning_rate_init: float
    max_iter: int
    shuffle: bool
    tol: float

    def _check_settings(self) -> list[int]:
        """Checks the parameters, and returns the hidden layers' sizes."""
        one_of("activation", self.activation, *_ACTIVATIONS)
        one_of("solver", self.solver, "lbfgs", "sgd", "adam")
        number("alpha", self.alpha)
        number("learning_rate_init", self.learning_rate_init, positive=True)
        number("tol", self.tol)
        whole("max_iter", self.max_iter)
        self._batch_size()
        sizes = self.hidden_layer_sizes
        return [whole("hidden_layer_sizes", n) for n in (sizes if np.iterable(sizes) else [sizes])]

    def _check_stored_settings(self) -> None:
        self._check_settings()

    def _batch_size(self) -> int:
        return _AUTO_BATCH if self.batch_size == "auto" else whole("batch_size", self.batch_size)

    def _dtype_for(self, x: Any) -> np.dtype[Any]:
        """Chooses the type to compute in: float64, unless `x` is float32 or a device lacks it."""
        context = self._context()
        has_double = all(d.traits.has_double for d in context.fleet.within(context.scope))
        return np.dtype(np.float64 if x.dtype != np.float32 and has_double else np.float32)

    def _chain(self, sizes: Sequence[int], dtype: Any, activates_last: bool = False) -> Chain:
        activation = _ACTIVATIONS[one_of("activation", self.activation, *_ACTIVATIONS)]
        layers = [layer for size in sizes[1:] for layer in (Dense(size), *activation)]
        kept = len(layers) - (0 if activates_last else len(activation))
        return Chain(tuple(layers[:kept]), (sizes[0],), np.dtype(dtype))

    def _new_learner(self, sizes: Sequence[int], dtype: Any, random: Any) -> Learner:
        """Draws first weights as scikit-learn does, so that one seed gives both the same start."""
        chain, drawn = self._chain(sizes, dtype), []
        for inputs, outputs in zip(sizes, sizes[1:]):
            bound = math.sqrt((2 if self.activation == "logistic" else 6) / (inputs + outputs))
            drawn.append(random.uniform(-bound, bound, (inputs + 1) * outputs))
        return Learner(chain, np.concatenate(drawn, dtype=dtype), new_history(random))

    def _rebuilt(
        self,
        coefs: Sequence[Any],
        intercepts: Sequence[Any],
        activates_last: bool = False,
        dtype: Any = None,
    ) -> Learner:
        """Makes a learner from matrices in the form of `coefs_` and `intercepts_`."""
        sizes = [len(coefs[0]), *(len(each) for each in intercepts)]
        if [np.shape(each) for each in coefs] != list(zip(sizes, sizes[1:])):
            raise ValueError("the shapes of coefs_ and intercepts_ do not fit one another")
        dtype = dtype or np.result_type(np.asarray(coefs[0]), np.float32)
        chain = self._chain(sizes, dtype, activates_last)
        parts = [np.ravel(part) for pair in zip(coefs, intercepts) for part in pair]
        return Learner(chain, np.concatenate(parts, dtype=chain.dtype), History(0))

    def _run(
        self, x: Any, coefs: Sequence[Any], intercepts: Sequence[Any], activates_last: bool = False
    ) -> np.ndarray:
        """Applies the network with these matrices to the samples."""
        dtype, last = self._dtype_for(np.asarray(coefs[0])), _RUNNING.get(self)
        learner = self._rebuilt(coefs, intercepts, activates_last, dtype)
        if last and last.chain == learner.chain and np.array_equal(last.weights, learner.weights):
            learner = last
        _RUNNING[self] = learner
        return learner.outputs(self._context(), x)

    def _solve(
        self, fitting: Fitting, fit: FitTask, method: LBFGS | Schedule, iterations: int
    ) -> None:
        """Trains the learner, and warns if it does not converge."""
        history = fit.learner.history
        if isinstance(method, LBFGS):
            problem = fitting.minimise(fit, method, iterations)
        else:
            fitting.descend(fit, method, self._batch_size(), iterations, bool(self.shuffle))
            is_cut_short = len(history.losses) >= iterations and not history.has_converged
            problem = f"it reached max_iter={self.max_iter}" if is_cut_short else None
        if problem:
            warnings.warn(f"{self.solver} did not converge: {problem}", ConvergenceWarning, 4)


def stored_sizes(chain: Chain) -> list[int]:
    """The sizes of the input and of each layer, if a checkpoint's network is a perceptron."""
    allowed = {Dense, *(type(layer) for each in _ACTIVATIONS.values() for layer in each)}
    if len(chain.input_shape) != 1 or not allowed.issuperset(map(type, chain.layers)):
        raise ValueError(f"its network is not a perceptron: {chain.layers!r:.200}")
    return [chain.input_size, *(x.units or 0 for x in chain.layers if isinstance(x, Dense))]


def matrices(learner: Learner) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the weights as `coefs_` and `intercepts_`: the best so far, with early stopping."""
    weights = learner.weights if learner.best is None else learner.best
    tensors = list(learner.chain.tensors(weights).values())
    return [each.T.copy() for each in tensors[::2]], [each.copy() for each in tensors[1::2]]
