"""Times jaxseq beside the obvious JAX and the fastest of torch and NumPy. Run: make bench."""
