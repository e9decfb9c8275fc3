"""Ops for models: on pairs within a sequence, on tables, convolution and alignment."""
