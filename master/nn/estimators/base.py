"""What the estimators share: their cluster, checkpoints and pickling."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from ...cluster import Cluster, recall
from ...runtime.context import Context
from ..training import checkpoints
from ..training.chain import Chain
from ..training.checkpoints import Checkpoint
from ..training.files import FilePath, check_writable
from ..training.fitting import Fitting
from ..training.learner import History, Learner
from ..training.optimizers import SGD, Adam
from ..training.records import expect, expect_count, expect_keys, to_json
from ..training.samples import Data

FLOATS = np.float64, np.float32  # input of any other type becomes the first
# A run may go on from a checkpoint although these differ.
_FREE = "epochs", "max_iter", "max_fun", "learning_rate_init", "verbose", "warm_start"
PUBLIC_MODULE = "master.nn"  # the `__module__` of the estimators, which pickles record
_FEATURE_FACTS = "n_features_in_", "feature_names_in_"

_shared: dict[int, Cluster] = {}  # by process
_sharing = threading.Lock()


def _check_features(facts: dict[str, Any], count: int) -> None:
    expect_count("n_features_in_", facts.get("n_features_in_"), count, count)
    if "feature_names_in_" in facts:
        names = expect("feature_names_in_", facts["feature_names_in_"], np.ndarray)
        if names.shape != (count,) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"feature_names_in_ must be {count} names, not {names!r:.80}")


def stored_classes(facts: dict[str, Any]) -> int:
    """Checks the labels that a checkpoint holds, and returns their number."""
    labels = expect("classes_", facts["classes_"], np.ndarray)
    if labels.ndim != 1 or not len(labels) or not all(map(np.isscalar, labels)):
        raise ValueError(f"classes_ must be a list of labels, not {labels!r:.80}")
    return len(labels)


class Estimator(BaseEstimator):
    """The base of the estimators. A fitted one has a `Learner` for each of its networks."""

    cluster: Cluster | None
    verbose: Any
    random_state: Any
    _learners: list[Learner]
    _facts: dict[str, Any]  # of the training set: attributes that come from it alone

    def save(self, path: FilePath) -> None:
        """Writes a checkpoint, which `load_checkpoint` reads."""
        check_is_fitted(self)
        checkpoints.write(path, self._checkpoint(self._current(), self._facts, None))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learners")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the cluster, and names no internal class, so that those may change."""
        state = {**super().__getstate__(), "cluster": None}
        if "_learners" in state:
            state["_learners"] = [learner.record() for learner in self._learners]
        if isinstance(self.cluster, Cluster):
            state["_last_cluster"] = self.cluster._token()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_learners" in state:  # the first release pickled the learners themselves
            records = (x if isinstance(x, dict) else x.record() for x in state["_learners"])
            self._learners = [Learner.from_record(**record) for record in records]

    def __copy__(self) -> Any:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self.__copy__()
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    @classmethod
    def _from_checkpoint(cls, checkpoint: Checkpoint, cluster: Cluster | None) -> Estimator:
        """Makes a fitted estimator. Raises ValueError if the checkpoint's parts do not agree."""
        parameters, fitted = dict(checkpoint.parameters), checkpoint.fitted
        expect_keys("its parameters", parameters, set(cls._get_param_names()) - {"cluster"})
        if isinstance(sizes := parameters.get("hidden_layer_sizes"), list):
            parameters["hidden_layer_sizes"] = tuple(sizes)
        estimator = cls(**parameters, cluster=cluster)
        try:
            estimator._check_stored_settings()
        except (TypeError, OverflowError) as error:  # here the file is wrong, and not the caller
            raise ValueError(f"in its parameters, {error}") from None
        _check_features(fitted, checkpoint.learners[0].chain.input_shape[0])
        facts = {name: x for name, x in fitted.items() if name not in _FEATURE_FACTS}
        estimator._check_stored_fit([learner.chain for learner in checkpoint.learners], facts)
        estimator._adopt(checkpoint.learners, fitted)
        return estimator

    @classmethod
    def _public_class(cls) -> Any:
        """This class, or the one of ours that a user's class derives from."""
        return next(each for each in cls.__mro__ if each.__module__ == PUBLIC_MODULE)

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        """Stores each argument of `__init__` unchanged under its name, as scikit-learn requires."""
        for name, value in arguments.items():
            if name != "self":
                setattr(self, name, value)

    def _context(self) -> Context:
        """Finds the cluster: the given one, else the one before pickling, else a shared one."""
        cluster = self.cluster or recall(getattr(self, "_last_cluster", None)) or _shared_cluster()
        if not isinstance(cluster, Cluster):
            raise TypeError(f"cluster must be a Cluster or None, not {cluster!r:.80}")
        cluster._context.engine.check_open()
        return cluster._context

    def _check_stored_settings(self) -> None:
        """Checks parameters that came from a checkpoint."""
        raise NotImplementedError

    def _check_stored_fit(self, chains: list[Chain], facts: dict[str, Any]) -> None:
        """Raises ValueError unless a checkpoint's networks and facts of its targets agree."""
        raise NotImplementedError

    def _current(self) -> list[Learner]:
        """Returns the learners, with any changes that the user has made to the weights."""
        return self._learners

    def _adopt(self, learners: list[Learner], facts: dict[str, Any]) -> None:
        """Becomes fitted, with these learners and these attributes of the training set."""
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.update(facts, _learners=learners, _facts=facts)

    def _validated(self, *given: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Runs `validate_data` on a copy, so that a failed fit changes nothing.

        Returns its result, and the attributes that it set.
        """
        twin = self.__copy__()
        checked = validate_data(twin, *given, accept_sparse="csr", **options)
        return checked, {x: getattr(twin, x) for x in _FEATURE_FACTS if hasattr(twin, x)}

    @contextlib.contextmanager
    def _fitting(
        self, learners: list[Learner], facts: dict[str, Any], data: Data, path: FilePath | None
    ) -> Iterator[Fitting]:
        """Wraps one fit: it writes checkpoints to `path`, and adopts the learners on success.

        If there is a checkpoint at `path`, its learners take the place of those given.
        """
        context, save = self._context(), None
        if not self.cluster and hasattr(self, "_last_cluster") and not recall(self._last_cluster):
            warnings.warn(
                "this estimator's cluster is not open in this process, so it uses Cluster(). To "
                "keep its own with n_jobs, use joblib.parallel_config('threading')",
                stacklevel=4,
            )
        if path is not None:
            mark = checkpoints.fingerprint(data)

            def save() -> None:
                checkpoints.write(path, self._checkpoint(learners, facts, mark))

            check_writable(path)  # now, rather than after the first epoch
            if os.path.exists(path):
                ours = self._checkpoint(learners, facts, mark)
                learners[:] = _resumed(path, ours, self._public_class())
        with contextlib.closing(Fitting(context, bool(self.verbose), save)) as fitting:
            yield fitting
        self._adopt(learners, facts)

    def _checkpoint(
        self, learners: list[Learner], facts: dict[str, Any], data: str | None
    ) -> Checkpoint:
        kind = self._public_class()
        names = [name for name in kind._get_param_names() if name != "cluster"]
        parameters = {name: getattr(self, name) for name in names}
        return Checkpoint(kind.__name__, parameters, facts, data, learners)

    def _random(self) -> np.random.RandomState:
        random: np.random.RandomState = check_random_state(self.random_state)
        return random


def new_history(random: np.random.RandomState) -> History:
    return History(int(random.randint(2**31 - 1)))


def class_numbers(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Returns each label's index among the sorted `classes`."""
    if len(unknown := y[~np.isin(y, classes)]):
        raise ValueError(f"y has the label {unknown[0]}, but the classes are {classes}")
    return np.searchsorted(classes, y)


def importance_of(weights: Any, *shapes: tuple[int, ...]) -> np.ndarray | None:
    """Checks `sample_weight`, which may have any of the shapes."""
    if weights is None:
        return None
    if np.isscalar(weights):
        weights = np.full(shapes[0], weights)
    given = check_array(
        weights, ensure_2d=False, allow_nd=True, dtype=float, input_name="sample_weight"
    )
    if given.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"sample_weight must have shape {allowed}, not {given.shape}")
    if (given < 0).any() or not given.any():
        raise ValueError("sample_weight must have no negative weights, and not be all zero")
    return np.asarray(given)


def _shared_cluster() -> Cluster:
    with _sharing:
        if os.getpid() not in _shared:
            _shared[os.getpid()] = Cluster()
        return _shared[os.getpid()]


def _fixed(parameter: Any) -> str:
    """Describes a parameter, for comparing with a checkpoint's.

    It leaves out the learning rate, since a run that diverged may go on at a lower one.
    """
    is_optimizer = isinstance(parameter, (SGD, Adam))
    return to_json(dataclasses.replace(parameter, learning_rate=0) if is_optimizer else parameter)


def _architectures(checkpoint: Checkpoint) -> list[Any]:
    """Lists a checkpoint's networks without their dtype, which depends on the cluster."""
    return [(each.chain.layers, each.chain.input_shape) for each in checkpoint.learners]


def _resumed(path: FilePath, ours: Checkpoint, kind: type[Estimator]) -> list[Learner]:
    """Returns the learners to go on with. Raises ValueError if another run wrote the file."""
    with checkpoints.reading(path) as theirs:
        if theirs.estimator == ours.estimator:
            kind._from_checkpoint(theirs, None)  # for its checks
    differences = [
        f"{name} was {theirs.parameters.get(name)!r:.200}"
        for name, value in ours.parameters.items()
        if name not in _FREE and _fixed(value) != _fixed(theirs.parameters.get(name))
    ]
    if theirs.estimator != ours.estimator:
        differences = [f"it holds a {theirs.estimator:.80}"]
    elif ours.learners[0].history.before > theirs.learners[0].history.before:
        return ours.learners  # a warm start, which is further on than the call that wrote it
    elif not theirs.data:
        differences = ["save() wrote it, so train it with load_checkpoint() and warm_start"]
    elif theirs.data != ours.data or to_json(theirs.fitted) != to_json(ours.fitted):
        differences.append("the training data was not the same")
    elif not differences and _architectures(theirs) != _architectures(ours):
        differences = ["its network has other layers"]
    if differences:
        raise ValueError(
            f"{os.fspath(path)} is the checkpoint of another run: {'; '.join(differences)}. "
            "Remove it, or name another file"
        )
    return theirs.learners
