"""Windows and strided views of dense arrays."""
