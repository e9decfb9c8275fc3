"""Ops on plain arrays."""
