"""Copies of pip's PoCL whose LLVM reports a chosen model of processor.

That one answer is all that differs on a processor which its LLVM takes for another, so a copy has
the real fault. Run as a script, it changes a library in place.
"""

import importlib.util
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path


def set_model(library, model):
    """Overwrites llvm::sys::getHostCPUName, which returns an address and a length."""
    symbols = subprocess.check_output(["nm", "--no-sort", library], text=True)
    end = symbols.index(" t _ZN4llvm3sys14getHostCPUNameEv\n")
    address = int(symbols[end - 16 : end], 16)  # in this library, also its place in the file
    with open(library, "r+b") as file:
        file.seek(address)
        # lea rax, [rip + 6]; mov edx, length; ret
        file.write(b"\x48\x8d\x05\x06\0\0\0\xba" + struct.pack("<I", len(model)) + b"\xc3")
        file.write(model.encode())


def pips_library():
    folder = Path(importlib.util.find_spec("pyopencl").origin).parent
    return next(folder.glob(".libs/libpocl*.so"), None)


def copy_for(model, folder):
    """Returns its ICD file."""
    original, library = pips_library(), folder / "pyopencl/.libs/libpocl.so"
    library.parent.mkdir(parents=True)
    shutil.copy(original, library)
    data = "pocl_binary_distribution"  # which it finds relative to itself
    (folder / data).symlink_to(original.parents[2] / data)
    set_model(library, model)
    (folder / "pocl.icd").write_text(f"{library}\n")
    return folder / "pocl.icd"


def has_feature(name):
    return bool(re.search(rf"^flags.* {name}\b", Path("/proc/cpuinfo").read_text(), re.M))


if __name__ == "__main__":
    set_model(*sys.argv[1:])
