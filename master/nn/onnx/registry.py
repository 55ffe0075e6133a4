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

# Attributes that never affect a result in inference. The schemas say which operators may have them.
_IGNORED = {"consumed_inputs", "broadcast", "is_test", "momentum", "round_mode", "saturate", "seed"}
_IGNORED |= {"spatial", "stash_type", "storage_order"}


@dataclass(frozen=True)
class Operator:
    """A supported ONNX operator.

    `trace` takes the graph, the inputs in order, and the attributes by name. So one parameter
    serves for what is an attribute in old opsets and an input in new ones. It may also take
    `opset`, and the number of `outputs` if it can give several.
    """

    trace: Callable[..., Any]
    constant_inputs: Collection[int] = ()
    only_moves: bool = False  # then it may take integers
    limits: dict[str, Callable[[Any], bool]] = field(default_factory=dict)

    @property
    def has_several_outputs(self) -> bool:
        return "outputs" in self._parameters

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.trace)

    @property
    def _parameters(self) -> list[str]:
        return list(self._signature.parameters)[1:]

    def input_name(self, number: int) -> str:
        return self._parameters[number]

    def problems_with(self, attributes: dict[str, Any]) -> Iterator[str]:
        for name, value in attributes.items():
            if name not in (*self._parameters, *self.limits, *_IGNORED):
                yield f"the attribute {name}"
            elif name in self.limits and not self.limits[name](value):
                yield f"{name}={value!r:.80}"

    def problems_with_input(self, number: int, value: Any) -> Iterator[str]:
        name = self.input_name(number)
        if name in self.limits and not self.limits[name](value):
            yield f"{name} of shape {value.shape}" if value.shape else f"{name}={value}"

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


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str,
    constants: Collection[int] = (),
    only_moves: bool = False,
    **limits: Callable[[Any], bool],
) -> Callable[[F], F]:
    """Makes a decorator that registers a function as the operator `name`.

    `constants` are the inputs that must be constant. `limits` say which values of those attributes
    and constant inputs are supported.
    """

    def register(trace: F) -> F:
        OPERATORS[name] = Operator(trace, constants, only_moves, limits)
        return trace

    return register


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


def scalar(name: str, value: Any, default: float) -> float:
    """Reads one number from an attribute or a constant input, which may be absent."""
    if value is not None and np.size(value) != 1:
        raise ValueError(f"its {name} has shape {np.shape(value)}, and should be one number")
    return default if value is None else float(np.asarray(value, float).item())
