"""Puts operations in the order that their buffers require, and gives an event for each."""
