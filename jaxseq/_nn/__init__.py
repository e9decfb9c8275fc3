"""Layers with weights, and ops on the pairs within a sequence."""
