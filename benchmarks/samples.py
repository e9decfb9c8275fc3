"""Seeded lengths and numbers."""

import numpy as np


def make_lengths(shape, batch, total, seed=0, sigma=1):
    """`batch` positive lengths that add up to `total`. The giant holds half of all elements."""
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(0, sigma, batch) if shape == "log-normal" else rng.uniform(0, 1, batch)
    if shape == "equal":
        weights[:] = 1
    if shape == "giant":
        weights[batch // 3] = weights.sum()
    lengths = 1 + np.floor(weights / weights.sum() * (total - batch)).astype(np.int64)
    lengths[: total - lengths.sum()] += 1
    return lengths


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
