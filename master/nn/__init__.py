"""Neural networks on a cluster."""

from .model import Model, load_onnx
from .onnx_file import UnsupportedModelError

__all__ = ["Model", "UnsupportedModelError", "load_onnx"]
