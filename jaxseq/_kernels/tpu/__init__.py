"""Variants for a TPU, where gathers and scatters go row by row and all else is fast."""
