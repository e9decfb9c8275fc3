"""Log-space arithmetic, the CRF's pairwise marginals, and edit distance."""
