"""The dispatcher, the linear primitive, and wrappers of JAX's transformations and control flow."""
