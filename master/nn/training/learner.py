"""A network with its weights, which are on the master or on a cluster."""

from __future__ import annotations

import math
import struct
import time
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...display.progress import Progress
from ...errors import ClusterError
from ...ops.arrays import ClusterArray, new_result
from ...plan.tasks import Read
from ...runtime.context import Context
from ...runtime.memory.buffer import Buffer
from ...runtime.tally import Tally
from ..forward import ForwardMemo
from ..prediction import run_forward
from .chain import Chain
from .job import DivergenceError, Step, TrainingJob
from .optimizers import Stochastic
from .passes import Recipe
from .samples import TrainingSet
from .team import Slots

Watch = tuple[Tally, Progress]


class Objective(NamedTuple):
    """The function that training minimises.

    It is `factor` times the samples' weighted mean loss, plus half `penalty` times the products'
    squared weights, shared among the batch's samples as in scikit-learn.
    """

    loss: str
    factor: float = 1.0
    penalty: float = 0.0


@dataclass
class History:
    """How far training has come."""

    seed: int
    steps: int = 0  # that the moments have seen
    turn: int = 0  # within the present epoch
    loss_so_far: float = 0.0  # its losses, each times its batch
    losses: list[float] = field(default_factory=list)  # of the finished epochs or iterations
    before: int = 0  # how many of those came before the latest call
    seen: int = 0  # samples, in finished epochs
    # For stopping when scores, of which more is better, no longer rise:
    judged: int = 0  # epochs
    best_score: float | None = None
    stalls: int = 0  # epochs since the last gain
    slowdowns: int = 0  # of an adaptive rate
    has_converged: bool = False
    validation_scores: list[float] = field(default_factory=list)

    def begin_fit(self) -> None:
        """Starts a new call of `fit`: at the beginning of an epoch, counting epochs from here."""
        self.turn, self.loss_so_far, self.before = 0, 0.0, len(self.losses)

    def add_steps(self, count: int, loss: float) -> None:
        """Records steps within an epoch. `loss` is the sum of their losses times their batches."""
        self.turn, self.loss_so_far = self.turn + count, self.loss_so_far + loss

    def end_epoch(self, loss: float, samples: int) -> None:
        self.losses.append(loss)
        self.turn, self.loss_so_far, self.seen = 0, 0.0, self.seen + samples

    def end_plateau(self, may_slow: bool) -> None:
        """Responds to scores that have stopped rising: lowers the rate, or else ends training."""
        if may_slow:
            self.slowdowns, self.stalls = self.slowdowns + 1, 0
        else:
            self.has_converged = True

    def forget_scores(self) -> None:
        self.judged, self.best_score, self.has_converged = len(self.losses), None, False
        self.stalls = self.slowdowns = 0

    def judge(self, score: float, tolerance: float) -> bool:
        """Notes the last epoch's score. Returns whether it is the best so far."""
        best = -math.inf if self.best_score is None else self.best_score
        self.stalls = self.stalls + 1 if score < best + tolerance else 0
        self.judged, self.best_score = len(self.losses), max(best, score)
        return score > best


Course = History  # its name in the first release's pickles


class _Resident:
    """A learner's weights and moments on one cluster."""

    def __init__(self, context: Context, chain: Chain, weights: np.ndarray) -> None:
        self.context = context
        self.weights = _uploaded(context, weights)
        self.moments: ClusterArray | None = None
        self.is_ahead = False  # of the master's copy
        self.inference = chain.network(Read(self.weights._buffer, self.weights._buffer.whole))
        self.memo = ForwardMemo()


def _uploaded(context: Context, values: np.ndarray) -> ClusterArray:
    array = ClusterArray(context, values.shape, values.dtype)
    if values.any():
        array.set(values)
    return array


class Learner:
    """A network with its weights, its optimiser's moments and its history.

    Training keeps the weights on the cluster. They are fetched when they are asked for.
    """

    def __init__(
        self,
        chain: Chain,
        weights: np.ndarray,
        history: History,
        moments: np.ndarray | None = None,
        best: np.ndarray | None = None,
    ) -> None:
        self.chain, self.history = chain, history
        self.best = best  # the weights that early stopping would go back to
        none = np.zeros((0, chain.learnt_size), chain.dtype)
        self._weights, self._moments = weights, none if moments is None else moments
        self._resident: _Resident | None = None
        self._last_team: Slots = {}

    def __getstate__(self) -> dict[str, Any]:
        self._fetch()
        return {**vars(self), "_resident": None, "_last_team": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "course" in state:  # as the first release called it
            self.history = vars(self).pop("course")

    def record(self) -> dict[str, Any]:
        """Its state as plain values, arrays and layers, for `from_record`."""
        self._fetch()
        return {
            "network": (self.chain.layers, self.chain.input_shape, self.chain.dtype),
            "history": asdict(self.history),
            "vectors": (self._weights, self._moments, self.best),
        }

    @classmethod
    def from_record(cls, network: Any, history: dict[str, Any], vectors: Any) -> Learner:
        weights, moments, best = vectors
        return cls(Chain(*network), weights, History(**history), moments, best)

    @property
    def weights(self) -> np.ndarray:
        resident = self._resident
        return resident.weights.get() if resident and resident.is_ahead else self._weights

    def set_weights(self, values: np.ndarray) -> None:
        if self._resident and self._resident.context.engine.closed:
            self._resident = None
        if self._resident:
            self._resident.weights.set(values)
        self._weights = values

    @property
    def moments(self) -> np.ndarray:
        self._fetch()
        return self._moments

    def reset_moments(self, count: int) -> None:
        """Gives each weight `count` moments of zero, as a new optimiser starts with."""
        self.withdraw()
        self._moments = np.zeros((count, self.chain.learnt_size), self.chain.dtype)

    def keep_as_best(self) -> None:
        """Remembers the present weights, for early stopping to go back to."""
        self.best = self.weights

    def check_finite(self) -> None:
        if not np.isfinite(self.weights).all():
            raise DivergenceError.of("the last step left weights that are not finite")

    def withdraw(self) -> None:
        """Brings its state to the master, and frees the nodes' copies."""
        self._fetch()
        self._resident, self._last_team = None, {}

    def outputs(self, context: Context, x: Any) -> np.ndarray:
        """Runs the network on the samples."""
        resident, chain = self._on(context), self.chain
        y, _ = new_result(context, (x.shape[0], chain.output_size), chain.dtype, False)
        if len(y):
            run_forward(resident.context, resident.inference, [x], 1, [y], resident.memo)
        return np.reshape(y, (len(y), *chain.output_shape))

    def descend(
        self,
        samples: TrainingSet,
        order: np.ndarray,
        batches: list[int],
        method: tuple[Objective, Stochastic],
        watch: Watch | None = None,
        is_even: bool = False,
    ) -> np.ndarray:
        """Takes a step for each column of `order`. Returns their losses, without the penalty.

        If `is_even`, a sample counts for no more in a short batch than in a whole one.
        """
        (objective, optimizer), chain, history = method, self.chain, self.history
        if len(self._moments) != optimizer._moments:
            self.reset_moments(optimizer._moments)
            history.steps = 0
        resident = self._on(context := samples.context)
        if resident.moments is None:
            resident.moments = _uploaded(context, self._moments)
        steps, totals = [], []
        for turn, batch in enumerate(batches):
            number, total = history.steps + turn, samples.importance(order[:batch, turn]) or 1
            settings = optimizer._settings(number + 1)._asdict()
            share = (batch / samples.layout.slots if is_even else 1) / total
            settings["decay"] = objective.penalty * share or optimizer.weight_decay
            settings["scale"] = objective.factor * share
            steps.append(Step(number, batch, self._values(number, turn, len(batches), settings)))
            totals.append(total)
        spares_biases = bool(objective.penalty)
        recipe = Recipe(chain, samples.layout, objective.loss, optimizer._rule, spares_biases)
        state = resident.weights._buffer, resident.moments._buffer
        resident.is_ahead = True
        context.state_holders.add(self)
        job = TrainingJob(context, recipe, samples, np.ascontiguousarray(order), steps, state)
        losses = self._run(context, job, watch)
        history.steps += len(steps)
        return np.asarray(losses * objective.factor / totals)

    def gradient(
        self, samples: TrainingSet, objective: Objective, weights: np.ndarray, watch: Watch | None
    ) -> tuple[float, np.ndarray]:
        """Returns the loss of all samples, and its gradient followed by the next running weights.

        Both are without the penalty.
        """
        layout, number = samples.layout, self.history.steps
        order, gradient = np.arange(layout.total, dtype="<i4"), np.empty_like(weights)
        scale = objective.factor / (samples.importance(order) or 1)
        step = Step(number, layout.total, self._values(number, 0, 1, {"scale": scale}))
        recipe = Recipe(self.chain, layout, objective.loss, None)
        state = Buffer.borrow(weights), Buffer.borrow(gradient, is_result=True)
        job = TrainingJob(samples.context, recipe, samples, order, [step], state)
        (loss,) = self._run(samples.context, job, watch)
        return float(loss * scale), gradient

    def _values(
        self, step: int, turn: int, turns: int, reals: dict[str, float]
    ) -> dict[str, bytes]:
        """Encodes the scalars that change with each step, by their variables' names."""
        key = (self.history.seed * 0x9E3779B1 + step * 0x85EBCA77) % 2**32
        with np.errstate(over="ignore"):
            values = {name: self.chain.dtype.type(value).tobytes() for name, value in reals.items()}
        wholes = {"key": key, "turn": turn, "turns": turns}
        return {**values, **{name: struct.pack("<I", value) for name, value in wholes.items()}}

    def _run(self, context: Context, job: TrainingJob, watch: Watch | None) -> np.ndarray:
        """Runs the job, tells its planner how long a step took, and returns the steps' losses."""
        context.run(job, "training", job.reads, job.writes, watch)
        if job.team is self._last_team:  # or its time would include sending data, and compiling
            seconds = time.perf_counter() - job.planned_at
            job.planner.observe_step(job.team, seconds / len(job.losses))
        self._last_team = job.team
        return job.losses

    def _on(self, context: Context) -> _Resident:
        """Returns its state on this cluster, moving it there if need be."""
        context.engine.check_open()
        if not (resident := self._resident) or resident.context is not context:
            self.withdraw()
            resident = self._resident = _Resident(context, self.chain, self._weights)
        return resident

    def _fetch(self) -> None:
        """Brings the master's copy of the weights and moments up to date."""
        if (resident := self._resident) and resident.is_ahead and resident.moments is not None:
            if resident.context.engine.closed:
                raise ClusterError("the latest weights were on a cluster that an error closed")
            self._weights, self._moments = resident.weights.get(), resident.moments.get()
            resident.is_ahead = False
