"""Has gputools take the noise out of a picture by non-local means.

python calls_gputools.py WIDTH HEIGHT
"""

import sys
import time
import zlib

import gputools
import numpy as np

NOISE = 0.1

width, height = map(int, sys.argv[1:])
clean = np.outer(*(np.sin(np.arange(side, dtype=np.float32) / 20) for side in (height, width)))
noisy = clean + NOISE * np.random.default_rng(0).standard_normal(clean.shape, np.float32)

started = time.perf_counter()
denoised = gputools.denoise.nlm2(noisy, 1.5 * NOISE)
print(f"{time.perf_counter() - started:.3f} seconds", file=sys.stderr)

assert (denoised - clean).std() < NOISE / 2, "the noise is still there"
print(f"checksum {zlib.crc32(denoised.tobytes()):08x}")
