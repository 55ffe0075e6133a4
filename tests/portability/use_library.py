"""Uses each part of the library on the nodes in CLSPAN_NODES, and writes in the current folder."""

import importlib
import mmap
import pkgutil
import warnings

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import master
from master import Cluster, NoNodesError
from master.nn import MLPClassifier, load_checkpoint
from master.runtime.recovery import spool

SOURCE = """
kernel void shift(global int *to, global const int *from, int n) {
    int2 place = (int2)(get_global_id(0), n);
    for (int k = 0; k < 2; k++)
        to[place.x] += from[(place.x + k) % place.y];
}
"""

for module in pkgutil.walk_packages(master.__path__, "master."):
    # `clspan run` loads the last two only after it has found that this is Linux.
    if not module.name.endswith(
        ("__main__", "doctor_machine", "spark", "run_program", "run_signals")
    ):
        importlib.import_module(module.name)

try:
    Cluster.local()
except NoNodesError as error:
    print(error)

spool._FILE_BYTES = 1 << 10
for spooled, values in (spool.zeros(5000), 0), (spool.duplicate(np.ones(5000, np.uint8)), 1):
    assert isinstance(spooled.base.obj, mmap.mmap) and (spooled == values).all()

random = np.random.default_rng(0)
with Cluster(min_nodes=2, split="always") as cluster:
    a, b = random.integers(-4, 5, (2, 96, 96)).astype("f")
    assert_array_equal(cluster.matmul(a, b), a @ b)
    assert len(cluster.last_run.work) == 2

    x, w = a.reshape(4, 4, 24, 24), b[:3, :4].reshape(3, 4, 1, 1)
    assert_array_equal(cluster.conv2d(x, w), np.einsum("nchw,oc->nohw", x, w[..., 0, 0]))

    values = np.arange(4096, dtype=np.int32)
    total, source = cluster.zeros(4096, np.int32), cluster.array(values)
    shift = cluster.program(SOURCE).shift
    for _ in range(3):
        run = shift((4096,), (64,), total, source, np.int32(4096))
    assert_array_equal(total.get(), 3 * (values + np.roll(values, -1)))
    assert len(run.work) == 2

    warnings.simplefilter("ignore")  # that it has not converged
    model = MLPClassifier((4,), max_iter=2, random_state=0, cluster=cluster).fit(a, a[:, 0] > 0)
    for _ in range(2):  # the second replaces a file that has been read
        model.save("model.safetensors")
        loaded = load_checkpoint("model.safetensors", cluster)
    assert_allclose(loaded.predict_proba(a), model.predict_proba(a), rtol=1e-5)
print("all is right")
