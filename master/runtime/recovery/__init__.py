"""Keeps cluster arrays recoverable: logs what writes them, takes checkpoints, and replays."""
