"""Registers each training step of `step_models` at each of its sizes."""

import jax
import numpy as np

from benchmarks.measure import compiled
from benchmarks.step_models import MODELS
from benchmarks.workload import Case, workload


def beside_its_peer(_, build, size):
    peer, params, ours, batch, theirs, batches = build(**size)
    ours, theirs = jax.value_and_grad(ours), jax.value_and_grad(theirs)
    programs = [(theirs, params, *batch) for batch in batches]
    calls = [compiled(*program)[0] for program in programs]
    expected = jax.tree.map(lambda *xs: sum(xs), *(call() for call in calls))
    results = map(jax.tree.leaves, (jax.jit(ours)(params, *batch), expected))
    for got, x in zip(*results, strict=True):
        np.testing.assert_allclose(got, x, rtol=0, atol=2e-3 * abs(x).max())

    def all_steps():
        losses, grads = zip(*(call() for call in calls), strict=True)
        return sum(losses), grads

    return Case((params, *batch), ours, None, {peer: all_steps}, plain_programs=programs)


for model in MODELS.values():
    for size in model.sizes:
        options = {"must": model.must, "shapes": ["log-normal"], "build": model.build, "size": size}
        workload(f"step, {model.title.format(**size)}", **options)(beside_its_peer)
