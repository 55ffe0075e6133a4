"""MobileNetV4-Conv-Small with random weights, as PyTorch exports it."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from torch import nn

# Plain layers as (outputs, taps, stride).
STEM = [(32, 3, 2), (32, 3, 2), (32, 1, 1), (96, 3, 2), (64, 1, 1)]
# Inverted bottlenecks as (outputs, expansion, depthwise taps before it, and after it, stride).
BLOCKS = [
    *[(96, 3, 5, 5, 2), *[(96, 2, 0, 3, 1)] * 4, (96, 4, 3, 0, 1)],
    *[(128, 6, 3, 3, 2), (128, 4, 5, 5, 1), (128, 4, 0, 5, 1), (128, 3, 0, 5, 1)],
    *[(128, 4, 0, 3, 1)] * 2,
]


def layer(
    inputs: int, outputs: int, taps: int = 1, stride: int = 1, groups: int = 1, relu: bool = True
) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, taps, stride, taps // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu" if relu else "linear")
    norm = nn.BatchNorm2d(outputs)
    nn.init.normal_(norm.bias, std=0.1)
    return [convolution, norm, *[nn.ReLU()] * relu]


class Bottleneck(nn.Sequential):
    def __init__(
        self, inputs: int, outputs: int, expansion: int, before: int, after: int, stride: int
    ) -> None:
        wide = inputs * expansion
        super().__init__(
            *(layer(inputs, inputs, before, groups=inputs, relu=False) if before else ()),
            *layer(inputs, wide),
            *(layer(wide, wide, after, stride, groups=wide) if after else ()),
            *layer(wide, outputs, relu=False),
        )
        self.is_residual = inputs == outputs and stride == 1

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x) if self.is_residual else super().forward(x)


def write_mobilenet(path: Path) -> None:
    torch.manual_seed(0)
    layers, inputs = [], 3
    for settings in STEM:
        layers, inputs = [*layers, *layer(inputs, *settings)], settings[0]
    for settings in BLOCKS:
        layers, inputs = [*layers, Bottleneck(inputs, *settings)], settings[0]
    layers += *layer(inputs, 960), nn.AdaptiveAvgPool2d(1), *layer(960, 1280), nn.Flatten()
    module, example = nn.Sequential(*layers, nn.Linear(1280, 1000)), torch.zeros(1, 3, 224, 224)
    options = {"input_names": ["images"], "dynamic_axes": {"images": {0: "n"}}, "dynamo": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), (example,), path, **options)
