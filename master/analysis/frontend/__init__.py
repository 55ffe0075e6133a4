"""Reads OpenCL C as a driver does: preprocessing, parsing, and facts that hold for any launch."""
