"""Writes Google's pretrained ViT-base, from Hugging Face, as a folder with an ONNX file.

The hub holds its weights, but no graph.
"""

from options import run_main

# isort: split
import argparse
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

REPOSITORY = "google/vit-base-patch16-224"


def vit_model(config: dict, weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """The graph of transformers' `ViTForImageClassification`."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    side, patch = config["image_size"], config["patch_size"]
    graph = helper.make_graph([], "vit", [], [])

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"v{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def constant(values: object, dtype: type = np.float32) -> str:
        name = f"c{len(graph.initializer)}"
        graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def parameters(name: str) -> list[str]:
        return [constant(weights[f"{name}.{part}"]) for part in ("weight", "bias")]

    def reshape(x: str, *shape: int) -> str:
        return add("Reshape", x, constant(shape, np.int64))

    def dense(x: str, name: str) -> str:
        x = add("MatMul", x, constant(weights[f"{name}.weight"].T))
        return add("Add", x, constant(weights[f"{name}.bias"]))

    def normalise(x: str, name: str) -> str:
        return add("LayerNormalization", x, *parameters(name), epsilon=config["layer_norm_eps"])

    def attend(x: str, name: str) -> str:
        def by_head(part: str, *order: int) -> str:
            y = reshape(dense(x, f"{name}.attention.{part}"), 0, 0, heads, width // heads)
            return add("Transpose", y, perm=order)

        scores = add("MatMul", by_head("query", 0, 2, 1, 3), by_head("key", 0, 2, 3, 1))
        shares = add("Softmax", add("Mul", scores, constant((width // heads) ** -0.5)), axis=-1)
        y = add("Transpose", add("MatMul", shares, by_head("value", 0, 2, 1, 3)), perm=[0, 2, 1, 3])
        return dense(reshape(y, 0, 0, width), f"{name}.output.dense")

    projection = parameters("vit.embeddings.patch_embeddings.projection")
    x = add("Conv", "pixel_values", *projection, strides=[patch] * 2)
    x = add("Transpose", reshape(x, 0, width, -1), perm=[0, 2, 1])
    # The class token is the same for every picture, so it is added to a blank one at the front.
    x = add("Pad", x, constant([0, 1, 0, 0, 0, 0], np.int64))
    positions = weights["vit.embeddings.position_embeddings"].copy()
    positions[:, :1] += weights["vit.embeddings.cls_token"]
    x = add("Add", x, constant(positions))
    for layer in range(config["num_hidden_layers"]):
        name = f"vit.encoder.layer.{layer}"
        x = add("Add", x, attend(normalise(x, f"{name}.layernorm_before"), f"{name}.attention"))
        y = dense(normalise(x, f"{name}.layernorm_after"), f"{name}.intermediate.dense")
        x = add("Add", x, dense(add("Gelu", y), f"{name}.output.dense"))
    x = normalise(add("Gather", x, constant(0, np.int64), axis=1), "vit.layernorm")
    logits = dense(x, "classifier")

    floats, classes = onnx.TensorProto.FLOAT, len(weights["classifier.bias"])
    graph.input.append(helper.make_tensor_value_info("pixel_values", floats, ["n", 3, side, side]))
    graph.output.append(helper.make_tensor_value_info(logits, floats, ["n", classes]))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def write_vit(folder: Path) -> None:
    """Writes model.onnx, with the labels and the preprocessing beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in "config.json", "preprocessor_config.json":
        shutil.copyfile(hf_hub_download(REPOSITORY, name), folder / name)
    config = json.loads((folder / "config.json").read_bytes())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    onnx.save(vit_model(config, weights), folder / "model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="vit-base", help="default: %(default)s")
    write_vit(Path(parser.parse_args().folder))


if __name__ == "__main__":
    run_main(main)
