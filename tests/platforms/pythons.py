"""For each platform, a `python3` that runs on its CPU and sees only its OpenCL driver.

`python tests/platforms/pythons.py NAME...` installs platforms, and prints their Pythons' paths.
"""

import functools
import hashlib
import os
import platform
import shlex
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from installs import CACHE, SetupError, amd64_tree, conda_prefix, debian_tree, run


class Arm(NamedTuple):
    qemu: str
    cpu: str
    elf_class: int
    elf_machine: int


ARM = {
    "arm64": Arm("qemu-aarch64", "cortex-a72", elf_class=2, elf_machine=183),  # a Pi 4's CPU
    "armhf": Arm("qemu-arm", "cortex-a7", elf_class=1, elf_machine=40),  # a Pi 2's
}

_NEEDS = (
    "A Debian tree needs user namespaces (on Ubuntu: sudo sysctl "
    "kernel.apparmor_restrict_unprivileged_userns=0). An ARM one also needs Linux 6.7 or later, "
    "or else the package qemu-user-static."
)


def register_emulator(architecture):
    """Shell commands that make ARM programs run, in the current user namespace only."""
    arm = ARM[architecture]
    # The start of an ELF header. The mask lets through any ABI, and both kinds of executable.
    magic = b"\x7fELF" + bytes([arm.elf_class, 1, 1, *[0] * 9, 2, 0, arm.elf_machine, 0])
    mask = b"\xff" * 7 + b"\0" + b"\xff" * 8 + b"\xfe\xff\xff\xff"
    magic, mask = ("".join(f"\\x{byte:02x}" for byte in each) for each in (magic, mask))
    # F: open it now, while its path exists. P: keep argv[0]. OC: honour setuid, for sudo.
    rule = f":{arm.qemu}:M::{magic}:{mask}:{amd64_tree()}/usr/bin/{arm.qemu}:FPOC"
    folder = "/proc/sys/fs/binfmt_misc"
    # Before Linux 6.7 the mount fails, and the machine's own handlers apply, if it has any.
    return (
        f"if mount -t binfmt_misc binfmt_misc {folder} 2>/dev/null; then\n"
        f"    printf %s {shlex.quote(rule)} > {folder}/register\n"
        "fi\n"
    )


def _exports(environment):
    return "".join(f"export {name}={shlex.quote(str(v))}\n" for name, v in environment.items())


def _in_tree(tree, first="", **environment):
    """The tree's /usr and /etc cover the machine's. The checkout and /tmp stay where they are."""
    inside = (
        f"{first}"
        'mount -n --rbind /usr/src "$0/usr/src"\n'  # where containers often keep a checkout
        'mount -n --bind "$0/etc" /etc\n'
        'mount -n --rbind "$0/usr" /usr\n'
        f"{_exports({'PATH': '/usr/bin', 'LC_ALL': 'C.UTF-8', **environment})}"
        'exec python3 -s "$@"'
    )
    unshare = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", inside, str(tree)]
    return f'exec {shlex.join(unshare)} "$@"\n'


def _emulated(architecture, **environment):
    tree, cpu = debian_tree(architecture), ARM[architecture].cpu
    return _in_tree(tree, register_emulator(architecture), QEMU_CPU=cpu, **environment)


def _armhf():
    # Nothing has configured the packages, so no alternative links these into the library path.
    folders = (f"/usr/lib/arm-linux-gnueabihf/{name}" for name in ("blas", "lapack"))
    return _emulated("armhf", LD_LIBRARY_PATH=":".join(folders))


def _rusticl():
    return _in_tree(
        amd64_tree(),
        OCL_ICD_VENDORS="/etc/OpenCL/vendors/rusticl.icd",
        RUSTICL_ENABLE="llvmpipe",
        RUSTICL_DEVICE_TYPE="gpu",
    )


def _conda(name, package):
    prefix = conda_prefix(name, package)
    [driver] = prefix.glob("etc/OpenCL/vendors/*.icd")
    # pyopencl would load the machine's C++ library first, which may be too old for the driver.
    environment = {"OCL_ICD_VENDORS": driver, "LD_PRELOAD": prefix / "lib/libstdc++.so.6"}
    return f'{_exports(environment)}exec {shlex.quote(sys.executable)} "$@"\n'


PLATFORMS = {
    "aarch64": lambda: _emulated("arm64"),
    "armhf": _armhf,
    "intel": lambda: _conda("intel", "intel-opencl-rt"),
    "rusticl": _rusticl,
    "pocl6": lambda: _in_tree(amd64_tree(), OCL_ICD_VENDORS="/etc/OpenCL/vendors/pocl.icd"),
    "pocl7": lambda: _conda("pocl7", "pocl-cpu=7"),
}


@functools.cache
def python_on(name):
    """Installs the platform if need be. The script ends in `exec`, so signals reach Python."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise SetupError("the other platforms run only on x86-64 Linux")
    script = f"#!/bin/sh\nunset OCL_ICD_VENDORS\n{PLATFORMS[name]()}"
    path = CACHE / f"python3-{name}-{hashlib.sha256(script.encode()).hexdigest()[:8]}"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=CACHE, delete=False) as draft:
            draft.write(script)
        Path(draft.name).chmod(0o755)
        os.replace(draft.name, path)
    try:
        run(path, "-c", "")
    except SetupError as error:
        raise SetupError(f"{name} does not run here. {_NEEDS}\n{error}") from None
    return path


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PLATFORMS):
        sys.exit(f"no platform is called {min(unknown)}. There are: {', '.join(PLATFORMS)}")
    try:
        for each in sys.argv[1:]:
            print(python_on(each), flush=True)
    except SetupError as error:
        sys.exit(str(error))
