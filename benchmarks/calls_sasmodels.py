"""Has sasmodels compute what a 2-D detector sees of cylinders of many radii and lengths.

python calls_sasmodels.py SIDE POINTS
"""

import sys
import time
import zlib

import numpy as np
from sasmodels import core, direct_model, kernelcl

side, points = map(int, sys.argv[1:])
qx, qy = (each.ravel() for each in np.meshgrid(*[np.linspace(-0.3, 0.3, side)] * 2))
parameters = {"radius": 20, "length": 400, "theta": 60, "phi": 30}
for name, width in ("radius", 0.1), ("length", 0.2):
    parameters |= {f"{name}_pd": width, f"{name}_pd_n": points}

model = core.build_model(core.load_model_info("cylinder"), platform="ocl")
assert isinstance(model, kernelcl.GpuModel), "sasmodels fell back to its C code"
kernel = model.make_kernel([qx, qy])

started = time.perf_counter()
intensity = direct_model.call_kernel(kernel, parameters)
print(f"{time.perf_counter() - started:.3f} seconds", file=sys.stderr)

assert np.isfinite(intensity).all() and intensity.max() > 100 * intensity.min() > 0
print(f"checksum {zlib.crc32(intensity.tobytes()):08x}")
