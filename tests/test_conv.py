"""`cluster.conv2d`, against PyTorch."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import turning_images
from services import wait_until

from master import Cluster, ClusterArray, KernelError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check(cluster, x, w, bias=None, tolerance=2e-5, **options):
    """Errors are measured against the largest output."""
    y = cluster.conv2d(x, w, bias, **options)
    tensors = (a if a is None else torch.tensor(np.array(a, float)) for a in (x, w, bias))
    expected = torch.nn.functional.conv2d(*tensors, **options).numpy()
    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, rtol=0, atol=tolerance * abs(expected).max())
    return y


@st.composite
def layers(draw, channels, side):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    groups, taps, dilation = draw(st.sampled_from([1, 1, 2, 3, 9])), pair(1, 4), pair(1, 3)
    inputs, outputs = (1, draw(st.integers(1, 2))) if groups == 9 else pair(1, channels)
    padding = draw(st.sampled_from(["same", "valid", pair(0, 5), pair(0, 1)]))
    stride = 1 if padding == "same" else pair(1, 3)
    size = [(n - 1) * d + extra for n, d, extra in zip(taps, dilation, pair(1, side))]
    x = numbers(draw(st.integers(1, 3)), groups * inputs, *size)
    w = numbers(groups * outputs, inputs, *taps)
    bias = numbers(len(w)) if draw(st.booleans()) else None
    return (x, w, bias), {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }


@settings(max_examples=25)
@given(layers(channels=5, side=4), st.sets(st.integers(0, 2)))
def test_small_layers_on_numpy_and_cluster_arrays(cluster, layer, resident):
    arrays, options = layer
    arrays = [
        a if a is None or n not in resident else cluster.array(a) for n, a in enumerate(arrays)
    ]
    y = check(cluster, *arrays, **options)
    assert isinstance(y, ClusterArray) == any(isinstance(a, ClusterArray) for a in arrays)
    assert y.dtype == np.float32


@pytest.mark.slow
@pytest.mark.heavy
@settings(max_examples=150)
@given(layers(channels=40, side=90), st.booleans(), st.booleans())
def test_any_layer(cluster, layer, is_split, is_turned):
    with turning_images(is_turned):
        check(cluster if is_split else cluster.on("a"), *layer[0], **layer[1])


@pytest.mark.slow
@pytest.mark.heavy
@settings(max_examples=40)
@given(st.integers(16, 70), st.integers(1, 20), st.sampled_from([3, 5]), st.data())
def test_depthwise_layers_with_many_channels(cluster, channels, width, taps, data):
    stride, padding = (data.draw(st.tuples(*[st.integers(low, 2)] * 2)) for low in (1, 0))
    x, w = numbers(2, channels, 6, width + taps), numbers(channels, 1, 4, taps)
    with turning_images(True):
        check(cluster, x, w, numbers(channels), stride=stride, padding=padding, groups=channels)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize(("side", "taps"), [(3, 1), (9, 3), (20, 1)])
def test_layers_too_deep_to_unfold_at_once(cluster, side, taps):
    with turning_images(False):
        check(cluster, numbers(5, 2100, side, side), numbers(13, 2100, taps, taps), numbers(13))


@pytest.mark.heavy
@settings(max_examples=30)
@given(st.sampled_from([3, 5]), st.integers(1, 2), st.data())
@pytest.mark.slow
def test_layers_wide_enough_for_winograd(cluster, taps, groups, data):
    inputs, outputs, height, width = (data.draw(st.integers(45, 70)) for _ in range(4))
    x, w = (
        numbers(2, groups * inputs, height - 30, width),
        numbers(groups * outputs, inputs, taps, taps),
    )
    with turning_images(True):
        check(cluster, x, w, numbers(len(w)), padding=data.draw(st.integers(0, 7)), groups=groups)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((16, 8, 40, 40), (16, 8, 3, 3), 1),
        ((1, 8, 400, 300), (16, 8, 3, 3), 1),
        ((1, 3, 700, 500), (3, 1, 5, 5), 3),
        ((1, 128, 6, 6), (1024, 128, 3, 3), 1),
    ],
    ids=["batch", "rows", "picture", "channels"],
)
def test_both_nodes_share_and_little_is_sent_twice(cluster, x, w, groups):
    x, w = numbers(*x), numbers(*w)
    check(cluster, x, w, padding=1, groups=groups)
    run = cluster.last_run
    assert len(run.work) == 2
    small, large = sorted((x.nbytes, w.nbytes))
    assert run.bytes_sent <= 1.1 * large + 2 * small


def test_kept_weights_are_packed_again_when_they_change(cluster):
    x, w, bias = map(cluster.array, (numbers(2, 3, 4, 4), numbers(5, 3, 2, 2), numbers(5)))
    with turning_images(True):
        check(cluster, x, w, bias)
        w[1] = 3
        check(cluster, x, w, bias)
        bias.set(7)
        check(cluster, x, w, bias)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("x", "w"),
    [
        ((40, 16, 40, 40), (16, 16, 3, 3)),
        ((1, 8, 500, 300), (8, 8, 5, 5)),
        ((2, 300, 5, 5), (700, 300, 3, 3)),
    ],
    ids=["images", "image", "weights"],
)
@pytest.mark.slow
def test_arrays_larger_than_the_nodes_memory(start_service, x, w):
    with Cluster([start_service("--memory", "3M").address]) as cluster:
        check(cluster, numbers(*x), numbers(*w), padding=1)
        with pytest.raises(KernelError, match="memory"):
            cluster.conv2d(np.ones((1, 1, 1, 10**6), "f"), np.ones((1, 1, 1, 1), "f"))


@pytest.mark.heavy
@pytest.mark.slow
def test_float64_keeps_its_precision(cluster):
    x, w = numbers(2, 64, 24, 24, dtype=float), numbers(64, 64, 3, 3)
    assert check(cluster, x, w, numbers(64), tolerance=1e-13).dtype == np.float64


@pytest.mark.heavy
def test_a_call_does_not_hold_on_to_its_arrays(cluster):
    x = numbers(2, 8, 90, 90)
    gc.disable()
    try:
        y = cluster.conv2d(x, numbers(16, 8, 1, 1))
        references = weakref.ref(x), weakref.ref(y.base)
        del x, y
        wait_until(lambda: all(reference() is None for reference in references), 10)
    finally:
        gc.enable()


def test_layouts_one_image_and_no_images(cluster):
    x, w = numbers(2, 5, 6, 3).transpose(0, 3, 1, 2), numbers(4, 3, 2, 2)[::-1].astype(">f4")
    check(cluster, x, w, stride=[2], padding=(np.int64(1), 0))
    check(cluster, x[0], w)
    assert cluster.conv2d(x[:0], w).shape == (0, 4, 4, 5)


@pytest.mark.heavy
def test_nan_reaches_only_the_windows_that_see_it(cluster):
    x, w = numbers(1, 4, 9, 9), numbers(6, 2, 3, 3)
    x[0, 0, 0, 8] = np.nan
    assert np.isnan(cluster.conv2d(x, w, padding=1, groups=2)).sum() == 3 * 2 * 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": numbers(4, 4)}, ValueError, "x must be"),
        ({"x": np.ones((1, 4, 5, 5), np.uint8)}, TypeError, "x is uint8"),
        ({"w": numbers(6, 3, 3, 3)}, ValueError, "4 channels.*takes 3"),
        ({"w": numbers(6, 4, 6, 3)}, ValueError, "larger than the padded image"),
        ({"bias": numbers(4)}, ValueError, "bias must have shape"),
        ({"groups": 4}, ValueError, "divide the 6 filters"),
        ({"stride": 0}, ValueError, "stride"),
        ({"dilation": 1.5}, TypeError, "dilation"),
        ({"padding": (1, 1, 1)}, ValueError, "padding"),
        ({"padding": "full"}, ValueError, "'same' or 'valid'"),
        ({"padding": "same", "stride": 2}, ValueError, "stride of 1"),
    ],
)
def test_bad_arguments_are_named(cluster, change, error, message):
    with pytest.raises(error, match=message):
        cluster.conv2d(**{"x": numbers(1, 4, 5, 5), "w": numbers(6, 4, 3, 3), **change})
