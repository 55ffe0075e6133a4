"""Kernels read and write images as on one device, and only the pixels in use travel."""

import contextlib
import dataclasses
import itertools
import os
import random

import numpy as np
import pytest
from footprints import footprints
from numpy.testing import assert_array_equal
from reference import Reference, as_bytes, is_split
from tracing import QUICK_DRIVER, as_mask

from master import Cluster, KernelError, Sampler
from master.ops.images import Image
from master.plan.images import ADDRESSING_MODES, FILTERS, ImageKind
from node.drivers import POCL

SEEDS = range(*map(int, os.environ.get("KERNEL_SEEDS", "400").split(":")))
SOURCE = """
#ifdef __IMAGE_SUPPORT__
#define AT (int2)(get_global_id(0), get_global_id(1))
const sampler_t EDGE = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST;
float4 pixel(read_only image2d_t image, int2 at) { return read_imagef(image, EDGE, at); }
kernel void blur(read_only image2d_t in, global const float *weights, write_only image2d_t out) {
    float4 sum = 0;
    for (int y = -2; y <= 2; y++)
        for (int x = -1; x <= 1; x++) sum += weights[y + 2] * pixel(in, AT + (int2)(x, y));
    write_imagef(out, AT, sum);
}
kernel void resize(read_only image2d_t in, sampler_t how, write_only image2d_t out) {
    float2 at = (convert_float2(AT) + 0.5f) / convert_float2(get_image_dim(out));
    write_imagef(out, AT, read_imagef(in, how, at + 0.02f));
}
kernel void stack(read_only image3d_t in, write_only image2d_array_t out) {
    int4 at = (int4)(AT, get_global_id(2), 0), flipped = at;
    flipped.z = get_image_depth(in) - 1 - at.z;
    if (at.x != 1) write_imagei(out, at, read_imagei(in, flipped) + get_image_height(out));
}
kernel void lines(read_only image1d_buffer_t in, write_only image1d_array_t out) {
    write_imageui(out, AT, read_imageui(in, AT.x + AT.y));
}
#endif
kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }
"""
# For each kind: the lanes of its coordinates, and how many of them count.
KINDS = {
    **{"image1d": ("x", 1), "image1d_array": ("xy", 2), "image2d": ("xy", 2)},
    **{"image2d_array": ("xyzw", 3), "image3d": ("xyzw", 3)},
}
READERS = "".join(
    f"""kernel void {kind}_{t}(read_only {kind}_t in, sampler_t how, global float4 *out,
                               {t}4 scale, {t}4 shift) {{
    int4 id = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
    out[(id.z * 8 + id.y) * 8 + id.x] =
        read_imagef(in, how, (convert_{t}4(id) * scale + shift).{lanes});
}}\n"""
    for (kind, (lanes, _)), t in itertools.product(KINDS.items(), ["int", "float"])
)
WEIGHTS = np.array([0.02, 0.07, 0.15, 0.07, 0.02], np.float32)


def pixels(shape, dtype=np.float32, seed=0):
    scale = 1 if np.dtype(dtype).kind == "f" else 100
    return (np.random.default_rng(seed).random(shape) * scale).astype(dtype)


def shaped(array, kind="image2d", ending="f"):
    return Image(array, None).shaped(ImageKind[kind.upper()], [ending])


@pytest.fixture(scope="module")
def reference():
    with contextlib.closing(Reference()) as reference:
        if not reference.traits["image_formats"]:
            pytest.skip("the device has no images")
        yield reference


@pytest.fixture(scope="module")
def program(cluster, reference):
    return cluster.program(SOURCE)


@pytest.mark.slow
def test_no_pixel_outside_a_footprint_bears_on_the_result(reference):
    """Every kind, addressing mode and filter, with coordinates on and around pixels' edges."""
    narrow = 0
    with contextlib.closing(Reference(**QUICK_DRIVER)) as driver:
        for seed in SEEDS:
            chooser = random.Random(seed)
            kind, is_real = chooser.choice(list(KINDS)), chooser.random() < 0.8
            sides = [chooser.choice([1, 7, 16, 25]) for _ in range(KINDS[kind][1])]
            modes = (
                ADDRESSING_MODES if (normalized := is_real and seed % 2) else ADDRESSING_MODES[:3]
            )
            modes = modes[reference.traits["platform"] != POCL :]  # "none" is undefined outside
            how = Sampler(
                bool(normalized), chooser.choice(modes), chooser.choice(FILTERS[: 1 + is_real])
            )
            units = np.array([*(sides if normalized else []), 1, 1, 1, 1][:4], np.float32)
            units[len(sides) - 1] = 1 if "array" in kind else units[len(sides) - 1]
            numbers = (
                [chooser.choice([1, 1, -1, 0.5, 2, 1.37, 0]) for _ in range(4)],
                [chooser.choice([0, 0.5, -3, -0.5, 0.49, 6.5, 20, -31.25]) for _ in range(4)],
            )
            scale, shift = (
                (np.array(each, np.float32) / units)
                .astype("f4" if is_real else "i4")
                .view("V16")[0]
                for each in numbers
            )
            image, size = pixels((*sides[::-1], 4), seed=seed), (8,) * len(sides)
            block = [range(at, at + 1) for at in (chooser.randrange(4) for _ in sides)]
            launch = READERS, f"{kind}_{'float' if is_real else 'int'}", size, (2,) * len(sides)

            def arguments(image, kind=kind, how=how, rest=(scale, shift)):
                return shaped(image, kind), how, np.zeros((512, 4), np.float32), *rest

            found = footprints(*launch, arguments(image), block)
            spoilt = image.copy()
            as_bytes(spoilt)[~as_mask(found["in"].reads, image.nbytes)] = 0xFF
            ours = as_mask(found["out"].writes, 512 * 16)
            whole, part = (as_bytes(driver.run(*launch, *arguments(e))[2]) for e in (image, spoilt))
            assert_array_equal(part[ours], whole[ours], f"{seed}: {kind} {sides} {how} {numbers}")
            layers = sides[-1] if normalized and "array" in kind else 6
            narrow += found["in"].reads.nbytes <= 16 * 6 ** (len(sides) - 1) * layers
    assert narrow > 0.95 * len(SEEDS)


@pytest.mark.parametrize(
    ("sampler", "rows"),
    [
        ("CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_NEAREST", range(9, 11)),
        ("0x12", range(9, 11)),
        ("CLK_ADDRESS_CLAMP", range(8, 12)),  # with no filter, either may be meant
        ("CLK_ADDRESS_REPEAT | CLK_FILTER_NEAREST", range(32)),  # undefined on whole numbers
        ("0x7000", range(32)),
    ],
)
def test_samplers_in_the_source_are_understood(sampler, rows):
    source = f"""kernel void k(read_only image2d_t in, global float4 *out) {{
        const sampler_t how = {sampler};
        out[0] = read_imagef(in, how, (int2)(get_global_id(0), get_global_id(1) + 1)); }}"""
    given = shaped(pixels((32, 8, 4))), pixels(4)
    found = footprints(source, "k", (8, 32), (8, 2), given, (range(1), range(4, 5)))
    assert found["in"].reads.spans.tolist() == [[rows.start * 128, rows.stop * 128]]


@pytest.mark.slow
def test_a_filter_moves_its_rows_and_their_halo(cluster, reference):
    given, out = pixels((512, 200, 4)), np.zeros((512, 200, 4), np.uint8)
    launch = SOURCE, "blur", (200, 512), (8, 8), shaped(given), WEIGHTS, shaped(out)
    run = reference.check(cluster, *launch)
    assert is_split(run) and out.any()
    assert run.bytes_sent < 1.1 * given.nbytes and run.bytes_received == out.nbytes


@pytest.mark.slow
def test_images_on_the_cluster_trade_only_halos(cluster, program, reference):
    expected = pixels((256, 200, 4))
    x, y = cluster.array(expected), cluster.zeros(expected.shape, np.float32)
    weights, moved = cluster.array(WEIGHTS), []
    for _ in range(5):
        run = program.blur((200, 256), (8, 8), cluster.image(x), weights, cluster.image(y)).wait()
        moved.append(run.bytes_between_nodes + run.bytes_sent)
        x, y = y, x
        given = shaped(expected), WEIGHTS, shaped(expected.copy())
        expected = reference.run(SOURCE, "blur", (200, 256), (8, 8), *given)[2].pixels
    program.twice((x.size,), None, x)
    assert_array_equal(cluster.image(x).get(), 2 * expected)
    assert np.median(moved) == 4 * 200 * 16


@pytest.mark.slow
@pytest.mark.parametrize("has_own_memory", [False, True])
def test_every_kind_gives_one_devices_answer(
    cluster, reference, request, start_service, has_own_memory
):
    with contextlib.ExitStack() as stack:
        on = [cluster.on("a"), cluster]
        if has_own_memory:
            environment = request.getfixturevalue("oclgrind_environment")
            nodes = [start_service(environment=environment).address for _ in range(2)]
            cluster = stack.enter_context(Cluster(nodes, min_nodes=2, split="always"))
            on = [cluster.on(cluster.nodes[0]), cluster]
        how = Sampler(True, "repeat", "linear")
        cases = [
            ("resize", (24, 32), pixels((50, 20, 4), np.uint8), how, pixels((32, 24, 4))),
            ("stack", (6, 4, 16), pixels((16, 4, 6, 4), np.int16), pixels((16, 4, 6, 4), np.int32)),
            ("lines", (32, 16), pixels((48, 4), np.uint8), pixels((16, 32, 4), np.uint16)),
        ]
        for name, size, *given, out in cases:
            results = [out.copy(), out.copy()]
            for each, result in zip(on, results):
                images = [e if e is how else each.image(e) for e in (*given, result)]
                run = each.program(SOURCE)[name](size, (2,) * len(size), *images)
            assert is_split(run) and (results[0] != out).any()
            assert_array_equal(*results)
        assert_array_equal(results[0][3], given[0][3:35])


@pytest.mark.slow
def test_an_extension_that_only_a_pragma_names_stays_on(cluster, reference):
    source = """#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
    #define JOIN(a, b) a##b
    kernel void JOIN(fi, ll)(write_only image3d_t out) {
        write_imagef(out, (int4)(0, 0, get_global_id(0), 0), 1); }"""
    out = np.zeros((16, 1, 1, 4), np.float32)
    assert is_split(cluster.program(source).fill((16,), (1,), cluster.image(out))) and out.all()


@pytest.mark.slow
def test_a_device_without_images_is_left_out(cluster, program, monkeypatch):
    device = cluster._context.fleet.devices[0]
    monkeypatch.setattr(device, "traits", dataclasses.replace(device.traits, image_formats={}))
    images = [cluster.image(pixels((16, 16, 4))) for _ in range(2)]
    run = program.blur((16, 16), (8, 8), images[0], WEIGHTS, images[1])
    assert run.left_out == {device.name: "in is an image, and it does not support images"}


@pytest.mark.slow
def test_bad_images_are_refused_with_the_cause(cluster, program):
    good, out = cluster.image(pixels((8, 8, 4))), cluster.image(pixels((8, 8, 4)))
    for array, error, message in [
        (pixels((8, 8), np.float64), TypeError, "not float64"),
        (pixels((0, 8)), ValueError, "none empty"),
        (pixels((8, 8)).T, ValueError, "C-contiguous"),
    ]:
        with pytest.raises(error, match=message):
            cluster.image(array)
    for given, error, message in [
        (pixels((8, 8, 4)), TypeError, r"in \(image2d_t\).*cluster.image"),
        (cluster.image(pixels((8, 8, 3))), ValueError, "pad the last axis to 4"),
        (cluster.image(pixels(8)), ValueError, "takes 2 axes"),
        (cluster.image(pixels((8, 8, 4), np.int32)), TypeError, "need read_imagei"),
        (cluster.image(pixels((8, 8, 4), np.uint8), False), TypeError, "need read_imageui"),
        (cluster.image(pixels((1, 1 << 20, 4))), KernelError, "past its limit"),
    ]:
        with pytest.raises(error, match=message):
            program.blur((8, 8), (8, 8), given, WEIGHTS, out)
    with pytest.raises(ValueError, match="no other parameter can have its bytes"):
        program.blur((8, 8), (8, 8), good, out.array, out)
    with pytest.raises(TypeError, match=r"how.*takes a Sampler"):
        program.resize((8, 8), None, good, 2, out)
    with pytest.raises(ValueError, match="addressing must be one of"):
        Sampler(addressing="wrap")
    with pytest.raises(ValueError, match="needs normalized"):
        Sampler(addressing="repeat")
