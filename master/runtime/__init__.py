"""Runs jobs. All its state belongs to one event loop, which `engine` keeps in a thread."""
