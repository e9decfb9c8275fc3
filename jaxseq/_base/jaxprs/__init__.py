"""Tracing, caching and inspecting the functions that users pass to ops."""
