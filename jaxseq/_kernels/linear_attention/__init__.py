"""Linear attention in chunks."""
