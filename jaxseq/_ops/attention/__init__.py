"""Ops on all pairs within a sequence: attention, nearest neighbours and grouped matrix products."""
