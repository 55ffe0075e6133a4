"""Each family's convolution and network kernels, on the installed driver and under Oclgrind."""

import re

import numpy as np
import pytest
import torch
from gemm_variants import families
from networks import Classic, assert_close, export, numbers, turning_images
from test_onnx_models import assert_matches, export_open, sentences
from transformers_like import Detector, Text

from master import Cluster
from master.nn import load_onnx
from master.ops import tuning
from master.ops.tensor import methods

VARIANTS = {v.name: v for family in families(np.dtype("f")).values() for v in family}
# As (images, filters, groups, options).
LAYERS = [
    ((2, 5, 5, 4), (19, 5, 3, 2), 1, {"stride": (2, 1), "padding": 1}),
    ((1, 16, 3, 3), (6, 8, 1, 1), 2, {}),
    ((1, 35, 4, 3), (35, 1, 3, 3), 35, {"padding": 2, "dilation": 2}),
    ((1, 18, 3, 16), (18, 1, 2, 5), 18, {"padding": 2, "stride": 2}),
    ((1, 2, 2, 135), (1, 2, 2, 3), 1, {"padding": 1}),
]
WINOGRAD_LAYERS = [
    ((2, 9, 5, 6), (5, 9, 3, 3), 1, {"padding": 1}),
    ((1, 4, 5, 3), (18, 2, 5, 5), 2, {"padding": (1, 2)}),
]


def check_layers(cluster, layers):
    for x_shape, w_shape, groups, options in layers:
        arrays = numbers(*x_shape), numbers(*w_shape), numbers(w_shape[0])
        expected = torch.conv2d(*map(torch.from_numpy, arrays), groups=groups, **options)
        assert_close(cluster.conv2d(*arrays, groups=groups, **options), expected.numpy())


@pytest.fixture
def check_all(tmp_path, monkeypatch):
    def check(cluster):
        for is_turned in True, False:
            with turning_images(is_turned):
                check_layers(cluster, LAYERS)
        torch.manual_seed(0)
        module, x = Classic(), numbers(2, 3, 13, 9)
        path = export(module, tmp_path / "model.onnx", (1, 3, 13, 9), dynamo=False)
        with torch.no_grad():
            for ours, theirs in zip(load_onnx(path, cluster).predict(x), module(torch.tensor(x))):
                assert_close(ours, theirs.numpy())
        for module, given in (
            (Text("sdpa", True), sentences(2, 5)),
            (Detector(), [numbers(2, 3, 8, 8)]),
        ):
            path = export_open(module, tmp_path / "other.onnx", given, [0], "script")
            assert_matches(load_onnx(path, cluster), module, *given)
        monkeypatch.setattr(methods, "_WINOGRAD_MARGIN", 0)
        with turning_images(True):
            check_layers(cluster, WINOGRAD_LAYERS)

    return check


@pytest.mark.slow
def test_the_tuned_family(cluster, check_all):
    check_all(cluster.on("a"))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "group_limit"),
    [
        ("cpu-6x16", 12),
        ("cpu-6x64", 12),
        ("gpu-64x64x8-by-64", 256),
        ("gpu-8x16x4-by-8", 12),
        ("videocore-2x16", 12),
    ],
)
@pytest.mark.slow
def test_oclgrind_finds_no_fault(
    start_service, oclgrind_environment, check_all, monkeypatch, name, group_limit
):
    monkeypatch.setattr(tuning, "candidates", lambda *_: [VARIANTS[name]])
    monkeypatch.setattr(tuning, "_load", lambda *_: {name: 1e6})
    checks = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_MAX_WGSIZE": str(group_limit)}
    service = start_service(environment={**oclgrind_environment, **checks})
    with Cluster([service.address]) as cluster:
        check_all(cluster)
    assert not re.search(r"Kernel:|OCLGRIND FATAL", service.log), service.log[:4000]
