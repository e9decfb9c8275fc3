"""CTC, the linear-chain CRF and edit distance."""
