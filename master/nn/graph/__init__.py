"""The graph of a network for inference: its nodes, their fusion, and their launches."""
