"""Sliding windows and convolution."""
