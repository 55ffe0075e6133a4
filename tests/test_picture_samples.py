"""The samples that filter and classify pictures, on the kinds of file that users have."""

# ruff: noqa: F811  (fixtures are imported)
import importlib
import json
import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import png
import pytest
import scipy.ndimage
import scipy.special
import tifffile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sample_mains import among_samples, main  # noqa: F401

from master.nn import load_onnx

pytestmark = [pytest.mark.heavy, pytest.mark.slow]

NOISE = np.random.default_rng(0).integers(256, size=(12, 16, 4), dtype=np.uint8)
GREY, ALPHA = NOISE[..., 0], NOISE[..., 3]
DEEP = {
    "16.png": GREY.astype(np.uint16) * 257,
    "12.tif": (GREY.astype(np.uint16) * 16).astype(">u2"),
    "16.pgm": GREY.astype(np.uint16) * 257,
    "small.tif": GREY.astype(np.int32),
    "32.tif": GREY.astype(np.int32) << 23,
    "unsigned.tif": GREY.astype(np.uint32) << 24,
    "float.tif": GREY / np.float32(255),
    "double.tif": GREY / 255,
    "colour.tif": NOISE[..., :3] / np.float32(255),
    "colour.png": NOISE[..., :3].astype(np.uint16),
    "faint.tif": GREY * np.float32(2**-30),
}


def sharpened(values, limits=(0, 255)):
    values = np.asarray(values, float)
    return np.clip(values - scipy.ndimage.laplace(values, mode="nearest", axes=(0, 1)), *limits)


def write_deep(name):
    if name.endswith(".tif"):
        tifffile.imwrite(name, DEEP[name], photometric="rgb" if "colour" in name else None)
    elif "colour" in name:
        png.from_array(DEEP[name].reshape(12, -1).tolist(), "RGB;16").save(name)
    else:
        Image.fromarray(DEEP[name].astype(np.int32 if "pgm" in name else np.uint16)).save(name)


@pytest.mark.parametrize(("mode", "colours"), [("L", 1), ("LA", 1), ("RGBA", 3)])
def test_conv_keeps_grey_and_alpha(main, mode, colours):
    (given := Image.fromarray(NOISE).convert(mode)).save("in.png")
    main("app_conv", "in.png")
    result = Image.open("filtered.png")
    assert result.mode == mode
    before, after = np.atleast_3d(given), np.atleast_3d(result)
    assert_array_equal(after[..., :colours], sharpened(before[..., :colours]))
    assert_array_equal(after[..., colours:], before[..., colours:])


@pytest.mark.parametrize(
    ("mode", "transparency", "output"),
    [("P", bytes(range(256)), "out.png"), ("P", 3, "out.gif"), ("L", int(GREY[0, 0]), "out.gif")],
    ids=["graded", "one colour", "one grey"],
)
def test_conv_keeps_a_palettes_transparency(main, mode, transparency, output):
    Image.fromarray(NOISE[..., :3] if mode == "P" else GREY).convert(
        mode, palette=Image.Palette.ADAPTIVE
    ).save("in.png", transparency=transparency)
    main("app_conv", "in.png", output)
    before, after = (np.asarray(Image.open(name).convert("RGBA")) for name in ("in.png", output))
    assert before[..., 3].min() == 0
    assert_array_equal(after[..., 3], before[..., 3])
    shown = before[..., 3] > 0
    assert_allclose(
        after[shown, :3], sharpened(before[..., :3])[shown], atol=32 * ("gif" in output)
    )


@pytest.mark.parametrize("name", DEEP)
def test_conv_keeps_the_depth(main, name):
    write_deep(name)
    values = DEEP[name]
    main("app_conv", name)
    if values.itemsize == 2:
        rows = png.Reader(bytes=Path("filtered.png").read_bytes()).read()[2]
        result = np.reshape(list(rows), values.shape)
    else:
        result = tifffile.imread("filtered.tif")
        assert result.dtype == values.dtype
    limits = -np.inf, np.inf
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    assert_allclose(result, sharpened(values, limits), atol=2e-6 * values.max())


@pytest.mark.parametrize("name", DEEP)
def test_a_deep_picture_flattens_to_what_it_shows(name):
    write_deep(name)
    flat = importlib.import_module("pictures").read_picture(name).flattened()
    assert_allclose(flat.values, NOISE[..., : 3 if "colour" in name else 1].astype(int), atol=1)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [2, 4])
def test_deep_alpha_is_kept(name, channels):
    pictures, planes = importlib.import_module("pictures"), NOISE[..., :channels] * np.uint16(251)
    pictures.write_picture(pictures.Picture.of(planes, None), Path(name))
    back = pictures.read_picture(name)
    assert_array_equal(back.values, planes[..., :-1])
    assert_array_equal(back.alpha, planes[..., -1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_upright(orientation):
    read_picture, tag = importlib.import_module("pictures").read_picture, Image.Exif()
    tag[274] = orientation
    Image.fromarray(GREY).save("a.png", exif=tag)
    tifffile.imwrite("a.tif", np.float32(GREY), extratags=[(274, "H", 1, orientation)])
    assert_array_equal(read_picture("a.tif").values, read_picture("a.png").values)


def test_a_deep_tiff_may_be_compressed_by_lzw():
    Image.fromarray(DEEP["float.tif"]).save("a.tif", compression="tiff_lzw")
    picture = importlib.import_module("pictures").read_picture("a.tif")
    assert_array_equal(picture.values[..., 0], DEEP["float.tif"])


@pytest.mark.parametrize(
    ("values", "alpha", "suffixes", "message"),
    [
        (NOISE[..., :3], ALPHA, "jpg bmp gif ppm", "colour with transparency; write .png or .tiff"),
        (DEEP["16.png"], None, "jpg bmp gif webp", "16-bit grey; write .png or .tiff"),
        (DEEP["32.tif"], None, "png jpg pgm webp", "32-bit grey; write .tiff, or give --flatten"),
        (DEEP["float.tif"], None, "png jpg gif webp", "float grey; write .tiff"),
    ],
    ids=["alpha", "16", "32", "float"],
)
def test_a_format_that_would_lose_something_is_refused(values, alpha, suffixes, message):
    pictures = importlib.import_module("pictures")
    for path in (Path(f"out.{suffix}") for suffix in suffixes.split()):
        path.write_text("kept")
        with pytest.raises(ValueError, match=f"{path}: .* cannot hold .*{message}"):
            pictures.write_picture(pictures.Picture(np.atleast_3d(values), alpha), path)
        assert path.read_text() == "kept"


def test_conv_drops_alpha_that_is_opaque_or_when_told_to(main):
    Image.new("RGBA", (16, 12), (0, 0, 0, 255)).save("opaque.png")
    Image.new("RGBA", (16, 12), (0, 0, 0, 51)).save("faint.png")
    main("app_conv", "opaque.png", "black.jpg")
    main("app_conv", "faint.png", "grey.jpg", "--flatten")
    assert_array_equal(Image.open("black.jpg"), 0)
    assert_array_equal(Image.open("grey.jpg"), 204)


MEANS = """
<ir_version: 8, opset_import: ["": 17]>
means (float[n, 3, 32, 32] x) => (float[n, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }
"""


@pytest.fixture
def model():
    """A folder as on Hugging Face, whose model's logits are the means of its input's colours."""
    Path("model/onnx").mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(MEANS), "model/onnx/model.onnx")
    labels = {"id2label": {"2": "blue", "0": "red", "1": "green"}}
    Path("model/config.json").write_text(json.dumps(labels), "utf-8-sig")
    settings = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.25, 0.5, 1], "size": 32}
    Path("model/preprocessor_config.json").write_text(json.dumps(settings))
    return "model"


@pytest.mark.parametrize(
    ("options", "logits"),
    [
        ([], [2, -1, -0.5]),
        (["--preprocess", "vit"], [1, -1, -1]),
        (["--preprocess", "imagenet"], [0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225]),
    ],
    ids=["its own", "vit", "imagenet"],
)
def test_classify_prepares_pictures_as_the_model_or_the_user_says(main, model, options, logits):
    Image.new("RGB", (50, 40), "red").save("red.png")
    printed = main("app_classify", "red.png", "--model", model, *options).out
    shown = {label: float(share) for share, label in re.findall(r"(\S+)%  (.*)", printed)}
    expected = dict(zip(["red", "green", "blue"], 100 * scipy.special.softmax(logits)))
    assert shown == pytest.approx(expected, abs=0.051)


def test_classify_goes_through_a_folder_past_what_it_cannot_read(main, model):
    for name, colour in ("z.png", "red"), ("sub/b [1].JPG", "blue"), (".hidden/c.png", "lime"):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (50, 40), colour).save(Path("photos", name))
    Path("photos/notes.txt").write_text("not a picture")
    Path("photos/sub/loop").symlink_to("..")
    expected = [("photos/z.png", "red"), ("photos/sub/b [1].JPG", "blue")]
    printed = main("app_classify", "photos", "--model", model)
    assert re.findall(r"(?m)^(\S.*)\n.*%  (.*)", printed.out) == expected
    assert re.fullmatch(r"skipped photos/notes.txt: not a picture.*\n", printed.err)

    Path("photos/a.png").write_bytes(Path("photos/z.png").read_bytes()[:60])
    Path("empty").mkdir()
    printed = main("app_classify", "empty", "photos", "--model", model, status=1)
    assert re.findall(r"(?m)^(\S.*)\n.*%  (.*)", printed.out) == expected
    assert re.findall(r"error: (.*?):", printed.err) == ["empty", "photos/a.png"]


def test_classify_needs_no_more_memory_for_more_pictures(cluster, model, monkeypatch):
    app = importlib.import_module("app_classify")
    monkeypatch.setattr(app, "PICTURES_AT_ONCE", 16)
    Image.new("RGB", (32, 32)).save("a.png")
    loaded = load_onnx("model/onnx/model.onnx", cluster.on(cluster.nodes[0]))
    pictures = app.Pictures(loaded, app.PRESETS["vit"])

    def peak(count):
        tracemalloc.start()
        try:
            assert (
                sum(1 for _ in app.classified(loaded, pictures.read([Path("a.png")] * count)))
                == count
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(32) > peak(320) - 320 * 3 * 32 * 32  # a quarter of what they would take


@pytest.mark.parametrize(
    ("config", "resized", "corner"),
    [
        ({"size": 28}, (28, 28), (0, 0)),
        ({"size": {"height": 28, "width": 14}}, (14, 28), (0, 0)),
        ({"size": 28, "crop_pct": 0.875}, (42, 32), (7, 2)),
        (
            {"size": {"shortest_edge": 33}, "crop_size": {"height": 28, "width": 28}},
            (44, 33),
            (8, 2),
        ),
        (
            {"size": 32, "crop_size": 28, "image_processor_type": "DeiTImageProcessor"},
            (32, 32),
            (2, 2),
        ),
        ({"size": 28, "crop_size": 20, "do_center_crop": False}, (28, 28), (0, 0)),
    ],
)
def test_pictures_are_resized_and_cropped_as_in_transformers(config, resized, corner):
    Path("config.json").write_text(json.dumps(config))
    preparation = importlib.import_module("preparing").read_preparation(Path("config.json"))
    image, (left, top) = Image.fromarray(NOISE[..., :3]), corner
    whole = np.asarray(image.resize(resized, Image.Resampling.BILINEAR), int)
    expected = whole[top : top + 28, left : left + 28]
    assert_allclose(preparation.pixels(image, preparation.size), expected, atol=1)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("preprocessor_config.json", "{", "preprocessor_config.json is not JSON"),
        ("preprocessor_config.json", '{"size": 64}', "takes 32 x 32 pixels, but .* 64 x 64"),
        ("preprocessor_config.json", '{"size": "big"}', "big is not a size"),
        ("preprocessor_config.json", '{"image_std": [1, 0, 1]}', "above 0"),
        ("config.json", '{"id2label": {"1": "a"}}', "a label for each number from 0"),
    ],
)
def test_a_bad_config_is_explained(main, model, name, content, message):
    Path(model, name).write_text(content)
    with pytest.raises(ValueError, match=message):
        main("app_classify", "a.png", "--model", model)


def test_the_vit_graph_computes_what_pytorch_does(cluster):
    torch.manual_seed(0)
    settings = {"activation": "gelu", "batch_first": True, "norm_first": True}
    block = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0, **settings)
    patches, norm, head = (
        torch.nn.Conv2d(3, 16, 4, 4),
        torch.nn.LayerNorm(16),
        torch.nn.Linear(16, 5),
    )
    token, positions, x = torch.randn(1, 1, 16), torch.randn(1, 5, 16), torch.randn(3, 3, 8, 8)
    parts = {
        "vit.embeddings.patch_embeddings.projection": patches,
        "vit.encoder.layer.0.layernorm_before": block.norm1,
        "vit.encoder.layer.0.attention.output.dense": block.self_attn.out_proj,
        "vit.encoder.layer.0.layernorm_after": block.norm2,
        "vit.encoder.layer.0.intermediate.dense": block.linear1,
        "vit.encoder.layer.0.output.dense": block.linear2,
        "vit.layernorm": norm,
        "classifier": head,
    }
    weights = {"vit.embeddings.cls_token": token, "vit.embeddings.position_embeddings": positions}
    for kind in "weight", "bias":
        for name, part in parts.items():
            weights[f"{name}.{kind}"] = getattr(part, kind).data.normal_(0, 0.5)
        joined = getattr(block.self_attn, f"in_proj_{kind}").data.normal_(0, 0.5)
        for name, third in zip(["query", "key", "value"], joined.chunk(3)):
            weights[f"vit.encoder.layer.0.attention.attention.{name}.{kind}"] = third
    tokens = torch.cat([token.expand(3, 1, 16), patches(x).flatten(2).mT], 1) + positions
    expected = head(norm(block(tokens))[:, 0]).detach()

    config = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config |= {"image_size": 8, "patch_size": 4, "layer_norm_eps": 1e-5}
    weights = {name: each.numpy() for name, each in weights.items()}
    onnx.save(importlib.import_module("hub_vit").vit_model(config, weights), "vit.onnx")
    logits = load_onnx("vit.onnx", cluster.on(cluster.nodes[0])).predict(x.numpy())
    assert_allclose(logits, expected, atol=1e-4)
