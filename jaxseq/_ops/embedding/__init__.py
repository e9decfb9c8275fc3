"""Embedding lookups, and sparse updates of large tables."""
