"""What one device's compiler makes of a program."""

from __future__ import annotations

import contextlib
import functools
import re
import shlex
from typing import Any, NamedTuple

from node.wire import ANSWER_KERNEL

from ...errors import BuildError, KernelError
from ...plan.ndrange import Sizes
from ...plan.tasks import Source
from ...runtime.device import RemoteDevice
from . import branches, dialect
from .dialect import USUAL_MACROS, Dialect
from .directives import has_trigraphs
from .source import with_users_lines

# PoCL renames its built-ins with macros, which also catch a user's `step`, `length` or `dot`.
_POCL_PREFIX = "_cl_"
# Other options may include files or change the language, in ways that no probe asks about.
_KNOWN_OPTION = re.compile(r"-(cl-(?!std=.*\+\+)\S+|[gw]|O\w?|W[^,]*)")
_MOST_BRANCH_PROBES = 4


class Compiled(NamedTuple):
    """A kernel, as a driver describes it."""

    name: str
    driver_name: str
    # Name, type, address space and const. The texts are empty if the driver does not tell.
    parameters: tuple[tuple[str, str, str, bool], ...]
    group_limit: int
    required_group: Sizes  # or zeros
    local_bytes: int
    branches: str | None  # those of `#if` that it takes; None if its reading is not established
    address_bits: int = 64
    dialect: Dialect | None = None  # None if the source uses nothing that drivers choose
    compiler: tuple[str, ...] = ()  # tells drivers apart, where its reading is not established

    @property
    def reading(self) -> tuple[Any, ...]:
        """Equal for drivers to which the source means the same."""
        return self.branches, self.dialect or self.address_bits, *self.compiler

    @property
    def has_standard_layout(self) -> bool:
        return not self.dialect or self.dialect.aligns_by_size


async def build(device: RemoteDevice, source: Source) -> dict[str, Compiled]:
    try:
        described = await device.build(source)
    except BuildError as error:
        raise BuildError(with_users_lines(str(error), source.text)) from None
    taken = answers = None
    with contextlib.suppress(BuildError, KernelError, ValueError):
        taken, answers = await _ask_how_it_reads(device, source)
    compiler = device.traits.arithmetic if taken is None else ()
    kernels = (
        Compiled(
            name.removeprefix(_POCL_PREFIX),
            name,
            tuple((each.removeprefix(_POCL_PREFIX), *rest) for each, *rest in parameters),
            group_limit,
            tuple(required_group),
            local_bytes,
            *(taken, device.traits.address_bits, answers, compiler),
        )
        for name, (parameters, group_limit, required_group, local_bytes, *_) in described.items()
    )
    return {kernel.name: kernel for kernel in kernels}


async def _ask_how_it_reads(device: RemoteDevice, source: Source) -> tuple[str, Dialect | None]:
    """The branches that the driver takes, and its dialect.

    Raises what a probe raises, or ValueError, if they cannot be established.
    """
    options = shlex.split(source.options)
    if has_trigraphs(source.text) or not all(map(_KNOWN_OPTION.fullmatch, options)):
        raise ValueError("drivers may read the source in ways that the probes cannot show")

    async def ask(text: str) -> dict[str, Any]:
        return await device.build(Source(text, shlex.join([*options, "-w"])))

    unusual, text = _with_tests_of_names(source.text)
    question, answer = branches.probe(text), ""
    for _ in range(_MOST_BRANCH_PROBES):
        if not question:
            break
        answer = branches.answer_in(await ask(question))
        # The answer may show that a `#line` is skipped, and so that the probe's lines were off.
        asked, question = question, branches.probe(text, answer)
        question = None if question == asked else question
    if question:
        raise ValueError("the branches and the line numbers depend on each other")
    defined = {name for name, bit in zip(unusual, answer[1:]) if bit == "1"}
    taken = answer[1 + len(unusual) :] and "b" + answer[1 + len(unusual) :]
    doubts = dialect.doubts(branches.keep_taken(source.text, taken))
    if not any(doubts):
        return taken, None
    *_, written = (await ask(dialect.probe(USUAL_MACROS | (defined & doubts.names))))[ANSWER_KERNEL]
    return taken, dialect.decode(written, doubts)


@functools.lru_cache(maxsize=64)
def _with_tests_of_names(text: str) -> tuple[list[str], str]:
    """The unusual names in doubt, and the text after an `#ifdef` for each.

    So one build tells both which of them the driver defines and which branches it takes.
    """
    names = sorted(dialect.doubts(text).names - USUAL_MACROS)
    return names, "".join(f"#ifdef {name}\n#endif\n" for name in names) + text
