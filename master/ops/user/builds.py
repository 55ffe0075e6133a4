"""Builds a program on a device, and asks its driver how it reads the source."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
from typing import Any, NamedTuple

from node.wire import ANSWER_KERNEL

from ...analysis.compiled import Compiled, Details
from ...analysis.frontend import branches, dialect
from ...analysis.frontend.dialect import USUAL_MACROS, Dialect
from ...analysis.frontend.directives import is_ambiguous
from ...errors import BuildError, KernelError
from ...plan.tasks import Source
from ...runtime.device import RemoteDevice
from .source import with_users_lines

# PoCL renames its built-ins with macros, which also catch a user's `step`, `length` or `dot`.
_POCL_PREFIX = "_cl_"
# Other options may include files or change the language, in ways that no probe asks about.
_KNOWN_OPTION = re.compile(r"-(cl-(?!std=.*\+\+)\S+|[gw]|O\w?|W[^,]*)")
_MOST_BRANCH_PROBES = 3
_CONST = 1  # CL_KERNEL_ARG_TYPE_CONST


class Build(NamedTuple):
    """A program as one device has built it."""

    kernels: dict[str, Compiled]
    log: str


async def build(device: RemoteDevice, source: Source) -> Build:
    """Builds the program, and describes each of its kernels."""
    try:
        described = await device.build(source)
    except BuildError as error:
        raise BuildError(with_users_lines(str(error), source.text)) from None
    log = with_users_lines(described["log"], source.text)
    if not described["kernels"]:
        return Build({}, log)
    taken = answers = None
    is_understood = False
    with contextlib.suppress(BuildError, KernelError, ValueError):
        taken, defined = await _ask_for_branches(device, source)
        answers = await _ask_for_dialect(device, source, taken, defined)
        is_understood = all(map(_KNOWN_OPTION.fullmatch, shlex.split(source.options)))
    kernels = (
        Compiled(
            name.removeprefix(_POCL_PREFIX),
            name,
            tuple(
                (each.removeprefix(_POCL_PREFIX), type_name, space, bool(qualifiers & _CONST))
                for each, type_name, space, qualifiers, _ in kernel["parameters"]
            ),
            kernel["group_limit"],
            tuple(kernel["required_group"]),
            kernel["local_bytes"],
            *(taken, device.traits.address_bits, answers, device.traits.arithmetic, is_understood),
            Details(
                *(kernel["private_bytes"], kernel["group_multiple"], kernel["attributes"]),
                tuple((qualifiers, access) for *_, qualifiers, access in kernel["parameters"]),
            ),
        )
        for name, kernel in described["kernels"].items()
    )
    return Build({kernel.name: kernel for kernel in kernels}, log)


async def _ask_for_branches(device: RemoteDevice, source: Source) -> tuple[str, frozenset[str]]:
    """Finds the branches that the driver takes, and the unusual names that it defines.

    Raises ValueError if they cannot be established.
    """
    unusual, text = _with_tests_of_names(source.text)
    asked: list[str] = []
    question, answer = branches.probe(text), ""
    while question and [question] != asked[-1:]:
        if len(asked) == _MOST_BRANCH_PROBES:
            raise ValueError("the branches and the line numbers depend on each other")
        asked.append(question)
        answer = branches.answer_in(await _build_probe(device, source, question))
        # The answer may show that a `#line` is skipped, and so that the probe's lines were off.
        question = branches.probe(text, answer)
    defined = frozenset(name for name, bit in zip(unusual, answer) if bit == "1")
    return answer[len(unusual) :], defined


async def _ask_for_dialect(
    device: RemoteDevice, source: Source, taken: str, defined: frozenset[str]
) -> Dialect | None:
    doubts = dialect.doubts(branches.keep_taken(source.text, taken))
    if not any(doubts):
        return None
    question = dialect.probe(USUAL_MACROS | (defined & doubts.names), doubts.redefined)
    kernels = await _build_probe(device, source, question)
    return dialect.decode(kernels[ANSWER_KERNEL]["answer"], doubts)


async def _build_probe(device: RemoteDevice, source: Source, text: str) -> dict[str, Any]:
    return dict((await device.build(Source(text, f"{source.options} -w".lstrip())))["kernels"])


@functools.lru_cache(maxsize=64)
def _with_tests_of_names(text: str) -> tuple[list[str], str]:
    """Lists the unusual names in doubt, and puts an `#ifdef` for each before the text.

    So one build tells both which of them the driver defines and which branches it takes.
    """
    if is_ambiguous(text):
        raise ValueError("drivers may find other directives in the source than the master does")
    names = sorted(dialect.doubts(text).names - USUAL_MACROS)
    return names, "".join(f"#ifdef {name}\n#endif\n" for name in names) + text
