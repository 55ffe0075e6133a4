"""Arithmetic on cluster arrays: operators, reductions and `evaluate`, on the tensor kernels."""
