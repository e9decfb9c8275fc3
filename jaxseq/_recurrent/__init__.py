"""Recurrences: the schedule, `scan` and its derivative, cells and foreign weights."""
