"""Ops on all pairs within a sequence: attention, nearest neighbors and grouped matrix products."""
