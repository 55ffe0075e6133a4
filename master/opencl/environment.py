"""The private folder, and the environment variables, by which a program finds only our platform.

| loader                           | what it is given                                           |
| -------------------------------- | ---------------------------------------------------------- |
| ocl-icd, as Debian's, pyopencl's | The driver itself in OCL_ICD_VENDORS. Given a folder there, |
|                                  | pyopencl's would add the PoCL that lies beside it.         |
| Khronos's                        | OCL_ICD_FILENAMES. It finds no folder in OCL_ICD_VENDORS.  |
| vendors' forks of Khronos's      | A folder in OPENCL_VENDOR_PATH.                            |
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from node import replaced

from ..errors import ClusterError
from .library import Libraries, can_load_from
from .protocol import SOCKET_VARIABLE

_SOCKET_NAME = "socket"
_PREFIX = "clspan-run-"
_LONGEST_PARENT = 107 - len(f"/{_PREFIX}12345678/{_SOCKET_NAME}")  # in `sockaddr_un`
_REMOVE_AT_END_OF_INPUT = 'trap "" HUP INT TERM; read -r line; exec rm -rf -- "$FOLDER"'

# These choose among the machine's own platforms and devices, which the program no longer sees.
_CHOICES = (
    "BOOST_COMPUTE_DEFAULT_DEVICE",
    "BOOST_COMPUTE_DEFAULT_DEVICE_TYPE",
    "BOOST_COMPUTE_DEFAULT_PLATFORM",
    "BOOST_COMPUTE_DEFAULT_VENDOR",
    "CLBLAST_DEVICE",
    "CLBLAST_PLATFORM",
    "OCL_ICD_DEFAULT_PLATFORM",
    "PYOPENCL_TEST",
)
# So do these, except with values that turn OpenCL on or off.
_CHOICES_UNLESS = {"OPENCV_OPENCL_DEVICE": ("disabled",), "SAS_OPENCL": ("none", "cuda", "opencl")}


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Makes a folder that only this user can enter, and removes it however this process ends."""
    folder = _make_folder()
    try:
        remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVE_AT_END_OF_INPUT],
            env={"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}", "FOLDER": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,  # so that it outlives a SIGKILL for the process group
        )
    except BaseException:
        folder.rmdir()
        raise
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        with remover:
            remover.kill()


def socket_path(folder: Path) -> Path:
    """Where the server listens."""
    return folder / _SOCKET_NAME


def for_program(base: Mapping[str, str], folder: Path, libraries: Libraries) -> dict[str, str]:
    """Returns `base` with the settings that lead to the driver, whose files it puts in `folder`."""
    # Links, since the cache's path may hold a colon, which OCL_ICD_FILENAMES cannot.
    driver, for_khronos = folder / "libclspan.so", folder / "libclspan-khronos.so"
    driver.symlink_to(libraries.driver)
    for_khronos.symlink_to(libraries.for_khronos)
    (folder / "clspan.icd").write_bytes(os.fsencode(for_khronos) + b"\n")
    environment = dict(base)
    replaced.restore(environment)
    choices = [*_CHOICES]
    for name, other_values in _CHOICES_UNLESS.items():
        if not environment.get(name, "").lower().startswith(other_values):
            choices.append(name)
    settings = {
        SOCKET_VARIABLE: str(socket_path(folder)),
        "OCL_ICD_VENDORS": str(driver),
        "OCL_ICD_FILENAMES": str(for_khronos),
        "OPENCL_VENDOR_PATH": f"{folder}/",
        "OCL_ICD_ASSUME_ICD_EXTENSION": None,  # ocl-icd would then take both libraries
        "PYOPENCL_CTX": "0",  # on a terminal it asks which platform, even if there is one
        **dict.fromkeys(choices),
    }
    replaced.replace(environment, settings)
    return environment


def _make_folder() -> Path:
    """Makes it in the first of the usual places that suits. One that is `noexec` comes last."""
    places = os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"
    parents = [Path(place).absolute() for place in places if place and os.path.isdir(place)]
    # The loaders split lists at colons, and `dlopen` expands dollar signs.
    parents = [each for each in parents if not set(str(each)) & set(":$\n")]
    parents = [each for each in parents if len(os.fsencode(each)) <= _LONGEST_PARENT]
    for parent in sorted(parents, key=lambda each: not can_load_from(each)):
        with contextlib.suppress(OSError):
            return Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    raise ClusterError(
        "cannot make a folder for the driver's socket. Set TMPDIR to a folder that you can "
        f"write to, with a path of at most {_LONGEST_PARENT} bytes"
    )
