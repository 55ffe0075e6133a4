"""Links compiled objects by joining their sources, so that linked kernels split as others do.

Each source is a unit. In the joined text, a unit's macros end where it does. Its private names are
its types, enum constants, and static and inline definitions. Where units define one alike, as
through a header, the first definition serves all. Where they differ, each gets a name of its own.
Undefined and duplicate functions are left for the nodes' compilers to find.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ..analysis.frontend import parser
from ..analysis.frontend.declarations import Declaration, FileScope, Name, file_scope
from ..analysis.frontend.dialect import setting_macros, with_device_macros
from ..analysis.frontend.directives import DIRECTIVE, TOKEN, vocabulary
from ..ops.user.survey import LOCK
from ..plan.tasks import Source
from .device import VirtualDevice
from .macros import device_macros, language_version
from .options import RELAXATIONS

_RENAMED = re.compile(r"\bclspan_unit\d+_")
_SINGLE_PRECISION = "-cl-single-precision-constant"
_NEEDS_ALL_UNITS = RELAXATIONS | {_SINGLE_PRECISION}
_DOUBLE = r"(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+|0[xX][\da-fA-F.]+[pP][-+]?\d+"
_DOUBLE_OR_TOKEN = re.compile(rf"((?:{_DOUBLE})(?![\w.]))|\.?\d[\w.]*|{TOKEN.pattern}")
_IMPLIED = {
    "-cl-fast-relaxed-math": ("-cl-finite-math-only", "-cl-unsafe-math-optimizations"),
    "-cl-unsafe-math-optimizations": ("-cl-no-signed-zeros", "-cl-mad-enable"),
}

Meaning = frozenset[str]  # a private name's definition, and those of all the names that it uses


def join(units: Sequence[Source], device: VirtualDevice, is_complete: bool) -> Source:
    """Makes the one source that the nodes build.

    Raises ValueError if the units should be complete, but use a variable that none defines.
    """
    macros = [device_macros(unit, device) for unit in units]
    if len(units) == 1:
        return Source(with_device_macros(units[0].text, macros[0]), units[0].options)
    with LOCK:
        scopes = [file_scope(u.text, u.options.split(), m) for u, m in zip(units, macros)]
        private = {name.spelling for scope in scopes for name in _private_names(scope)}
        built_in = parser.built_ins_among(private)
    if is_complete:
        _check_variables(scopes)
    common = {name: value for each in macros for name, value in each.items()}
    texts, names, options = [], _Names(scopes, built_in), _joint_options(units)
    for number, (unit, scope, own) in enumerate(zip(units, scopes, macros)):
        repeated, renames = names.resolve(number)
        text = _rewritten(unit.text, scope, repeated, renames)
        text = re.sub(r'(?m)^(#line \d+ "<source)>"$', rf'\1 {number + 1}>"', text)
        if _SINGLE_PRECISION in unit.options and _SINGLE_PRECISION not in options:
            text = _DOUBLE_OR_TOKEN.sub(lambda token: token[0] + "f" * bool(token[1]), text)
        differing = {name: value for name, value in own.items() if value != common[name]}
        texts.append(_contained(setting_macros(differing) + text))
    return Source(with_device_macros("".join(texts), common), options)


def users_names(text: str) -> str:
    """Undoes the renaming of private names, in a log or in a parameter's name or type."""
    return _RENAMED.sub("", text)


def _private_names(scope: FileScope) -> set[Name]:
    return {name for declaration in scope.declarations for name in declaration.private}


def _check_variables(scopes: Sequence[FileScope]) -> None:
    """Some drivers would find an undefined one only when a kernel is launched."""
    exported = {name for scope in scopes for name in scope.exported}
    for scope in scopes:
        for name in (name for each in scope.declarations for name in each.uses):
            if scope.imported.get(name.spelling) and name.spelling not in exported:
                raise ValueError(f"error: undefined reference to the variable '{name.spelling}'")


class _Names:
    """Decides, for one unit after another, what becomes of its private names."""

    def __init__(self, scopes: Sequence[FileScope], built_in: set[str]) -> None:
        self._scopes = scopes
        self._exported = {name for scope in scopes for name in scope.exported} | built_in
        self._imported = {name for scope in scopes for name in scope.imported}
        self._spellings: dict[Name, dict[Meaning, str]] = {}
        self._definitions: list[dict[Name, list[Declaration]]] = [{} for _ in scopes]
        for scope, definitions in zip(scopes, self._definitions):
            for declaration in scope.declarations:
                for name in declaration.private:
                    definitions.setdefault(name, []).append(declaration)

    def resolve(self, number: int) -> tuple[list[Declaration], dict[Name, str]]:
        """Finds a unit's declarations that repeat an earlier unit's, and its names that change."""
        scope, repeated, renames = self._scopes[number], set(), {}
        for name in self._definitions[number]:
            meaning, spellings = self._meaning(number, name), self._spellings.setdefault(name, {})
            if meaning in spellings:
                repeated.add(name)
            elif spellings or self._is_public(name, scope):
                spellings[meaning] = f"clspan_unit{number + 1}_{name.spelling}"
            else:
                spellings[meaning] = name.spelling
            if spellings[meaning] != name.spelling:
                renames[name] = spellings[meaning]
        return [each for each in scope.declarations if each.private & repeated], renames

    def _is_public(self, name: Name, scope: FileScope) -> bool:
        """Whether other units mean something else by it."""
        is_awaited = name.spelling in self._imported and name.spelling not in scope.inline
        return not name.is_tag and (name.spelling in self._exported or is_awaited)

    def _meaning(self, number: int, name: Name) -> Meaning:
        reached: set[Declaration] = set()
        pending = [(number, name)]
        while pending:
            number, name = pending.pop()
            if name.is_tag and name not in self._definitions[number]:  # a struct that it only names
                number = next((n for n, each in enumerate(self._definitions) if name in each), 0)
            for declaration in self._definitions[number].get(name, ()):
                if declaration not in reached:
                    reached.add(declaration)
                    pending += ((number, each) for each in declaration.uses | declaration.private)
        return frozenset(declaration.text for declaration in reached)


def _rewritten(
    text: str, scope: FileScope, repeated: Iterable[Declaration], renames: Mapping[Name, str]
) -> str:
    """Blanks the repeated declarations, and renames. Directives stay, and so do line numbers."""
    pastes = vocabulary(text).pastes
    text = text.encode().decode("latin-1")  # so that clang's offsets index it
    code = DIRECTIVE.sub(lambda match: _blank(match[0]) if match["name"] else match[0], text)
    characters = list(text)
    for declaration in repeated:
        for token in TOKEN.finditer(code, declaration.start, _end(declaration, code)):
            characters[token.start() : token.end()] = _blank(token[0])
    previous = ""

    def renamed(token: re.Match[str]) -> str:
        nonlocal previous
        word, before = token[0], previous
        previous = previous if word.startswith(("/*", "//", "\\")) else word
        if before in (".", "->", "#", "pragma") or scope.members.get(token.start()) == word:
            return word
        return renames.get(Name(word, before in ("struct", "union", "enum")), word)

    text = TOKEN.sub(renamed, "".join(characters)).encode("latin-1").decode()
    # A macro also catches the names that `##` makes, but it would catch members too.
    pasted = {name.spelling: new for name, new in renames.items() if pastes}
    members = set(scope.members.values())
    return setting_macros({old: new for old, new in pasted.items() if old not in members}) + text


def _end(declaration: Declaration, code: str) -> int:
    """Finds where a declaration's text ends.

    If its last word is a macro's argument, clang says that it ends where that call starts.
    """
    end, depth = declaration.stop, 0
    if not re.compile(r"\w+\s*\(").match(code, end):
        return end
    for token in TOKEN.finditer(code, end):
        depth += (token[0] == "(") - (token[0] == ")")
        if token[0] == ")" and not depth:
            return token.end()
    return end


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _contained(text: str) -> str:
    """Makes a unit's macros and its choice of contraction end with it."""
    words = vocabulary(text)
    before, after = (
        "".join(f'#pragma {verb}_macro("{name}")\n' for name in sorted(words.redefined))
        for verb in ("push", "pop")
    )
    contraction = "#pragma OPENCL FP_CONTRACT DEFAULT\n" * ("FP_CONTRACT" in words.words)
    return before + text + after + contraction


def _joint_options(units: Sequence[Source]) -> str:
    """Chooses options that suit every unit. Each has given its warnings when it was compiled."""
    each = [set(unit.options.split()) for unit in units]
    for options in each:
        for option, implied in _IMPLIED.items():
            options.update(implied if option in options else ())
    anywhere = {option for options in each for option in options}
    joint = {o for o in anywhere - _NEEDS_ALL_UNITS if not o.startswith(("-cl-std=", "-Werror"))}
    joint |= anywhere.intersection(*each) & _NEEDS_ALL_UNITS
    version = max(language_version(unit.options) for unit in units)
    if version > 120:
        joint.add(f"-cl-std=CL{version // 100}.0")
    return " ".join(sorted(joint | {"-w"}))
