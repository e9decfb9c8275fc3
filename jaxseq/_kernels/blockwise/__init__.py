"""Ops on the pairs of slots within each sequence, computed tile by tile in linear memory."""
