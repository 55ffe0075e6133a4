"""`clspan run` with real OpenCL programs: its options, its report, and what faults do."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from commands import clspan, free_port
from commands import report as command_report
from opencl_programs import compile_c, on, python, run_command, run_under, started
from services import ROOT, wait_until

FIELDS = {"name", "launches", "kernel_seconds", "work", "why_whole", "why_slow"}
FIELDS |= {"bytes_sent", "bytes_received", "bytes_between_nodes"}
KERNELS = '''
import os, sys, numpy as np, pyopencl as cl
context = cl.create_some_context()
queue = cl.CommandQueue(context)
program = cl.Program(context, """
    __kernel void twice(__global int *x) { x[get_global_id(0)] *= 2; }
    __kernel void first(__global int *x) { x[0] += 1; }
""").build()
twice, first = program.twice, program.first
x = np.arange(1 << 18, dtype=np.int32)
flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
buffer = cl.Buffer(context, flags, hostbuf=x)
def double():
    twice(queue, x.shape, (64,), buffer)
    before = x.copy()
    cl.enqueue_copy(queue, x, buffer)
    assert (x == 2 * before).all()
'''


@pytest.mark.slow
def test_the_report_sums_over_launches_and_processes_although_the_program_fails(services, tmp_path):
    script = tmp_path / "kernels.py"
    script.write_text(f"{KERNELS}\ndouble(); double(); first(queue, (1,), (1,), buffer).wait()")
    file = tmp_path / "report.json"
    file.write_text("an older and longer report" * 1000)
    options = [*on(services), "--report", "--report-json", file]
    line = '"$0" "$1" && "$0" "$1"; exit 3'
    done = run_under(options, "sh", "-c", line, sys.executable, script, check=False)
    assert (done.returncode, done.stdout) == (3, ""), done.stderr
    twice, first = json.loads(file.read_text())["kernels"]
    assert twice.keys() == first.keys() == FIELDS
    assert (twice["name"], twice["launches"], twice["why_whole"]) == ("twice", 4, None)
    assert twice["work"].keys() == {"a/cpu0", "b/cpu0"}
    assert sum(twice["work"].values()) == pytest.approx(1)
    assert twice["kernel_seconds"] > 0
    assert (first["launches"], first["why_whole"]) == (2, "it has a single work-group")
    assert done.stderr.split()[:2] == ["KERNEL", "LAUNCHES"]
    assert "\nfirst: not split: it has a single work-group\n" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name the program"),
        (["--local", "0", "true"], "from 1 to 256"),
        (["--local", "1", "--min-nodes", "2", "true"], "more than --local 1"),
        (["--local", "1", "--nodes", "127.0.0.1", "true"], "not allowed with"),
        (["--nodes", "", "true"], "names no node"),
        (["--min-nodes", "-1", "true"], "0 or more"),
        (["--type", "fpga", "true"], "invalid choice"),
        (["--repo", "--", "true"], "unrecognized arguments"),
        (["--report-json", "--", "true"], "expected one argument"),
    ],
)
def test_bad_arguments_are_refused(arguments, complaint, monkeypatch, capsys):
    from master.cli import main

    monkeypatch.setattr(sys, "argv", ["clspan", "run", *arguments])
    monkeypatch.setattr("master.cli.escape_log", bool)
    with pytest.raises(SystemExit) as ending:
        main()
    assert ending.value.code == 2
    assert complaint in capsys.readouterr().err


def test_a_bad_report_file_is_refused_before_the_program_starts(tmp_path):
    done = clspan("run", "--report-json", tmp_path / "no/r.json", "touch", tmp_path / "started")
    assert done.returncode == 1
    assert "cannot write the report to" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_forgetting_the_reports_name_does_not_empty_the_program(tmp_path):
    (program := tmp_path / "simulation").write_text("#!/bin/sh\n")
    assert clspan("run", "--report-json", program, "512").returncode == 127
    assert program.read_text() == "#!/bin/sh\n"


@pytest.mark.slow
def test_a_report_that_cannot_be_written_fails_the_command(services):
    done = run_under([*on(services), "--report-json", "/dev/full"], "true", check=False)
    assert done.returncode == 1
    assert "No space left" in done.stderr


@pytest.mark.slow
def test_the_report_may_follow_the_programs_output(services, tmp_path):
    with open(tmp_path / "output", "w") as file:
        options = [*on(services), "--report-json", "/dev/stdout"]
        run_under(options, "echo", "hello", stdout=file, capture_output=False)
    greeting, rest = (tmp_path / "output").read_text().split("\n", 1)
    assert (greeting, json.loads(rest)) == ("hello", {"kernels": []})


@pytest.mark.slow
def test_the_report_comes_after_an_interruption(services, tmp_path):
    script = f"{KERNELS}\ndouble(); print(flush=True); sys.stdin.read()"
    with started([*on(services), "--report-json", tmp_path / "r"], *python(script)) as command:
        command.stdout.readline()
        command.terminate()
        assert command.wait(60) == -signal.SIGTERM
    assert json.loads((tmp_path / "r").read_text())["kernels"][0]["launches"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_the_device_has_the_type_that_is_asked_for(services, kind):
    script = """
        import pyopencl as cl
        (platform,) = cl.get_platforms()
        (device,) = platform.get_devices(cl.device_type.GPU)
        assert platform.get_devices(cl.device_type.CPU) == [device]
        print(cl.device_type.to_string(device.type))
    """
    words = run_under([*on(services), "--type", kind], *python(script)).stdout.lower().split()
    assert {"cpu", "gpu"}.intersection(words) == {kind}


@pytest.mark.slow
def test_the_program_does_not_start_without_its_cluster(services):
    done = run_under([*on(services), "--devices", "gpu"], "echo", "started", check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "no device matches --devices" in done.stderr


@pytest.mark.slow
def test_a_node_that_is_left_out_is_named_plainly(services):
    absent = f"127.0.0.1:{free_port()}"
    done = run_under([], "true", env={"CLSPAN_NODES": f"{services[0].address},{absent}"})
    assert done.stderr.startswith(f"clspan: some nodes are left out:\n  {absent}: ")


@pytest.mark.slow
def test_local_nodes_under_another_run_find_the_real_driver(services, tmp_path):
    inner = run_command(["--local", 2, "--split", "always", "--report-json", tmp_path / "r"])
    done = run_under([*on(services), "--report"], *inner, *python(f"{KERNELS}\ndouble()"))
    assert "no kernel ran on clspan" in done.stderr
    (twice,) = json.loads((tmp_path / "r").read_text())["kernels"]
    assert twice["work"].keys() == {"local-0/cpu0", "local-1/cpu0"}


@pytest.mark.slow
def test_a_program_that_crashes_frees_what_it_held(start_service):
    node = start_service("--threads", 1)
    script = f"""{KERNELS}
held = cl.Buffer(context, cl.mem_flags.READ_WRITE, 64 << 20)
twice(queue, (16 << 20,), (64,), held).wait()
print(flush=True)
sys.stdin.readline()
os.kill(os.getpid(), 9)
"""

    def in_use():
        return command_report("nodes", node.address, "--no-speed")[1]["nodes"][0]["memory_in_use"]

    with started(on([node]), "sh", "-c", '"$@"; read -r line', "sh", *python(script)) as command:
        command.stdout.readline()
        assert in_use() >= 64 << 20
        print(file=command.stdin, flush=True)
        wait_until(lambda: in_use() < 1 << 20)
        assert command.poll() is None


@pytest.mark.slow
def test_a_killed_master_gives_the_program_errors_and_leaves_nothing_behind():
    script = f"""{KERNELS}
double()
print(os.environ["CLSPAN_DRIVER_SOCKET"], os.getpid(), flush=True)
try:
    while True:
        double()
except cl.Error as error:
    print("error", error.code)
"""
    with started(["--local", 1], *python(script)) as command:
        path, _ = command.stdout.readline().split()
        descendants = psutil.Process(command.pid).children(recursive=True)
        command.kill()
        output, errors = command.communicate(timeout=60)
    assert output.startswith("error -"), errors
    assert "clspan" in errors
    wait_until(lambda: not os.path.exists(os.path.dirname(path)))
    wait_until(lambda: not any(map(is_alive, descendants)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_local_nodes_outlast_ctrl_c_and_a_long_stop():
    script = f"""{KERNELS}
double()
try:
    print(flush=True)
    sys.stdin.readline()
except KeyboardInterrupt:
    print(flush=True)
sys.stdin.readline()
double()
"""
    with started(["--local", 1], *python(script)) as run:
        run.stdout.readline()
        os.killpg(run.pid, signal.SIGINT)
        run.stdout.readline()
        os.killpg(run.pid, signal.SIGSTOP)
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(4)  # longer than a node may be silent
        os.killpg(run.pid, signal.SIGCONT)
        assert run.communicate("\n", timeout=60) == ("", "")
        assert run.returncode == 0


@pytest.mark.slow
def test_the_samples_give_one_answer_on_any_number_of_nodes(services, tmp_path):
    potential = compile_c(ROOT / "samples/opencl_potential.c", tmp_path, "-Wextra", "-Werror")
    nbody = sys.executable, ROOT / "samples/opencl_nbody.py"
    for program in (potential, 100, 200, 3), (*nbody, 1000, 3):
        alone = run_under(on(services[:1]), *program)
        split = run_under([*on(services), "--report-json", tmp_path / "r"], *program)
        assert "correct" in alone.stdout
        assert split.stdout == alone.stdout
        (kernel,) = json.loads((tmp_path / "r").read_text())["kernels"]
        assert (kernel["launches"], len(kernel["work"])) == (3, 2)


def test_the_samples_know_nothing_of_the_cluster():
    files = list(ROOT.glob("samples/opencl_*"))
    assert len(files) == 4
    assert not [file for file in files if "clspan" in file.read_text().lower()]
