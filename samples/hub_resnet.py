"""Writes Microsoft's pretrained ResNet-50, from Hugging Face, as an ONNX file.

The hub holds its weights, but no graph.
"""

from options import run_main

# isort: split
import argparse
import json
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

REPOSITORY = "microsoft/resnet-50"


def read_config() -> dict:
    return json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())


def imagenet_labels() -> list[str]:
    labels = read_config()["id2label"]
    return [labels[str(number)] for number in range(len(labels))]


def write_resnet(path: Path) -> None:
    weights, nodes = load_file(hf_hub_download(REPOSITORY, "model.safetensors")), []

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def layer(x: str, name: str, stride: int = 1) -> str:
        filters = f"{name}.convolution.weight"
        x = add("Conv", x, filters, strides=[stride] * 2, pads=[weights[filters].shape[2] // 2] * 4)
        statistics = "weight", "bias", "running_mean", "running_var"
        return add("BatchNormalization", x, *(f"{name}.normalization.{s}" for s in statistics))

    x = add("Relu", layer("images", "resnet.embedder.embedder", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(read_config()["depths"]):
        for block in range(depth):
            name = f"resnet.encoder.stages.{stage}.layers.{block}"
            stride = 2 if stage and not block else 1
            y = add("Relu", layer(x, f"{name}.layer.0"))
            y = add("Relu", layer(y, f"{name}.layer.1", stride))
            shortcut = x if block else layer(x, f"{name}.shortcut", stride)
            x = add("Relu", add("Add", layer(y, f"{name}.layer.2"), shortcut))
    x = add("Flatten", add("GlobalAveragePool", x))
    logits = add("Gemm", x, "classifier.1.weight", "classifier.1.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet-50",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["n", 3, 224, 224])],
        [helper.make_tensor_value_info(logits, onnx.TensorProto.FLOAT, ["n", 1000])],
        [numpy_helper.from_array(w, name) for name, w in weights.items() if w.dtype.kind == "f"],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", default="resnet-50.onnx", help="default: %(default)s")
    write_resnet(Path(parser.parse_args().file))


if __name__ == "__main__":
    run_main(main)
