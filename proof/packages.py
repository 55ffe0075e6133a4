"""Downloads the programs under test, and unpacks them outside the repository.

Nothing is installed, so no package can add a driver to the system or pull in graphics libraries.
"""

from __future__ import annotations

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path

from platformdirs import user_cache_path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("CLSPAN_PROOF") or user_cache_path("clspan-proof")).resolve()

_PIP = sys.executable, "-m", "pip", "--quiet"


class ProofError(Exception):
    """The proof cannot be run. The message is for the user."""


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    except OSError as error:
        raise ProofError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise ProofError(f"`{' '.join(map(str, command))}` failed:\n{done.stderr.strip()}")
    return done.stdout


def _unpacked(name: str, unpack: Callable[[Path], object]) -> Path:
    """A folder of the cache, which `unpack` fills the first time. It is complete or absent."""
    folder = CACHE / "packages" / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        print(f"proof: downloading {name}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, name)
            draft.mkdir()
            unpack(draft)
            if not folder.exists():  # another run may have been quicker
                draft.rename(folder)
    return folder


def _lacking_libraries(name: str) -> list[str]:
    """The libraries that apt would install along with a package."""
    plan = output_of("apt-get", "install", "--simulate", "--no-install-recommends", name)
    return re.findall(r"(?m)^Inst (lib\S+)", plan)


def from_debian(name: str, libraries: Sequence[str] | None = (), parts: Sequence[str] = ()) -> Path:
    """A tree with the `parts` of a package, or all of it, and the `libraries` that it needs.

    None stands for all that this machine lacks. The file `version` has the package's version.
    """

    def unpack(folder: Path) -> None:
        try:
            needed = _lacking_libraries(name) if libraries is None else libraries
            output_of("apt-get", "download", name, *needed, cwd=folder)
        except ProofError as error:
            raise ProofError(f"{error}\nIt needs Debian or Ubuntu, after apt-get update") from None
        for package in name, *needed:
            (file,) = folder.glob(f"{package}_*.deb")
            # piglit is 2 GB, nearly all of it for graphics, so it is filtered as it is read.
            script = 'file=$1; shift; dpkg-deb --fsys-tarfile "$file" | tar -x --wildcards "$@"'
            output_of("sh", "-c", script, "sh", file, *parts * (package == name), cwd=folder)
            if package == name:
                (folder / "version").write_text(output_of("dpkg-deb", "-f", file, "Version"))
            file.unlink()

    return _unpacked(name, unpack)


def library_path(tree: Path) -> str:
    """The folders of an unpacked tree that have shared libraries, for LD_LIBRARY_PATH."""
    folders = sorted({str(file.parent) for file in tree.glob("**/lib/**/*.so*")})
    return os.pathsep.join(filter(None, [*folders, os.environ.get("LD_LIBRARY_PATH")]))


@functools.cache
def pyopencl_tests() -> Path:
    """The tests of the installed pyopencl, which only its source package has."""
    version = metadata.version("pyopencl")

    def unpack(folder: Path) -> None:
        only_source = "--no-deps", "--no-binary", "pyopencl"
        output_of(*_PIP, "download", *only_source, f"pyopencl=={version}", cwd=folder.parent)
        (archive,) = folder.parent.glob("*.tar.gz")
        output_of(
            "tar", "-xf", archive, "--wildcards", "--strip-components=2", "*/test/*", cwd=folder
        )

    return _unpacked(f"pyopencl-{version}", unpack)


def from_pypi(name: str) -> Path:
    """A folder for PYTHONPATH, without the package's dependencies. It has `version` too."""

    def unpack(folder: Path) -> None:
        output_of(*_PIP, "install", "--no-deps", "--no-compile", "--target", folder, name)
        (found,) = metadata.distributions(path=[str(folder)])
        (folder / "version").write_text(found.version)

    return _unpacked(name, unpack)
