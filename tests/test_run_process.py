"""What `clspan run` passes on: arguments, streams, signals, the terminal and the exit code."""

import contextlib
import json
import os
import pty
import re
import select
import shlex
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from opencl_programs import command_environment, on, python, run_command, run_under, started
from services import Service, wait_until

from master.cli.run import split_arguments

# Prints the number of each signal that it gets. SIGUSR2 ends it.
LISTENER = """
    import os, signal
    heard = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    print("ready", os.getpid(), flush=True)
    while (number := signal.sigwait(heard)) != signal.SIGUSR2:
        print("got", int(number), flush=True)
    print("ended")
"""


@pytest.fixture(scope="module")
def options():
    with Service("--threads", 1) as node:
        yield on([node])


def state(process):
    return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0]


@pytest.mark.parametrize(
    ("line", "ours"),
    [
        ("python --report -h", ""),
        ("--report ls -- --local", "--report"),
        ("--local 2 --report -- ./a -- b", "--local 2 --report"),
        ("--local=2 make -j", "--local=2"),
        ("--report-json ls cat", "--report-json ls"),
        ("-- --odd-name", ""),
    ],
)
def test_the_programs_options_are_never_ours(line, ours):
    words, before = line.split(), ours.split()
    rest = words[len(before) :]
    assert split_arguments(words) == (before, rest[1:] if rest[0] == "--" else rest)


def test_the_program_gets_what_the_command_was_given(options, tmp_path):
    script = """
        import json, os, sys
        os.write(int(sys.argv[1]), b"extra")
        print("to error", file=sys.stderr)
        given = open("/proc/self/environ").read().split("\\0")[:-1]
        descriptors = os.listdir("/proc/self/fd")
        print(json.dumps([sys.argv[2:], sys.stdin.read(), os.getcwd(), given, descriptors]))
        sys.exit(42)
    """
    arguments = ["--help", "", "--", "two words", "--version", os.fsdecode(b"\xff")]
    settings = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}
    with open(tmp_path / "extra", "wb") as extra:
        program = python(script, extra.fileno(), *arguments)
        program.insert(1, "-I")  # it would set LC_CTYPE itself, though only after the exec
        how = {"input": "typed", "cwd": tmp_path, "pass_fds": [extra.fileno()], "check": False}
        done = run_under(options, *program, env=settings, **how)
        assert (done.returncode, done.stderr) == (42, "to error\n")
        *seen, given, descriptors = json.loads(done.stdout)
        assert set(map(int, descriptors)) == {0, 1, 2, 3, extra.fileno()}  # 3 is the listing's
    assert seen == [arguments, "typed", str(tmp_path)]
    assert (tmp_path / "extra").read_bytes() == b"extra"
    environment, expected = dict(e.split("=", 1) for e in given), command_environment(**settings)
    changed = {name for name, _ in environment.items() ^ expected.items()}
    assert changed <= {"CLSPAN_REPLACED", *json.loads(environment["CLSPAN_REPLACED"])}
    assert not os.path.exists(environment["OPENCL_VENDOR_PATH"])


@pytest.mark.slow
def test_the_program_ignores_and_blocks_only_what_the_command_did(options):
    def masks(*words):
        line = ["sh", "-c", 'trap "" HUP; exec "$@"', "sh", *words, "cat", "/proc/self/status"]
        status = subprocess.check_output(line, env=command_environment(), text=True)
        return [int(each, 16) % (1 << 31) for each in re.findall(r"Sig(?:Blk|Ign):(.*)", status)]

    assert masks(*run_command(options)) == masks()


@pytest.mark.slow
def test_a_closed_stream_stays_closed(options):
    line = "test ! -e /proc/$$/fd/0 && test ! -e /proc/$$/fd/2 && echo closed"
    words = [
        "sh",
        "-c",
        '"$@" <&- 2>&-',
        "sh",
        *run_command([*options, "--report"], "sh", "-c", line),
    ]
    assert subprocess.check_output(words, env=command_environment()) == b"closed\n"


@pytest.mark.slow
def test_the_reader_sees_the_program_close_its_output():
    with started(["--local", 1], "sh", "-c", "echo all; exec >&-; read -r line") as command:
        assert command.stdout.read() == "all\n"
        assert command.poll() is None


@pytest.mark.parametrize(
    "name", ["SEGV", *(pytest.param(n, marks=pytest.mark.slow) for n in ("KILL", "INT", "PIPE"))]
)
def test_the_command_dies_of_the_programs_signal(options, name, tmp_path):
    done = run_under(options, "sh", "-c", f"kill -{name} $$", check=False, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (-getattr(signal, f"SIG{name}"), "")


@pytest.mark.parametrize(
    ("contents", "mode", "code", "complaint"),
    [
        (None, 0, 127, "No such file"),
        pytest.param(b"#!/bin/sh\n", 0o644, 126, "Permission denied", marks=pytest.mark.slow),
        pytest.param(b"\x7fELF\0\0", 0o755, 126, "Exec format error", marks=pytest.mark.slow),
        pytest.param(b"#!/no/shell\n", 0o755, 127, "its interpreter", marks=pytest.mark.slow),
        pytest.param(b"exit $1\n", 0o755, 7, "", marks=pytest.mark.slow),
    ],
)
def test_programs_start_or_fail_as_in_a_shell(options, tmp_path, contents, mode, code, complaint):
    if contents:
        (tmp_path / "program").write_bytes(contents)
        (tmp_path / "program").chmod(mode)
    done = run_under(options, "./program", 7, check=False, cwd=tmp_path)
    assert done.returncode == code
    assert complaint in done.stderr


def test_each_signal_reaches_the_program_once(options):
    with started(options, *python(LISTENER)) as command:
        command.stdout.readline()
        for send in os.killpg, os.kill, os.killpg, os.killpg, os.kill:
            for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
                send(command.pid, number)
                assert command.stdout.readline() == f"got {int(number)}\n"
                command.send_signal(signal.SIGUSR1)  # a repeat would come before this does
                assert command.stdout.readline() == f"got {int(signal.SIGUSR1)}\n"
        command.send_signal(signal.SIGUSR2)
        assert command.stdout.read() == "ended\n"
        assert command.wait(60) == 0


@pytest.mark.slow
def test_stopping_only_the_program_does_not_stop_its_master(options):
    with started(options, *python(LISTENER)) as command:
        program = int(command.stdout.readline().split()[1])
        os.kill(program, signal.SIGSTOP)
        wait_until(lambda: state(program) == "T")
        os.kill(program, signal.SIGCONT)
        command.send_signal(signal.SIGUSR2)
        assert command.wait(60) == 0


class Shell:
    """An interactive bash on a terminal of its own."""

    def __init__(self):
        self.terminal, inner = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "bash", "--norc", "--noediting", "+H", "-i"],
            env=command_environment(PS1="prompt> ", HISTFILE="/dev/null"),
            stdin=inner,
            stdout=inner,
            stderr=inner,
        )
        os.close(inner)
        self._unread = ""

    def type(self, keys, until):
        """Returns the match of `until` in the output, whose group 1 is all that came before."""
        os.write(self.terminal, keys.encode())
        while not (match := re.match(f"(?s)(.*?){until}", self._unread)):
            assert select.select([self.terminal], [], [], 60)[0], self._unread
            self._unread += os.read(self.terminal, 4096).decode()
        self._unread = self._unread[match.end() :]
        return match

    def close(self):
        os.close(self.terminal)
        self.process.wait(60)


def test_ctrl_c_ctrl_z_and_fg_work_in_a_shell(options, tmp_path):
    (script := tmp_path / "listener.py").write_text(python(LISTENER)[-1])
    line = shlex.join(run_command(options, sys.executable, script))
    with contextlib.closing(Shell()) as shell:
        program = int(shell.type(f"{line}\n", r"ready (\d+)\s")[2])
        command = os.getpgid(program)
        for _ in range(10):
            shell.type("\x03", "got 2")
            shell.type("\x1a", "Stopped.*prompt> ")
            wait_until(lambda: state(program) == state(command) == "T")
            shell.type("fg\n", "listener.py")
            wait_until(lambda: "T" not in (state(program), state(command)))
        os.kill(program, signal.SIGTSTP)  # as a program does that reads Ctrl-Z as a key
        shell.type("", "Stopped.*prompt> ")
        shell.type("bg\n", "prompt> ")
        os.kill(command, signal.SIGUSR2)
        assert "got" not in shell.type("", "ended")[1]


@pytest.mark.slow
def test_pyopencl_asks_no_question_on_a_terminal(options):
    script = "import pyopencl as cl; print('on', cl.create_some_context().devices[0].platform.name)"
    with contextlib.closing(Shell()) as shell:
        shown = shell.type(f"{shlex.join(run_command(options, *python(script)))}\n", "on clspan")
        assert "Choice" not in shown[1]


@pytest.mark.parametrize(
    "name", ["long" * 40, pytest.param("a:b", marks=pytest.mark.slow)], ids=["long", "colon"]
)
def test_the_socket_is_private_and_gone_after_sigkill(options, tmp_path, name):
    (temporary := tmp_path / name).mkdir()
    with started(
        options, "sh", "-c", "echo $CLSPAN_DRIVER_SOCKET; read -r line", env={"TMPDIR": temporary}
    ) as command:
        path = Path(command.stdout.readline().strip())
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        assert ":" not in str(path)
        with socket.socket(socket.AF_UNIX) as ours:
            ours.connect(str(path))
        if os.geteuid() == 0:
            with socket.socket(socket.AF_UNIX) as theirs, pytest.raises(PermissionError):
                os.seteuid(65534)
                try:
                    theirs.connect(str(path))
                finally:
                    os.seteuid(0)
        os.killpg(command.pid, signal.SIGKILL)
    wait_until(lambda: not path.parent.exists())
    assert not list(temporary.iterdir())
