"""What XLA makes of jaxseq for an H100 and a TPU, found without either device."""
