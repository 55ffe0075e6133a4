"""Which driver serves a CPU, and what is said of a driver that serves nothing."""

import shutil
import struct
import subprocess
import sys
import time

import pytest

from master.cli import doctor_machine
from node import drivers
from node.drivers import FPGA_EMULATOR, POCL, RUSTICL
from node.problems import Duplicate

INTEL, CPU = "Intel(R) OpenCL", "Intel(R) Core(TM) i7"


def listing(platform, model=CPU, kind="cpu", driver="1", is_host_cpu=True, defect=None):
    traits = {"platform": platform, "model": model, "type": kind, "driver": driver}
    traits.update(defect=defect, native_vector_width=8)
    return [drivers.Found({}, 0, 0, traits, is_host_cpu)], None


MACHINE = [
    listing(INTEL, driver="intel"),
    listing(FPGA_EMULATOR, "Emulation Device", "accelerator", "fpga"),
    listing("NVIDIA CUDA", "A100", "gpu", "cuda", False),
    listing(POCL, driver="3.0", defect="faulty"),
    listing(POCL, driver="7.1"),
    listing(RUSTICL, "llvmpipe", driver="mesa"),
    listing("Oclgrind", "Simulator", driver="sim", is_host_cpu=False),
]


@pytest.mark.parametrize(
    ("wanted", "served"),
    [
        (None, {2: "cuda", 3: "7.1", 5: "sim"}),
        ("cpu", {3: "7.1", 5: "sim"}),
        ("intel", {0: "intel"}),
        ("core", {3: "7.1"}),
        ("0,2", {0: "intel", 2: "cuda"}),
        ("3", {3: "7.1"}),
        ("3.0", {6: "3.0"}),
        ("rusticl, gpu", {2: "cuda", 4: "mesa"}),
        ("accelerator", {1: "fpga"}),
    ],
)
def test_one_cpu_is_served_once(monkeypatch, wanted, served):
    monkeypatch.setattr(drivers, "_probe", lambda _: list(MACHINE))
    devices, problems = drivers.find_devices(1, wanted)
    assert {device.number: device.traits["driver"] for device in devices} == served
    assert all(isinstance(problem, Duplicate) for problem in problems)
    assert wanted or len(problems) == 4


def test_any_sound_driver_is_preferred_to_a_faulty_one(monkeypatch):
    monkeypatch.setattr(drivers, "_probe", lambda _: [MACHINE[3], MACHINE[5]])
    (device,), (problem,) = drivers.find_devices(1, None)
    assert device.traits["platform"] == RUSTICL and "device 1 is the same CPU" in problem


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_a_driver_that_does_not_load_shows_the_reason(tmp_path, monkeypatch):
    def library(name, source="", *options):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", tmp_path / name, *options]
        subprocess.run(command, input=source, text=True, check=True)
        return tmp_path / name

    needed = library("libneeded.so", "int value;", "-Wl,-soname,libneeded.so")
    reader = "extern int value; int read_it(void) { return value; }"
    foreign = bytearray(library("foreign.so").read_bytes())
    struct.pack_into("H", foreign, 18, 22)  # e_machine: IBM Z
    (tmp_path / "foreign.so").write_bytes(foreign)
    reasons = {
        "libabsent.so": "libabsent.so: cannot open shared object file",
        library("needs.so", reader, needed): "libneeded.so: cannot open shared object file",
        library("symbol.so", reader): "undefined symbol: value",
        tmp_path / "foreign.so": "built for another architecture",
        library("plain.so"): "is not an OpenCL driver",
        "": "names no library",
    }
    files = [tmp_path / f"{number}.icd" for number in range(len(reasons))]
    for file, name in zip(files, reasons):
        file.write_text(f"{name}\n")
    probes = drivers._probe([{"OCL_ICD_VENDORS": str(file)} for file in files])
    for (devices, problem), file, reason in zip(probes, files, reasons.values()):
        assert not devices and str(file) in problem and reason in problem
    monkeypatch.setenv("OCL_ICD_VENDORS", str(files[1]))
    finding = next(doctor_machine.drivers())
    assert finding.status == "failed" and "libneeded.so: cannot open" in finding.detail


@pytest.mark.slow
def test_a_probe_gets_longer_only_while_it_computes(monkeypatch):
    monkeypatch.setattr(drivers, "_IDLE_SECONDS", 0.5)
    for script, status in ("while time.process_time() < 1.2: pass", 0), ("time.sleep(200)", None):
        with subprocess.Popen([sys.executable, "-c", f"import time\n{script}"]) as process:
            assert drivers._wait(process, time.monotonic()) == status
            process.kill()


def test_a_numpy_without_openblas_gives_the_command(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text(
        "raise ImportError('libopenblas.so.0: cannot open shared object file')"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(drivers.NoDeviceError, match="apt install libopenblas0-pthread"):
        drivers.find_devices(1, None)
