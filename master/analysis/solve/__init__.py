"""Turns the index formulas of a trace into regions of bytes."""
