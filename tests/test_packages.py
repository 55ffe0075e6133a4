"""Installing system packages. Scripts stand in for apt; test_deploy_host.py has the real one."""

import os
import shutil
import sys

import pytest

from node import install, packages
from node.packages import PackageError, ensure, ensure_driver

_SCRIPTS = {
    "dpkg-query": '[ -e "$STATE/has-$3" ] && echo "install ok installed"',
    "sudo": 'echo sudo >> "$STATE/log"; exec "$@"',
    "apt-get": """
        shift 3; echo "$*" >> "$STATE/log"
        [ "$1" = install ] || exit 100  # a broken source
        shift 3
        for name; do
            [ "$name" = unknown ] && echo "E: Unable to locate package $name" >&2 && exit 100
            : > "$STATE/has-$name"
        done
    """,
}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """The folder of its only programs. The user is not root, and the package `old` is installed."""
    for name, script in _SCRIPTS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    for name in "env", "true":
        (tmp_path / name).symlink_to(shutil.which(name))
    for name in "has-old", "log":
        (tmp_path / name).touch()
    monkeypatch.setenv("STATE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in packages._PROXIES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return tmp_path


@pytest.mark.parametrize("user", [0, 1000])
def test_only_what_is_missing_is_installed_after_saying_so(machine, monkeypatch, user):
    def say(text):
        with open(machine / "log", "a") as log:
            print(text, file=log)

    monkeypatch.setattr(os, "geteuid", lambda: user)
    ensure(["old", "a", "b", "a"], say)
    lines = (machine / "log").read_text().splitlines()
    assert lines[0].startswith("installing a, b")
    assert lines[-1] == "install -y --no-install-recommends a b"
    assert ("sudo" in lines) == bool(user)
    ensure(["old", "a", "b"], say)
    assert (machine / "log").read_text().splitlines() == lines


def test_what_came_another_way_is_not_missing(machine):
    (machine / "ld").symlink_to(machine / "true")
    assert packages.missing(["binutils", "python3-venv", "gcc"]) == ["gcc"]
    (machine / "dpkg-query").unlink()
    (machine / "ssh").symlink_to(machine / "true")
    assert packages.missing(["openssh-client", "iproute2"]) == ["iproute2"]


@pytest.mark.parametrize(
    ("program", "script", "message"),
    [
        ("apt-get", None, "missing: new. This system has no apt"),
        ("sudo", None, "there is no sudo. Run this as root.*apt-get install new"),
        ("sudo", "echo not a sudoer; exit 1", "(?s)not a sudoer.*apt-get install new"),
    ],
)
def test_a_user_who_cannot_install_is_told_what_to_do(machine, program, script, message):
    if script:
        (machine / program).write_text(f"#!/bin/sh\n{script}\n")
    else:
        (machine / program).unlink()
    ensure(["old"])
    with pytest.raises(PackageError, match=message):
        ensure(["old", "new"])


def test_apts_error_is_passed_on(machine):
    with pytest.raises(PackageError, match="Unable to locate package unknown"):
        ensure(["unknown"])


def test_pocl_is_installed_only_for_a_cpu_without_a_sound_driver(machine):
    pocl, said = machine / "has-pocl-opencl-icd", []
    assert ensure_driver(lambda: None, said.append) is None and not pocl.exists()
    assert ensure_driver(lambda: None if pocl.exists() else "it is faulty", said.append) is None
    assert ensure_driver(lambda: "both are faulty", said.append) == "both are faulty"
    assert said == ["installing pocl-opencl-icd, through sudo, because it is faulty"]
    pocl.unlink()
    (machine / "sudo").unlink()
    assert "there is no sudo" in ensure_driver(lambda: "it is faulty", said.append)


def test_tests_go_on_without_an_optional_package(machine, monkeypatch, capsys):
    monkeypatch.setattr(packages, "for_pip", lambda *_: ["old"])
    monkeypatch.setattr(sys, "argv", ["packages.py", "new", "--optional", "unknown"])
    packages.main()
    assert (machine / "has-new").exists() and "will be skipped" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", ["packages.py", "unknown"])
    with pytest.raises(SystemExit, match="Unable to locate"):
        packages.main()


@pytest.mark.parametrize("kernel", ["armv7l", "aarch64"])
def test_a_32_bit_pi_gets_openblas(kernel):
    assert "libopenblas0-pthread" in packages.for_pip(kernel, True)
    assert {"libopenblas0-pthread", "pocl-opencl-icd"} <= set(install.packages(kernel, False, True))
    assert "libopenblas0-pthread" not in install.packages("aarch64", False, False)
