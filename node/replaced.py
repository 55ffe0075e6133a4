"""Undoes what `clspan run` did to the environment, so that a node finds the machine's drivers."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping, MutableMapping

# Holds a JSON object: for each variable that was replaced, its former value or null, and its new.
VARIABLE = "CLSPAN_REPLACED"


def replace(environment: MutableMapping[str, str], settings: Mapping[str, str | None]) -> None:
    """Applies the settings, in a way that `restore` can undo. A value of None unsets."""
    restore(environment)  # one `clspan run` may start another
    changes = {name: (environment.get(name), value) for name, value in settings.items()}
    for name, value in settings.items():
        _assign(environment, name, value)
    environment[VARIABLE] = json.dumps(changes)


def restore(environment: MutableMapping[str, str]) -> None:
    """Gives back the former values, except to variables that the program has set again since."""
    with contextlib.suppress(ValueError, TypeError, AttributeError):  # not written by `replace`
        for name, (former, replacement) in json.loads(environment.pop(VARIABLE, "{}")).items():
            if environment.get(name) == replacement:
                _assign(environment, name, former)
    for name in "OCL_ICD_VENDORS", "OCL_ICD_FILENAMES":  # in case a program has dropped the record
        if os.path.basename(environment.get(name, "")).startswith("libclspan"):
            del environment[name]


def _assign(environment: MutableMapping[str, str], name: str, value: str | None) -> None:
    if value is None:
        environment.pop(name, None)
    else:
        environment[name] = value
