"""Plumbing that knows nothing of sequences: checks, dtypes, derivative rules, the dispatcher."""
