"""Finds which of a launch's arguments made it need a new plan."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from ...analysis.classes import Classifier
from ...analysis.program import Facts
from .arguments import Array, Binding
from .survey import Survey, remember

_PLANS_COMPARED, _KEYS_KEPT = 4, 256


class Replans:
    """Remembers the arguments of one kernel's latest plans."""

    def __init__(self) -> None:
        self._keys: dict[int, None] = {}  # by hash, so that they keep nothing alive
        self._latest: deque[dict[str, Any]] = deque(maxlen=_PLANS_COMPARED)

    def changed(
        self,
        key: Hashable,
        facts: Facts,
        sizes: Sequence[Any],
        binding: Binding,
        values: list[Any],
        survey: Survey | None,
        is_spread: bool,
    ) -> list[str]:
        """Notes a plan. Names each argument that, by itself, rules out all the latest plans.

        `values` are the arguments as the analysis takes them.
        """
        if (mark := hash(key)) in self._keys:
            return []
        remember(self._keys, mark, None, _KEYS_KEPT)
        given = dict(zip(("global_size", "local_size", "global_offset"), sizes))
        numbers: dict[str, int] = {}  # of the scalars that matter only through their class
        for number, (parameter, argument) in enumerate(zip(facts.parameters, binding.arguments)):
            if type(argument) is Array:
                given[parameter.name] = argument.start, argument.nbytes
            elif type(argument) is bytes and is_spread and number in (facts.strided_by or ()):
                given[parameter.name] = argument
            elif type(argument) is bytes and survey and number in facts.indexing:
                given[parameter.name], numbers[parameter.name] = argument, number

        def is_alike(name: str, earlier: Any) -> bool:
            if earlier == given[name] or name not in numbers or not survey:
                return bool(earlier == given[name])
            classifier, others = survey.scalars[0], list(values)
            assert isinstance(classifier, Classifier)
            others[numbers[name]] = earlier
            return classifier.class_of(others) == classifier.class_of(values)

        latest = list(self._latest)
        self._latest.append(given)
        olds = {name: [each[name] for each in latest if name in each] for name in given}
        return [n for n, old in olds.items() if old and not any(is_alike(n, e) for e in old)]
