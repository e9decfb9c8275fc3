"""jaxseq's programs for an H100 and a TPU beside the obvious JAX's, made without either device."""
