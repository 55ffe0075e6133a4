"""Installs Debian trees and conda prefixes, once each, in a cache folder outside the checkout."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(
    os.environ.get("CLSPAN_TEST_PLATFORMS") or platformdirs.user_cache_path("clspan-platforms")
).resolve()
SUITE, PYTHON_VERSION = "trixie", "3.13"
MIRROR = os.environ.get("CLSPAN_TEST_MIRROR", "http://deb.debian.org/debian")

_BASE = ["base-files", "dash", "coreutils", "python3", "binutils", "pocl-opencl-icd"]
_WHEEL_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
_NO_MICROMAMBA = (
    "micromamba is not on the PATH, and Intel's runtime and PoCL 7 come from conda-forge. Install "
    "it: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
)


class SetupError(Exception):
    """A platform cannot be installed or run on this machine."""


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    if result.returncode:
        raise SetupError(f"`{' '.join(result.args)}` failed:\n{result.stdout[-3000:]}")
    return result.stdout


def cached(name, recipe, install):
    """The folder that `install(folder)` fills. Another recipe gets another folder.

    A conda prefix cannot be moved, so a folder is filled where it stays, under a lock. It counts
    only once it is marked as complete, and what an interrupted run left is started again.
    """
    folder = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    complete = folder / ".complete"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"installing {name} in {folder}", file=sys.stderr, flush=True)
            if folder.exists():
                shutil.rmtree(folder)
            install(folder)
            complete.touch()
    return folder


def conda_prefix(name, package):
    def install(folder):
        if not shutil.which("micromamba"):
            raise SetupError(_NO_MICROMAMBA)
        channel = "--override-channels", "--channel", "conda-forge"
        run("micromamba", "create", "--yes", "--prefix", folder, *channel, package)

    return cached(name, package, install)


def amd64_tree():
    """It also supplies the emulator for the ARM trees. tests/reference.py imports pytest."""
    return debian_tree("amd64", ["mesa-opencl-icd", "qemu-user"], ["pytest"])


def debian_tree(architecture, packages=(), wheels=()):
    """The files of Debian's Python and PoCL, with what a node imports.

    The packages are only unpacked, which needs neither root nor an emulator.
    """
    packages, wheels = [*_BASE, *packages], [*_node_requirements(), *wheels]
    if architecture not in _WHEEL_MACHINES:  # PyPI has no NumPy or pyopencl for it
        packages += ["python3-" + re.match(r"[\w-]+", each)[0] for each in wheels]
        wheels = []

    def install(tree):
        run(
            *("mmdebstrap", "--mode=chrootless", "--skip=check/chrootless", "--variant=extract"),
            *(f"--arch={architecture}", f"--include={','.join(packages)}", SUITE, tree, MIRROR),
        )
        (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
        (tree / "etc/hosts").write_text("127.0.0.1 localhost\n")
        if wheels:
            _install_wheels(tree, _WHEEL_MACHINES[architecture], wheels)
        _compile_python(tree, tree if architecture == "amd64" else amd64_tree())

    return cached(architecture, (SUITE, packages, wheels), install)


def _node_requirements():
    """Those that every machine needs. The one with a marker is PyPI's PoCL."""
    lines = (ROOT / "node/requirements.txt").read_text().splitlines()
    return [line for line in lines if line[:1].isalpha() and ";" not in line]


def _install_wheels(tree, machine, wheels):
    tags = "manylinux2014", "manylinux_2_26", "manylinux_2_27", "manylinux_2_28", "manylinux_2_34"
    run(
        *(sys.executable, "-m", "pip", "install", "--no-compile", "--only-binary=:all:"),
        *(f"--platform={tag}_{machine}" for tag in tags),
        f"--python-version={PYTHON_VERSION}",
        f"--target={tree}/usr/local/lib/python{PYTHON_VERSION}/dist-packages",
        *wheels,
    )


def _compile_python(tree, native):
    """Bytecode suits every CPU, and an emulated one would take minutes to make it."""
    libraries = native / "usr/lib/x86_64-linux-gnu"
    run(
        *(libraries / "ld-linux-x86-64.so.2", "--library-path", libraries),
        *(native / f"usr/bin/python{PYTHON_VERSION}", "-I", "-m", "compileall", "-q"),
        *("-x", "/tests/", *tree.glob("usr/lib/python3*"), *tree.glob("usr/local/lib/python3*")),
    )
