"""Regions, splitting and the cost model. Pure: no socket, thread or OpenCL."""
