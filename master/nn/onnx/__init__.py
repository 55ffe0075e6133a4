"""Reads ONNX files, and traces their operators into a graph."""
