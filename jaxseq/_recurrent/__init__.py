"""Recurrences: `scan` and its derivative, cells, layers and foreign weights."""
