"""Top-k of dense rows and of sequences."""
