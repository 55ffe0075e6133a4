"""Runs a kernel once on symbols, as any of its work-items, and lists the accesses that it makes."""
