"""Sorting, binary search and `unique`."""
