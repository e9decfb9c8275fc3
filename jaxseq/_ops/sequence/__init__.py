"""Ops on each sequence of a batch."""
