"""Discovery and connections. All but `dial` and `pipes` run in one event loop."""
