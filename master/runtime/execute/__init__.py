"""Runs jobs: binds their command graphs to memory, balances tasks, and commits results."""
