"""The loops that fit a network: over epochs of batches, and SciPy's L-BFGS."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Optional

import numpy as np

from ...display.progress import Progress
from ...runtime.context import Context
from ...runtime.tally import Tally
from .layers import Dropout
from .learner import Learner, Objective
from .optimizers import LBFGS, Stochastic
from .samples import Data, TrainingSet

_JOB_SECONDS = 0.5  # between chances to deal again, to show progress and to take a checkpoint
_CHECKPOINT_SECONDS = 30  # within an epoch
_CHECKPOINT_SHARE = 0.05  # of the time, at most

# It gives the next epoch's optimiser, unless it is time to stop.
Schedule = Callable[[], Optional[Stochastic]]


class FitTask(NamedTuple):
    """A network, the samples to fit it to, and the function to minimise."""

    learner: Learner
    data: Data
    objective: Objective


class Fitting:
    """Runs one call of `fit`. It shows progress, and calls `save` for each checkpoint."""

    def __init__(self, context: Context, verbose: bool, save: Callable[[], None] | None) -> None:
        self.context = context
        self._verbose, self._save = verbose, save
        self._tally, self._progress = self._watch = Tally("fit"), Progress()
        self._saved_at, self._saving_seconds = time.perf_counter(), 0.0

    def close(self) -> None:
        self._progress.close()

    def descend(
        self, fit: FitTask, schedule: Schedule, batch: int, epochs: int, shuffle: bool
    ) -> None:
        """Trains by gradient descent until the history has `epochs`, or the schedule ends it."""
        (learner, data, objective), history = fit, fit.learner.history
        samples = TrainingSet(data, batch, learner.chain.dtype, self.context)
        layout, total, most = samples.layout, samples.layout.total, samples.most_turns
        length, first = 1, len(history.losses)
        while (optimizer := schedule()) and (epoch := len(history.losses)) < epochs:
            order = layout.order(np.random.default_rng([history.seed, epoch]) if shuffle else None)
            started, begun = time.perf_counter(), history.turn
            while history.turn < layout.turns:
                turns = range(history.turn, min(history.turn + length, layout.turns))
                batches, picks = list(map(layout.batch, turns)), order[:, turns.start : turns.stop]
                job_started = time.perf_counter()
                # The same slots fill the short batch in each epoch, so it must not count for more.
                method = (objective, optimizer), self._watch, shuffle
                losses = learner.descend(samples, picks, batches, *method)
                history.add_steps(len(turns), float(losses @ batches))
                pace = (time.perf_counter() - job_started) / len(turns)
                length = max(min(int(_JOB_SECONDS / pace), 4 * length, most), 1)
                seen = min(history.turn * layout.slots, total)
                rate = (seen - begun * layout.slots) / (time.perf_counter() - started)
                done = (epoch - first + seen / total) / (epochs - first)
                note = f"epoch {epoch + 1}/{epochs}, loss {history.loss_so_far / seen:.4g}"
                self._show(done, f"{note}, {rate:,.0f} samples/s", seen == total)
                if seen < total:
                    self._checkpoint(_CHECKPOINT_SECONDS)
            loss = history.loss_so_far / total
            if objective.penalty:
                given = total if data.importance is None else float(np.sum(data.importance))
                loss += _penalty(learner, learner.weights, objective) * layout.turns / given
            history.end_epoch(loss, total)
            self._checkpoint(0)
        self._finish(learner)

    def minimise(self, fit: FitTask, optimizer: LBFGS, iterations: int) -> str | None:
        """Trains by L-BFGS until the history has `iterations`. Says why if it did not converge."""
        from scipy.optimize import minimize

        learner, data, objective = fit
        chain, history, total = learner.chain, learner.history, data.x.shape[0]
        if any(isinstance(each.layer, Dropout) for each in chain.traced):
            raise ValueError(
                "L-BFGS needs the same loss at each evaluation, so it takes no Dropout"
            )
        if (left := iterations - len(history.losses)) <= 0:
            return None
        learner.withdraw()
        samples = TrainingSet(data, total, chain.dtype, self.context)
        weights, share = learner.weights.copy(), 1 / samples.importance(np.arange(total))
        learnt, evaluations, started = chain.learnt_size, 0, time.perf_counter()

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal evaluations
            weights[:learnt], evaluations = point, evaluations + 1
            loss, result = learner.gradient(samples, objective, weights, self._watch)
            weights[learnt:], gradient = result[learnt:], result[:learnt].astype(float)
            for part in chain.penalised if objective.penalty else ():
                span = slice(part.start, part.stop)
                gradient[span] += objective.penalty * share * point[span]
            return loss + _penalty(learner, point, objective) * share, gradient

        def note(intermediate_result: Any) -> None:  # SciPy goes by the parameter's name
            weights[:learnt] = intermediate_result.x
            learner.set_weights(weights.copy())
            history.losses.append(loss := float(intermediate_result.fun))
            rate, done = evaluations * total / (time.perf_counter() - started), len(history.losses)
            text = f"iteration {done}/{iterations}, loss {loss:.4g}, {rate:,.0f} samples/s"
            self._show(done / iterations, text, True)
            self._checkpoint(0)

        options = {"maxiter": left, "maxfun": optimizer.max_evaluations}
        options |= {"gtol": optimizer.tolerance, "maxcor": optimizer.history}  # type: ignore[dict-item]
        with _ONE_BLAS_THREAD:
            start = weights[:learnt].astype(float)
            result = minimize(evaluate, start, (), "L-BFGS-B", True, callback=note, options=options)
        if not history.losses:
            history.losses.append(float(result.fun))
        self._finish(learner)
        return str(result.message) if result.status else None

    def _finish(self, learner: Learner) -> None:
        learner.withdraw()
        learner.check_finite()
        if self._save:
            self._save()

    def _show(self, done: float, note: str, is_milestone: bool) -> None:
        self._progress.begin_part(done, 0, note)
        if self._verbose and is_milestone:
            self._progress.close()
            print(note, flush=True)
        else:
            self._progress.show(self._tally.label, 0)

    def _checkpoint(self, least_seconds: float) -> None:
        started = time.perf_counter()
        wait = max(least_seconds, self._saving_seconds / _CHECKPOINT_SHARE)
        if self._save and started - self._saved_at >= wait:
            self._save()
            self._saved_at = time.perf_counter()
            self._saving_seconds = self._saved_at - started


class _OneBlasThread:
    """A context manager that limits BLAS to one thread.

    Idle BLAS threads spin, which would take the cores of nodes on this machine.

    The limit is the process's, so only the last of several fits at once may lift it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @functools.cached_property
    def _pools(self) -> Any:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._limit = self._pools.limit(limits=1, user_api="blas")
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._limit.restore_original_limits()


_ONE_BLAS_THREAD = _OneBlasThread()


def _penalty(learner: Learner, weights: np.ndarray, objective: Objective) -> float:
    parts = (weights[part.start : part.stop] for part in learner.chain.penalised)
    return objective.penalty / 2 * sum(float(np.einsum("i,i", part, part)) for part in parts)
