"""What a node takes from its job, its cgroups and a shared home. test_batch.py has real jobs."""

import errno
import fcntl
import os
import socket

import pytest
from pretend_gpus import AMD, NVIDIA, OTHER, served

from node import caches, drivers, grants, host

GIB = 1 << 30
SLURM = "SLURMD_NODENAME=n1 "
CONDOR = "_CONDOR_JOB_AD=missing "


@pytest.fixture(autouse=True)
def job(monkeypatch, tmp_path):
    """A host with 16 cores, 64 GiB and no cgroup. Returns a function that sets variables."""
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sysconf", lambda name: 4096 if "SIZE" in name else 64 * GIB // 4096)
    monkeypatch.setattr(grants, "affinity", lambda: set(range(16)))
    monkeypatch.setattr(grants, "_PROCESS", tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda text: os.environ.update(word.split("=") for word in text.split())


@pytest.mark.parametrize(
    ("variables", "cores", "gib"),
    [
        ("OMP_NUM_THREADS=1", 16, 64),
        ("SLURM_JOB_ID=1 SLURM_CPUS_PER_TASK=2 SLURM_MEM_PER_NODE=1024", 16, 64),  # salloc's shell
        (SLURM + "SLURM_CPUS_ON_NODE=4 SLURM_MEM_PER_CPU=1024 OMP_NUM_THREADS=1", 4, 4),
        (SLURM + "SLURM_CPUS_ON_NODE=4 SLURM_CPUS_PER_TASK=3 SLURM_MEM_PER_NODE=2048", 3, 2),
        (SLURM + "SLURM_CPUS_ON_NODE=99 SLURM_MEM_PER_NODE=0", 16, 64),
        (SLURM + "SLURM_CPUS_ON_NODE=8 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=1", 2, 16),
        (SLURM + "SLURM_CPUS_ON_NODE=8 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_NODEID=2", 4, 32),
        (SLURM + "SLURM_CPUS_ON_NODE=many SLURM_CPUS_PER_TASK=-1 SLURM_MEM_PER_CPU=", 16, 64),
        (CONDOR + "OMP_NUM_THREADS=3", 3, 64),
        (CONDOR + "_CONDOR_MACHINE_AD=slot OMP_NUM_THREADS=1", 4, 2),
        ("_CONDOR_JOB_AD=job", 2, 3),
    ],
)
def test_cores_and_memory(job, tmp_path, variables, cores, gib):
    (tmp_path / "slot").write_text("TotalCpus = 16.0\nCpus = 4\nTotalMemory = 9\nMemory = 2048\n")
    (tmp_path / "job").write_text("RequestCpus = 2\nRequestMemory = x\nMemoryProvisioned = 3072\n")
    job(variables)
    assert (drivers.usable_cores(), host.default_memory()) == (cores, gib * GIB * 3 // 4)


@pytest.mark.parametrize("root", ["/", "/pod"], ids=["host", "container"])
@pytest.mark.parametrize("version", [1, 2])
def test_the_tightest_cgroup_counts(tmp_path, version, root):
    pod = tmp_path / "fs" / ("pod" if root == "/" else "")
    (pod / "task").mkdir(parents=True)
    if version == 1:
        group, kind = "3:cpu,cpuacct,memory:/pod/task", "cgroup cgroup rw,cpu,cpuacct,memory"
        files = {
            "cpu.cfs_quota_us": (250000, -1),
            "cpu.cfs_period_us": (100000, 100000),
            "memory.limit_in_bytes": (2 * GIB, 2**63 - 4096),
        }
    else:
        group, kind = "0::/pod/task", "cgroup2 cgroup2 rw"
        files = {"cpu.max": ("250000 100000", "max 100000"), "memory.max": ("max", 2 * GIB)}
    for name, (outer, inner) in files.items():
        (pod / name).write_text(f"{outer}\n")
        (pod / "task" / name).write_text(f"{inner}\n")
    (tmp_path / "cgroup").write_text(f"{group}\n")
    (tmp_path / "mountinfo").write_text(f"3 2 0:3 {root} {tmp_path}/fs rw shared:4 - {kind}\n")
    assert (grants.cores(), grants.memory()) == (3, 2 * GIB)


@pytest.mark.parametrize("platform", [NVIDIA, AMD, OTHER])
@pytest.mark.parametrize(
    ("variables", "numbers"),
    [
        ("", "0123"),
        (SLURM, ""),
        (SLURM + "CUDA_VISIBLE_DEVICES= SLURM_JOB_GPUS=1", ""),
        (SLURM + "CUDA_VISIBLE_DEVICES=NoDevFiles", ""),
        (SLURM + "CUDA_VISIBLE_DEVICES=1,3", "13"),
        (SLURM + "CUDA_VISIBLE_DEVICES=1,3 ROCR_VISIBLE_DEVICES=1,3 GPU_DEVICE_ORDINAL=1,3", "13"),
        (SLURM + "ROCR_VISIBLE_DEVICES=2", "2"),
        (SLURM + "SLURM_STEP_GPUS=2 SLURM_JOB_GPUS=1,2", "2"),
        (CONDOR + "CUDA_VISIBLE_DEVICES=10000 GPU_DEVICE_ORDINAL=10000", ""),
        (CONDOR + "CUDA_VISIBLE_DEVICES=CUDA1,CUDA2", "12"),
        (CONDOR + "GPU_DEVICE_ORDINAL=3", "3"),
        (CONDOR + "_CONDOR_AssignedGPUs=OCL1,OCL2", "12"),
    ],
)
def test_gpus(job, platform, variables, numbers):
    job(variables)
    assert served({platform: 4}) == ["cpu", *(f"{platform.split()[0]} {n}" for n in numbers)]


def test_a_wrapper_may_narrow_either_of_rocms_lists(job):
    job(SLURM + "ROCR_VISIBLE_DEVICES=3 GPU_DEVICE_ORDINAL=1,3")
    assert served({AMD: 4}) == ["cpu", "AMD 3"]
    job("ROCR_VISIBLE_DEVICES=0,1,2 GPU_DEVICE_ORDINAL=1")
    assert served({AMD: 4}) == ["cpu", "AMD 1"]


def test_uuids_are_left_to_the_driver_that_knows_them(job):
    job(CONDOR + "CUDA_VISIBLE_DEVICES=GPU-2")
    assert served({NVIDIA: 4, OTHER: 1}) == ["cpu", "NVIDIA 2"]
    assert served({OTHER: 4}) == ["cpu"]


def test_gpus_that_a_cgroup_left_are_not_picked_from_again(job):
    job(SLURM + "SLURM_STEP_GPUS=2,3")
    assert served({OTHER: 2}) == ["cpu", "rusticl 0", "rusticl 1"]


def test_outside_a_job_one_makers_variable_hides_no_other_gpu(job):
    job("CUDA_VISIBLE_DEVICES=")
    assert served({OTHER: 1}) == ["cpu", "rusticl 0"]


def test_a_job_without_a_gpu_is_told_how_to_ask(job):
    job(SLURM)
    with pytest.raises(drivers.NoDeviceError, match=r"This job has no GPU.*--gres"):
        served({NVIDIA: 4}, "gpu")


def test_threads_are_pinned_only_onto_our_own_cores(job, monkeypatch):
    def pinning(threads):
        return {**os.environ, **drivers._driver_settings(threads)}.get("POCL_AFFINITY")

    assert (pinning(16), pinning(8)) == ("1", None)
    job("POCL_AFFINITY=1")
    assert pinning(8) == "1"
    with monkeypatch.context() as patch:
        patch.setattr(grants, "affinity", lambda: {4, 5})
        assert pinning(2) == "0"
    job(SLURM + "SLURM_CPUS_ON_NODE=2")
    assert pinning(2) == "0"


def test_workers_share_no_cache_even_if_locks_stay_on_their_host(monkeypatch):
    here = [caches.claim(), caches.claim()]
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    assert len({*here, caches.claim()}) == 3


def test_a_home_without_locks_is_not_used(job, monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    job("POCL_CACHE_DIR=pocl")
    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", refuse)
        host.choose_cache()
    assert tmp_path not in caches.claim().absolute().parents
