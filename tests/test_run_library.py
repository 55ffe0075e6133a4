"""Compiling the driver, installing its source, and showing it to each kind of ICD loader."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opencl_programs import Driver, compile_c, on
from services import ROOT

from master import ClusterError
from master.opencl import environment, library

PLATFORMS = """
    #define CL_TARGET_OPENCL_VERSION 120
    #include <CL/cl.h>
    #include <stdio.h>
    int main(void) {
        cl_platform_id platforms[8];
        cl_uint count = 0;
        char text[100];
        clGetPlatformIDs(8, platforms, &count);
        for (cl_uint i = 0; i < count; i++)
            if (!clGetPlatformInfo(platforms[i], CL_PLATFORM_NAME, 100, text, NULL)) puts(text);
        return clCreateContextFromType(NULL, CL_DEVICE_TYPE_ALL, NULL, NULL, NULL) == NULL;
    }
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small stand-in for the driver's source, and an empty cache."""
    folder = tmp_path / "source"
    (folder / "loaders").mkdir(parents=True)
    (folder / "value.h").write_text("#define VALUE 1\n")
    (folder / "main.c").write_text('#include "value.h"\nint value = VALUE;\n')
    (folder / "loaders/other.c").write_text("int other;\n")
    monkeypatch.setattr(library, "source_folder", lambda: folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


def test_it_is_compiled_again_only_for_other_source_or_flags(source, tmp_path, monkeypatch):
    first = library.build(tmp_path, {})
    assert first.driver.parent == tmp_path / "cache/clspan/driver"
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        assert library.build(tmp_path, {}) == first
    flagged = library.build(tmp_path, {"CFLAGS": "-DNAME='a b'", "CC": "env cc"})
    (source / "value.h").write_text("#define VALUE 2\n")
    assert len({first.driver, flagged.driver, library.build(tmp_path, {}).driver}) == 3


def test_several_may_compile_at_once_and_damage_is_mended(source, tmp_path):
    with ThreadPoolExecutor() as pool:
        folders = [Path(tempfile.mkdtemp(dir=tmp_path)) for _ in range(3)]
        (built,) = set(pool.map(library.build, folders))
    assert set(built.driver.parent.iterdir()) == set(built)
    built.driver.write_bytes(b"")
    assert library.build(tmp_path).driver.read_bytes().startswith(b"\x7fELF")


def test_it_does_without_a_cache(source, tmp_path):
    (tmp_path / "cache").write_text("a file, where even root can make no folder")
    assert library.build(tmp_path).driver.parent == tmp_path


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")
def test_root_leaves_a_users_cache_alone(source, tmp_path):
    (tmp_path / "cache").mkdir()
    os.chown(tmp_path / "cache", 65534, 65534)
    assert library.build(tmp_path).driver.parent == tmp_path
    assert not list((tmp_path / "cache").iterdir())


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"PATH": ""}, "no C compiler.*[Ii]nstall"),
        ({"CC": "no-such-compiler"}, "cannot run the C compiler no-such-compiler"),
        ({"CFLAGS": "--no-such-flag"}, "(?s)could not compile.*no-such-flag.*Check CC and CFLAGS"),
        ({"CFLAGS": "'"}, "cannot read CFLAGS"),
    ],
)
def test_a_compiler_that_fails_is_explained(source, tmp_path, monkeypatch, settings, complaint):
    monkeypatch.delenv("CC", raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ClusterError, match=complaint):
        library.build(tmp_path)
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("sys.platform", "darwin"), ("platform.machine", lambda: "riscv64"), ("sys.maxsize", 2**31)],
)
def test_other_machines_are_told_so(name, value):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ClusterError, match="64-bit Linux"):
        patch.setattr(name, value)
        library.check_machine()


def test_stale_choices_do_not_lead_a_program_elsewhere(cluster, tmp_path, monkeypatch):
    stale = {"PYOPENCL_CTX": "portable:1", "PYOPENCL_TEST": "portable", "POCL_DEVICES": "basic"}
    stale |= {"OCL_ICD_DEFAULT_PLATFORM": "1", "OCL_ICD_ASSUME_ICD_EXTENSION": "1"}
    for name, value in stale.items():
        monkeypatch.setenv(name, value)
    script = """
        import pyopencl as cl
        print([each.name for each in cl.get_platforms()])
        print(cl.create_some_context(interactive=True).devices[0].platform.name)
    """
    with Driver(cluster) as driver:
        assert driver.python(script).stdout.splitlines()[::2] == ["['clspan']", "clspan"]
        assert driver.run(compile_c(PLATFORMS, tmp_path)).stdout == "clspan\n"


@pytest.mark.parametrize(("choice", "kept"), [("0:1", None), ("none", "none"), ("cuda", "cuda")])
def test_sasmodels_loses_only_its_choice_of_an_opencl_device(tmp_path, choice, kept):
    libraries = library.Libraries(Path("a"), Path("b"))
    settings = environment.for_program({"SAS_OPENCL": choice}, tmp_path, libraries)
    assert settings.get("SAS_OPENCL") == kept


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_needs_a_compiler_only_to_run(services, tmp_path, kind):
    def run(*words, status=0, **settings):
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            list(map(str, words)),
            env={**inherited, "XDG_CACHE_HOME": str(tmp_path / "cache"), **settings},
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    copy, target, tools = tmp_path / "copy", tmp_path / "installed", tmp_path / "tools"
    for name in "driver", "kernels", "master", "node":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "README.md", "pyproject.toml", "setup.cfg", ".gitignore":
        shutil.copy(ROOT / name, copy)
    tools.mkdir()
    no_compiler = {"PATH": str(tools)}
    if kind == "git":
        (tools / "git").symlink_to(shutil.which("git") or pytest.skip("git is not installed"))
        git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add all"]:
            run(*git, *words)
        package = f"git+{copy.as_uri()}"
    else:
        script = f"import os, setuptools.build_meta as m; os.chdir('copy'); m.build_{kind}('dist')"
        run(sys.executable, "-c", script, **no_compiler)
        (package,) = (copy / "dist").iterdir()
    if kind == "wheel":
        assert package.name.endswith("-py3-none-any.whl")
        with zipfile.ZipFile(package) as wheel:
            shipped = {name for name in wheel.namelist() if name.endswith((".c", ".h", ".so"))}
        assert shipped == {f"master/{f.relative_to(ROOT)}" for f in ROOT.glob("driver/**/*.[ch]")}
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"
    run(*pip, "--no-compile", "--target", target, package, **no_compiler)
    shutil.rmtree(copy)

    # Without `site`, so that the checkout's editable installation is out of sight.
    path = {"PYTHONPATH": f"{target}:{sysconfig.get_path('purelib')}"}
    command = sys.executable, "-S", target / "bin/clspan", "run", *on(services)
    program = compile_c(PLATFORMS, tmp_path)
    assert "no C compiler" in run(*command, program, status=1, **path, **no_compiler)
    assert run(*command, program, **path, CFLAGS="-O0") == "clspan\n"
