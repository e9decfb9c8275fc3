"""Segmented reductions."""
