"""Finds which bytes a kernel may read and write, from its OpenCL C. It does no I/O."""
