"""The embedding bag, and row access to sharded tables."""
