"""Ways to start nodes."""
