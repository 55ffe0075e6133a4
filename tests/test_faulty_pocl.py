"""A PoCL that takes the processor for another: it is found, avoided, and kept from miscompiling."""

import functools
import json
import os
import shutil
import subprocess
import sys

import faulty_pocl
import numpy as np
import pytest
from services import ROOT

from master import BuildError, Cluster
from master.cli import doctor_machine
from node import drivers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (faulty_pocl.pips_library() and faulty_pocl.has_feature("avx2")),
        reason="it needs pip's PoCL, and AVX2",
    ),
]

REMEDY = "sudo apt install pocl-opencl-icd"
ATOM = "goldmont"  # what its LLVM makes of Intel's recent desktop processors
UNKNOWN = "generic"  # and of a Zen 5


@pytest.fixture(scope="module")
def pocl_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pocls")
    yield functools.cache(lambda model: faulty_pocl.copy_for(model, folder / model))
    shutil.rmtree(folder)  # 100 MB each


@pytest.fixture
def install(pocl_for, monkeypatch):
    """Makes these the machine's only drivers."""

    def install(*models):
        monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
        monkeypatch.setattr(drivers, "_driver_files", lambda: list(map(pocl_for, models)))

    return install


def right_model():
    return "skylake-avx512" if faulty_pocl.has_feature("avx512f") else "haswell"


def test_a_node_says_so_and_refuses_only_what_would_go_wrong(pocl_for, start_service):
    service = start_service("--threads", 1, environment={"OCL_ICD_VENDORS": str(pocl_for(ATOM))})
    with Cluster([service.address]) as cluster:
        assert REMEDY in service.log.partition("is listening")[0]
        assert cluster.devices[0].preferred_vector_width == 4

        def doubled(body, before=""):
            x = np.arange(64, dtype=np.float32)
            source = (
                f"{before} kernel void f(global float *x) {{ int i = get_global_id(0); {body} }}"
            )
            cluster.program(source).f((4,), (2,), x)
            return x.tolist() == list(range(0, 128, 2))

        with pytest.raises(BuildError, match=f"uses vload16, vstore16 .*{REMEDY}"):
            doubled("vstore16(vload16(i, x) * 2, i, x);")
        assert doubled("for (int k = 4 * i; k < 4 * i + 4; k++) vstore4(vload4(k, x) * 2, k, x);")
        assert doubled(
            "global float16 *y = (global float16 *)x; y[i] = twice(y[i]);",
            "float16 twice(float16 v) { return v * convert_float16((uchar16)2); }",
        )
        with pytest.raises(BuildError, match=r":3:\d+: use of undeclared identifier 'y'"):
            doubled("\n\ny = 1;")
        a = np.arange(96 * 96, dtype=np.float32).reshape(96, 96) % 7
        assert np.array_equal(cluster.matmul(a, a), a @ a)
        images, filters = np.ones((2, 16, 16, 16), np.float32), np.ones((8, 16, 3, 3), np.float32)
        assert (cluster.conv2d(images, filters) == 16 * 9).all()


_WIDE_CALLS = """
import json, sys, pyopencl as cl
from node.pocl import wide_calls
context = cl.Context(cl.get_platforms()[0].get_devices())
print(json.dumps([wide_calls(context, *case, 32) for case in json.load(sys.stdin)]))
"""


def test_the_calls_that_a_zen_4_miscompiles(pocl_for, tmp_path):
    wide = {
        "PASTE(vstore, N)(f[0], 0, (global float *)f);": "vstore16",
        "d[0] = fma(d[0], d[1], d[2]);": "fma",
        "l[0] = max(l[0], 1L);": "max",
        "d[0] = vload8(0, (global double *)f);": "vload8",
        "f[0] = vload_half16(0, (global half *)f);": "vload_half16",
        "f[0].s0 = any(as_int16(f[1]));": "any",
        "f[0].s0 = convert_uchar16(f[1]).s3;": "convert_uchar16",
        "f[0].s0 = convert_int16_sat((ushort16)f[1].s0).s3;": "convert_int16_sat",
        "f[0].s0 = upsample((short16)f[1].s0, (ushort16)1).s3;": "upsample",
        "f[0] = shuffle(f[1].lo, as_uint16(f[2]));": "shuffle",
    }
    safe = """
        f[0] = own(f[1] * 2 + as_float16(l[0])) + convert_float16((uchar16)f[2].s0);
        f[1].lo = exp(vload8(0, (global float *)f)) + vload_half8(0, (global half *)f);
        d[0].s012 = sqrt(vload3(0, (global double *)d));
        vstore16(vload16(0, (global short *)f), 1, (global short *)f);
        local float16 tile[2];
        event_t copied = async_work_group_copy(tile, f, 2, 0);
        wait_group_events(1, &copied);
        prefetch(f, 1);  // and vstore16(f[0], 0, x) in a comment
    """
    template = """
        #pragma clang diagnostic ignored "-Wpsabi"
        #define JOIN(a, b) a##b
        #define PASTE(a, b) JOIN(a, b)
        __attribute__((overloadable, noinline)) float16 own(float16 v) { return v + 1; }
        kernel void k(global float16 *f, global double8 *d, global long8 *l) { %s }
    """
    bodies = [*wide, safe, safe + "f[3] = sin(f[3]);"]  # the last shows that `safe` compiles
    settings = {"OCL_ICD_VENDORS": str(pocl_for(ATOM)), "POCL_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", _WIDE_CALLS],
        input=json.dumps([(template % body, "-w -DN=16") for body in bodies]).encode(),
        env={**os.environ, **settings},
        cwd=ROOT,
    )
    assert json.loads(output) == [*([name] for name in wide.values()), [], ["sin"]]


@pytest.mark.parametrize("model", [ATOM, UNKNOWN])
def test_a_sound_driver_takes_its_place_and_number(install, pocl_for, model):
    install(model, right_model())
    for wanted in None, "0", "cpu", "pocl":
        (device,), _ = drivers.find_devices(1, wanted)
        assert device.environment["OCL_ICD_VENDORS"] == str(pocl_for(right_model()))
        assert (device.number, device.traits["defect"]) == (0, None)
    assert {finding.status for finding in doctor_machine.drivers()} == {"ok"}


@pytest.mark.parametrize(
    ("model", "status", "cause"),
    [
        (ATOM, "warning", "wider than 16 bytes, such as float8"),
        (UNKNOWN, "failed", "does not know this processor"),
        ("skylake-avx512", "failed", "instructions that this processor lacks"),
    ],
)
def test_the_doctor_shows_it(install, model, status, cause):
    if model == right_model():
        pytest.skip("this processor has AVX-512")
    install(model)
    (finding,) = (each for each in doctor_machine.drivers() if each.status != "ok")
    assert finding.status == status and cause in finding.detail and REMEDY in finding.fix
