"""Says why the ICD loader could not use a driver. The loader itself passes over it in silence."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

_ELF_MACHINE = slice(18, 20)
_ENTRY_POINTS = "clGetExtensionFunctionAddress", "clIcdGetPlatformIDsKHR"


def why_not_loaded(setting: str) -> str:
    """Loads the driver as the loader does. `setting` is an `.icd` file, or else the library."""
    library = setting
    if setting.endswith(".icd"):
        file = Path(setting)
        if "/" not in setting and (installed := Path("/etc/OpenCL/vendors", file)).exists():
            file = installed
        try:
            library = os.fsdecode(file.read_bytes()).partition("\n")[0]
        except OSError as error:
            return f"it cannot be read ({error.strerror})"
        if not library.strip():
            return "it names no library"
        if not library.isprintable():
            return f"it holds {library[:80]!r}, which is not the name of a library"
        if (file.parent / library).is_file():  # pyopencl's loader finds libraries beside itself
            library = str((file.parent / library).absolute())
    try:
        loaded = ctypes.CDLL(library)
    except OSError as error:
        if _is_for_another_architecture(library):  # dlopen may say that there is no such file
            return f"{library} was built for another architecture than this Python ({error})"
        return str(error)
    if not any(hasattr(loaded, name) for name in _ENTRY_POINTS):
        return f"{library} is not an OpenCL driver: it lacks the symbol {_ENTRY_POINTS[0]}"
    return f"{library} loads, but offers no platform. Its hardware or kernel module may be missing"


def _is_for_another_architecture(library: str) -> bool:
    try:
        with open(library, "rb") as theirs, open(sys.executable, "rb") as ours:
            headers = theirs.read(20), ours.read(20)
    except OSError:
        return False
    are_elf = all(header.startswith(b"\x7fELF") for header in headers)
    return are_elf and headers[0][_ELF_MACHINE] != headers[1][_ELF_MACHINE]
