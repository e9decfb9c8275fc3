"""Ops on ordinary arrays: windows, strided copies, spread and gather."""
