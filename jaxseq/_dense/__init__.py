"""Ops on ordinary arrays: strided copies, spread and gather, top-k."""
