"""Checks and times the main ops on the device at hand. Needs only jax, and uses torch if it can."""
