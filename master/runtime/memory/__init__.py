"""Where the bytes of each buffer lie, and how they move."""
