"""Ops within and across the sequences of a `Ragged`."""
