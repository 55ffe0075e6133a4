"""Builds that are interrupted, crash, run away or find the disk full."""

import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from farm import kill_worker_during
from numpy.testing import assert_array_equal
from services import wait_until

from master import BuildError, Cluster, ClusterError, KernelError
from master.ops.gemm import candidates
from node import drivers, limits

pytestmark = pytest.mark.heavy

SOURCE = "kernel void bump(global int *x) { x[get_global_id(0)] += 1; }"


def nth(name, *numbers):
    """Chooses these of the runs that end with the named command, counting from 0."""
    count = itertools.count()
    return lambda _, commands: commands[-1][0] == name and next(count) in numbers


def multiply(cluster):
    a = np.arange(64, dtype=np.float32).reshape(8, 8)
    assert_array_equal(cluster.matmul(a, a), a @ a)


def convolve(cluster):
    x, w = np.ones((1, 2, 6, 6), np.float32), np.ones((3, 2, 3, 3), np.float32)
    assert_array_equal(cluster.conv2d(x, w), np.full((1, 3, 4, 4), 18))


def bump(cluster):
    values = cluster.zeros(8, np.int32)
    cluster.program(SOURCE).bump((8,), (1,), values)
    assert_array_equal(values, 1)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["describe", "launch"])
@pytest.mark.parametrize("job", [multiply, convolve, bump])
def test_a_worker_killed_as_it_compiles_costs_only_time(services, monkeypatch, job, command):
    with Cluster([services[0].address]) as cluster:
        job(cluster)  # so that it is tuned
    struck = kill_worker_during(monkeypatch, services[0], nth(command, 0))
    with Cluster([services[0].address]) as cluster:
        job(cluster)
    assert "signal 9" in str(struck[0].error)


@pytest.mark.slow
def test_a_build_that_always_crashes_is_tried_three_times(services, monkeypatch):
    struck = kill_worker_during(monkeypatch, services[0], nth("describe", *range(9)))
    with Cluster([services[0].address]) as cluster, pytest.raises(KernelError, match="signal 9"):
        cluster.matmul(*np.ones((2, 8, 8), np.float32))
    assert len(struck) == 3


@pytest.mark.slow
def test_killed_workers_drop_no_variant_from_the_tuning(services, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    builds, launches = nth("describe", 0), nth("launch", 0, 5)
    struck = kill_worker_during(monkeypatch, services[0], lambda *it: builds(*it) or launches(*it))
    with Cluster([services[0].address]) as cluster:
        multiply(cluster)
        (device,) = cluster._context.fleet.devices
    assert len(struck) == 3
    (file,) = (tmp_path / "tuning").iterdir()
    rates = json.loads(file.read_text())
    assert list(rates) == [each.name for each in candidates(device.traits, np.dtype("f4"))]
    assert all(rates.values())
    assert "cannot use" not in caplog.text


@pytest.mark.slow
def test_a_variant_that_kept_crashing_is_timed_later(services, monkeypatch, tmp_path):
    def tune():
        with Cluster([services[0].address]) as cluster:
            multiply(cluster)
        (file,) = (tmp_path / "tuning").iterdir()
        return json.loads(file.read_text())

    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path)
    kill_worker_during(monkeypatch, services[0], nth("describe", 0, 1, 2))
    first, second = tune(), tune()
    assert len(second) == len(first) + 1
    assert first.items() < second.items()


def new_source():
    """No cache holds it."""
    return SOURCE.replace("+= 1;", f"+= 1 + (x[get_global_id(0)] == {secrets.randbits(30) + 9});")


def run(cluster, source, local=1, resident=False):
    values = cluster.zeros(8, np.int32) if resident else np.zeros(8, np.int32)
    cluster.program(source).bump((8,), (local,), values)
    assert_array_equal(values, 1)


@pytest.fixture
def pocl(cluster):
    if any(device.platform != drivers.POCL for device in cluster.devices):
        pytest.skip("this is about PoCL's compiler")


@pytest.fixture
def linker(tmp_path, pocl):
    """An environment in which PoCL's linker first runs the Python in the returned file."""
    script, real = tmp_path / "ld", shutil.which("ld")
    (first := tmp_path / "first.py").touch()
    script.write_text(f'#!/bin/sh\n{sys.executable} {first} && exec {real} "$@"\n')
    script.chmod(0o755)
    return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "COMPILER_PATH": str(tmp_path)}, first


@pytest.mark.slow
def test_a_stuck_compiler_is_ended_once_with_the_remedy(start_service, tmp_path, pocl):
    doublings = "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(50))
    (script := tmp_path / "service.py").write_text(f"""
import sys
sys.path.insert(0, {str(Path(drivers.__file__).parents[1])!r})
from node import service
survey = service.survey
def with_defect(*arguments):
    host = survey(*arguments)
    for device in host.devices:
        device.traits["defect"] = "Install another driver"
    return host
service.survey = with_defect
service.main()
""")
    service = start_service(environment={"CLSPAN_COMPILE_SECONDS": "1"}, script=script)
    with Cluster([service.address]) as cluster:
        for _ in range(2):
            with pytest.raises(BuildError, match=r"1 s \(CLSPAN_COMPILE_SECONDS\)\. Install an"):
                cluster.program(f"#define A0\n{doublings}A50\n{SOURCE}")
    assert service.log.count("ran past") == 1


@pytest.mark.slow
def test_a_compiler_that_takes_too_much_memory_is_ended(start_service, pocl):
    service = start_service(environment={"CLSPAN_COMPILE_MEMORY": "200M"})
    with Cluster([service.address]) as cluster:
        with pytest.raises(BuildError, match=r"200 MiB of memory \(CLSPAN_COMPILE_MEMORY\)"):
            cluster.program(f"constant int table[] = {{[0 ... 1 << 26] = 1}};\n{SOURCE}")
        run(cluster, SOURCE)


@pytest.mark.slow
@pytest.mark.parametrize("resident", [False, True])
def test_the_limits_cover_a_helper_at_launch(services, start_service, linker, tmp_path, resident):
    environment, first = linker
    first.write_text(f"""
import os, time
open({str(tmp_path / "pid")!r}, "w").write(str(os.getpid()))
hoard = b"x" * (300 << 20)
time.sleep(200)
""")
    environment["CLSPAN_COMPILE_MEMORY"] = "200M"
    service, source = start_service("--name", "bad", environment=environment), new_source()
    with Cluster([service.address, services[0].address], min_nodes=2, split="always") as cluster:
        for _ in range(2):
            with pytest.raises(BuildError, match="CLSPAN_COMPILE_MEMORY"):
                run(cluster.on("bad"), source, resident=resident)
        assert service.log.count("ran past") == 1
        helper = int((tmp_path / "pid").read_text())
        wait_until(lambda: has_ended(helper))
        run(cluster, source, resident=resident)


def has_ended(process):
    try:
        return psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("name", "value"),
    [("COMPILE_SECONDS", "0"), ("COMPILE_SECONDS", "nan"), ("COMPILE_MEMORY", "lots")],
)
def test_a_malformed_limit_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"CLSPAN_{name}", value)
    with pytest.raises(ValueError, match=f"CLSPAN_{name}: '{value}' is not"):
        limits.Limits.from_environment()


@pytest.mark.slow
def test_a_compiler_that_dies_is_quoted(cluster, services, pocl):
    with pytest.raises(ClusterError, match=r"(?s)(signal 6|status \d+).*compiling.*LLVM ERROR"):
        cluster.on("a").program(f"#pragma clang __debug llvm_fatal_error\n{SOURCE}")
    assert "LLVM ERROR" in services[0].log


@pytest.mark.slow
def test_a_kernel_that_crashes_at_once_is_not_blamed_on_the_compiler(cluster):
    source = "kernel void k(global int *x) { *(global volatile int *)(size_t)x[0] = 1; }"
    with pytest.raises(KernelError, match="signal 11") as caught:
        cluster.on("a").program(source).k((1,), (1,), np.full(1, 8, np.int32))
    assert "compiling" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["pthread", "basic"])
def test_a_long_first_launch_is_not_taken_for_a_compile(start_service, pocl, driver):
    source = "kernel void k(global volatile int *x) { while (!x[0]) {} }"
    service = start_service(environment={"POCL_DEVICES": driver, "CLSPAN_COMPILE_SECONDS": "20"})
    with Cluster([service.address], kernel_timeout=2) as cluster:  # noqa: SIM117
        with pytest.raises(KernelError, match="ran past the limit of 2 s"):
            cluster.program(source).k((1,), (1,), np.zeros(1, np.int32))


@pytest.mark.slow
def test_a_chatty_worker_that_raises_is_quoted(start_service, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import atexit, sys, time
if sys.argv[1:2] == ["worker"]:
    import pyopencl
    def fail(*_):
        sys.stderr.write("chatter\\n" * 1_000_000)
        raise ZeroDivisionError("the last word")
    pyopencl.Program = fail
    atexit.register(time.sleep, 100)
""")
    service = start_service(environment={"PYTHONPATH": str(tmp_path)})
    with Cluster([service.address]) as cluster, pytest.raises(ClusterError) as caught:
        cluster.program(SOURCE)
    assert "exited with status 1" in str(caught.value)
    assert str(caught.value).endswith("ZeroDivisionError: the last word")
    assert len(str(caught.value)) < 3000
    assert service.log.count("chatter\n") >= 1_000_000


def disk_usage(folder):
    return sum(path.lstat().st_blocks for path in folder.glob("clspan/*/pocl-*/**/*")) * 512


@pytest.mark.slow
def test_the_cache_is_bounded_and_programs_outlive_their_files(start_service, tmp_path, pocl):
    environment = {"XDG_CACHE_HOME": str(tmp_path), "CLSPAN_CACHE_SIZE": "1M"}
    with Cluster([start_service(environment=environment).address]) as cluster:
        run(cluster, oldest := new_source())
        (first,) = tmp_path.glob("clspan/*/pocl-0/??/*")
        (idle := first.parents[2] / "pocl-7/AB/OLD").mkdir(parents=True)
        (idle / "program.bc").write_bytes(os.urandom(1 << 19))
        for _ in range(6):
            text = secrets.token_hex(30_000)
            tables = "".join(f'constant char table{n}[] = "{n}{text}";\n' for n in range(4))
            cluster.program(tables + SOURCE)
        wait_until(lambda: disk_usage(tmp_path) < 2**20, 10)
        assert not idle.exists()
        assert not first.exists()
        run(cluster, oldest)
        run(cluster, oldest, local=2)  # PoCL compiles each local size anew
        shutil.rmtree(tmp_path / "clspan")
        run(cluster, new_source())


def fill_disk(path, room):
    """Writes until the disk is full, then frees `room` bytes. The node may be writing too."""
    with open(path, "wb", buffering=0) as file:
        with pytest.raises(OSError, match="No space left"):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(file.tell() - room)


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 40_000])
def test_a_full_disk_is_named_and_passes(start_service, tmp_path, pocl, room):
    mount = f'mount -t tmpfs -o size=8m none {tmp_path} && exec "$@"'
    prefix = "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("no mount namespace can be made")
    service = start_service(environment={"XDG_CACHE_HOME": str(tmp_path)}, prefix=prefix)
    with Cluster([service.address]) as cluster:
        inside = Path(f"/proc/{service.process.pid}/root{tmp_path}")
        built, unbuilt = new_source(), new_source()
        cluster.program(built)
        shutil.rmtree(next(inside.glob("clspan/*/pocl-0/??")))  # or that would make room
        fill_disk(inside / "filler", room)
        with pytest.raises(KernelError, match=f"disk is full.*{tmp_path}.*No space left"):
            run(cluster, unbuilt if room else built)
        (inside / "filler").unlink()
        run(cluster, built)
        run(cluster, unbuilt)
