"""The container, and how an op takes it apart and puts it together."""
