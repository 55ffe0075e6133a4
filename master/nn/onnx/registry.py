"""The table of supported ONNX operators, each described by the function that traces it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..graph.builder import MOST_AXES, Graph

F = TypeVar("F", bound=Callable[..., Any])
# Takes an attribute or a constant input. Says in a user's words what of it cannot run, if anything.
Limit = Callable[[Any], Any]

# Attributes that never affect a result in inference. The schemas say which operators may have them.
_IGNORED = {"consumed_inputs", "broadcast", "is_test", "momentum", "round_mode", "saturate", "seed"}
_IGNORED |= {"spatial", "stash_type", "precision"}


@dataclass(frozen=True)
class Operator:
    """A supported ONNX operator.

    `trace` takes the graph, the inputs in order, and the attributes by name. So one parameter
    serves for what is an attribute in old opsets and an input in new ones. It may also take
    `opset`, and the number of `outputs` if it can give several. Inputs are views, except the
    `constant_inputs`, which are arrays.
    """

    trace: Callable[..., Any]
    constant_inputs: Collection[int] = ()
    indices: Collection[int] = ()  # inputs that may be computed, but cost less as constants
    is_slow_to_fold: bool = False  # so even its constants are better left to the devices
    limits: dict[str, Limit] = field(default_factory=dict)

    @property
    def has_several_outputs(self) -> bool:
        return "outputs" in self._parameters

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.trace)

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return list(self._signature.parameters)[1:]

    def input_name(self, number: int) -> str:
        return self._parameters[number]

    def problems_with(self, settings: dict[str, Any]) -> Iterator[str]:
        """Says what cannot run of some attributes and constant inputs, given by name."""
        for name, value in settings.items():
            if name not in (*self._parameters, *self.limits, *_IGNORED):
                yield f"the attribute {name}"
            elif name in self.limits and (problem := self.limits[name](value)):
                yield problem

    def apply(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        attributes: dict[str, Any],
        opset: int,
        outputs: int,
    ) -> list[Any]:
        known = {**attributes, "opset": opset, "outputs": outputs}
        settings = {name: known[name] for name in self._parameters if name in known}
        try:
            self._signature.bind(graph, *inputs, **settings)
        except TypeError as error:
            raise ValueError(f"the node is malformed: {error}") from None
        results = self.trace(graph, *inputs, **settings)
        return results if type(results) is list else [results]


OPERATORS: dict[str, Operator] = {}  # by name, after the domain if it is not ONNX's own


def operator(
    name: str,
    constants: Collection[int] = (),
    indices: Collection[int] = (),
    is_slow_to_fold: bool = False,
    **limits: Limit,
) -> Callable[[F], F]:
    """Makes a decorator that registers a function as the operator `name`. See `Operator`."""

    def register(trace: F) -> F:
        OPERATORS[name] = Operator(trace, constants, indices, is_slow_to_fold, limits)
        return trace

    return register


def among(what: str, *allowed: Any) -> Limit:
    """Makes a limit that allows only these values of a setting that users know as `what`."""
    return lambda value: value not in allowed and f"{what} {value!r:.80}"


def axis_of(axis: Any, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return int(axis) % rank


def integers(values: Any, most: int = 2 * MOST_AXES) -> list[int]:
    """Reads a list of integers from an attribute or a constant input, which may be absent."""
    if values is None:
        return []
    if (size := np.size(values)) > most:
        raise ValueError(f"a list of {size:,} integers is too long; the most is {most:,}")
    return [int(each) for each in np.ravel(values)]


def integer(name: str, value: Any) -> int:
    if len(listed := integers(value)) != 1:
        raise ValueError(f"its {name} has shape {np.shape(value)}, and should be one number")
    return listed[0]
