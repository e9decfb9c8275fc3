"""Arithmetic on offsets, and their validity."""
