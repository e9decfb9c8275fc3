"""Checks, offset arithmetic, the shared kernels and the container."""
