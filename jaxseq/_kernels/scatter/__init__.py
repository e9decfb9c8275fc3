"""Gathers and scatters, which are each other's transposes."""
