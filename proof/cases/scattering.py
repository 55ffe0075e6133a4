"""sasmodels' own test of each model that has an OpenCL kernel, and a curve from that model."""

import hashlib

import numpy as np
import pytest
from sasmodels import core, direct_model, kernelcl, model_test


@pytest.mark.parametrize("name", core.list_models("opencl"))
def test_model(name, record_property):
    info = core.load_model_info(name)
    model = core.build_model(info, platform="ocl")
    assert isinstance(model, kernelcl.GpuModel), "sasmodels fell back to its C code"
    (case,) = model_test.make_suite(["opencl"], [name])
    case.run_all()
    # Those tests have a few points each, which is too little to share between nodes.
    curve = direct_model.call_kernel(model.make_kernel([np.geomspace(1e-3, 0.5, 256)]), {})
    record_property("curve", hashlib.sha256(curve.tobytes()).hexdigest()[:16])
