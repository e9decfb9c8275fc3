"""The public functions. Each checks its arguments, and calls kernels under one `jit`."""
