"""Runs other people's OpenCL programs on the nodes' own driver and under `clspan run`.

docs/compatibility.md describes the method.
"""
