"""Top-k on CPU."""
