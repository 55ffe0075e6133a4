"""Images through the driver: colours, kernels, and clusters whose devices differ."""

import dataclasses
import json
import subprocess

import numpy as np
import pytest
from opencl_programs import command_environment, python

from master.plan.images import ImageKind
from master.plan.tasks import Source
from proof.plain import plain_driver

pytestmark = pytest.mark.slow

# The components in each channel order, from CL_R to CL_RGBx.
ORDERS = ["r", "a", "rg", "ra", "rgb", "rgba", "bgra", "argb", "r", "r", "r", "rg", "rgb"]
NORMALIZED = {0x10D0: "i1", 0x10D1: "i2", 0x10D2: "u1", 0x10D3: "u2"}
PACKED = {0x10D4: (5, 6, 5), 0x10D5: (5, 5, 5), 0x10D6: (10, 10, 10)}
PLAIN = dict(enumerate(["i1", "i2", "i4", "u1", "u2", "u4", "f2", "f4"], 0x10D7))

START = """
import hashlib, json, sys
import numpy as np, pyopencl as cl
context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
queue, KIND = cl.CommandQueue(context), cl.mem_object_type
# enqueue_copy knows only some kinds of image.
read, write = cl._cl._enqueue_read_image, cl._cl._enqueue_write_image
"""

FILLS = """
colors, found = np.array(json.load(sys.stdin), "u4").reshape(-1, 4), []
for each in cl.get_supported_image_formats(context, 0, KIND.IMAGE1D):
    count = len(colors) if each.channel_order in (0x10B4, 0x10B5) else 1
    image = cl.create_image(context, 0, each, (count,))
    for index in range(count):
        cl.enqueue_fill_image(queue, image, colors[index], (index,), (1,))
    pixels = np.empty(image.size, "u1")
    read(queue, image, (0,), (count,), pixels)
    found.append([each.channel_order, each.channel_data_type, count, pixels.tobytes().hex()])
print(json.dumps(found))
"""

KINDS = """
program = cl.Program(context, '''
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
#define PAIR(kind, in, out) read_only kind in, write_only kind out
kernel void k(PAIR(image1d_t, a_in, a), PAIR(image1d_buffer_t, b_in, b),
        PAIR(image1d_array_t, c_in, c), PAIR(image2d_t, d_in, d),
        PAIR(image2d_array_t, e_in, e), PAIR(image3d_t, f_in, f),
        sampler_t edge, sampler_t repeat) {
    int4 at = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
    write_imagef(f, at, read_imagef(f_in, edge, at + 1));
    write_imagef(e, at, read_imagef(e_in, edge, at - 1));
    if (at.z) return;
    write_imagef(d, at.xy, read_imagef(d_in, repeat, convert_float2(at.xy) * 0.03f));
    write_imagef(c, at.xy, read_imagef(c_in, edge, at.xy + 2));
    if (at.y) return;
    write_imagef(b, at.x, read_imagef(b_in, 63 - at.x));
    write_imagef(a, at.x, read_imagef(a_in, edge, at.x - 3));
}''').build()
images, results = [], []
for kind in "1D", "1D_BUFFER", "1D_ARRAY", "2D", "2D_ARRAY", "3D":
    size = (64, 16, 8)[: int(kind[0]) + ("ARRAY" in kind)]
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 4), "u1")
    shape = cl.ImageDescriptor()
    shape.image_type, shape.shape = getattr(KIND, f"IMAGE{kind}"), size
    if "ARRAY" in kind:
        shape.shape, shape.array_size = size[:-1], size[-1]
    for _ in "in", "out":
        shape.buffer = buffer = cl.Buffer(context, 0, pixels.nbytes) if "BUF" in kind else None
        images.append(cl.Image(context, 0, cl.ImageFormat(0x10B5, 0x10D2), desc=shape))
    write(queue, images[-2], (0,), size, pixels)
    results.append((kind, images[-1], size, pixels))
edge = cl.Sampler(context, False, cl.addressing_mode.CLAMP_TO_EDGE, cl.filter_mode.NEAREST)
repeat = cl.Sampler(context, True, cl.addressing_mode.REPEAT, cl.filter_mode.LINEAR)
program.k(queue, (64, 16, 8), (8, 1, 1), *images, edge, repeat)
for kind, image, size, pixels in results:
    read(queue, image, (0,), size, pixels)
    print(kind, len(np.unique(pixels)) > 100, hashlib.sha256(pixels).hexdigest())
"""

MIXED = """
program = cl.Program(context, '''
kernel void plain(global int *out) { out[get_global_id(0)] = 1; }
#ifdef __IMAGE_SUPPORT__
kernel void paint(write_only image1d_t out) { write_imagei(out, (int)get_global_id(0), 2); }
#else
kernel void paint(global int *out) { out[get_global_id(0)] = 3; }
#endif
''').build()
found = np.zeros((2, 256), "i4")
buffer = cl.Buffer(context, 0, 1024)
image = cl.create_image(context, 0, cl.ImageFormat(0x10B0, 0x10D9), (256,))
program.plain(queue, (256,), (8,), buffer)
program.paint(queue, (256,), (8,), image)
cl.enqueue_copy(queue, found[0], buffer)
read(queue, image, (0,), (256,), found[1])
print(*np.unique(found))
"""


def claim_formats(monkeypatch, devices, formats):
    for device in devices:
        traits = dataclasses.replace(device.traits, image_formats=formats)
        monkeypatch.setattr(device, "traits", traits)


def scaled(values, least, most):
    return np.clip(np.rint(np.nan_to_num(values * np.float32(most))), least, most).astype(int)


def converted(colors, order, channel_type):
    """The specification's rules, on the bits of some colours."""
    bits = colors[:, ["rgba".index(each) for each in ORDERS[order - 0x10B0]]].copy()
    if channel_type in PACKED:
        pixels, widths = 0, PACKED[channel_type]
        for values, width in zip(bits.view("f4").T, widths):
            pixels = pixels << width | scaled(values, 0, 2**width - 1)
        return pixels.astype("u2" if sum(widths) <= 16 else "u4")
    code = {**NORMALIZED, **PLAIN}[channel_type]
    if code[0] == "f":
        return bits.view("f4").astype(code)
    limits = np.iinfo(code).min, np.iinfo(code).max
    if channel_type in NORMALIZED:
        return scaled(bits.view("f4"), *limits).astype(code)
    return np.clip(bits.view(f"{code[0]}4"), *limits).astype(code)


def test_a_fill_converts_its_colour_for_every_format(driver, monkeypatch):
    formats = [(order, kind) for order in range(0x10B0, 0x10C4) for kind in range(0x10D0, 0x10E1)]
    claimed = dict.fromkeys(ImageKind, (formats, formats))
    claim_formats(monkeypatch, driver.cluster._context.fleet.devices, claimed)
    reals = [0.1, 0.5, 0.9, -0.3, np.nan, np.inf, -np.inf, -0.0, -1, -1.5, 1, 2.5 / 255]
    reals += [65519, 65520, 1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 1.5 * 2**-25, 3 * 2**-25, 6.1e-5]
    integers = [5, 127, 128, 256, -7, -129, 40000, -40000]
    bits = [np.array(reals, "f4").view("u4"), np.array(integers, "i4").view("u4")]
    colors = np.concatenate(bits).reshape(-1, 4)
    found = json.loads(driver.python(START + FILLS, input=json.dumps(colors.tolist())).stdout)
    assert len(found) == 7 * 12 + 2 * 3 + 2 * 4 + 2 * 6  # those that OpenCL 1.2 defines
    for order, channel_type, count, pixels in found:
        with np.errstate(all="ignore"):
            expected = converted(colors[:count], order, channel_type)
        actual = np.frombuffer(bytes.fromhex(pixels), expected.dtype)
        np.testing.assert_array_equal(actual, expected.ravel(), f"{order:#x} {channel_type:#x}")


def test_kernels_on_every_kind_give_the_plain_drivers_pixels(driver):
    environment = command_environment(**plain_driver().environment)
    plain = subprocess.run(python(START + KINDS), env=environment, capture_output=True, text=True)
    assert plain.stdout.count("True") == 6, plain.stdout + plain.stderr
    assert driver.python(START + KINDS).stdout == plain.stdout
    work, (totals,) = driver.kernels["k"]["work"], driver.report.kernels
    # A node may be so long in compiling it that the other does its share too.
    assert len(work) == 2 or totals.duplicates, totals.remarks()


def test_a_device_without_images_runs_the_other_kernels(driver, monkeypatch):
    bare, able = driver.cluster._context.fleet.devices
    claim_formats(monkeypatch, [bare], {})

    def build_without_images(source, build=bare.build):
        return build(Source(f"#undef __IMAGE_SUPPORT__\n{source.text}", source.options))

    monkeypatch.setattr(bare, "build", build_without_images)
    assert driver.python(START + MIXED).stdout == "1 2\n"
    assert set(driver.kernels["plain"]["work"]) == {bare.name, able.name}
    assert set(driver.kernels["paint"]["work"]) == {able.name}
