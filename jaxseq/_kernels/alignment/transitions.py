"""Expectations under a CRF's pairwise marginals, with no `[N, V, V]` array in memory."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxseq._base.tracing import platform
from jaxseq._kernels.alignment import cpu, log_space


@jax.checkpoint
def _fused(log_alpha: Array, transitions: Array, log_beta: Array, values: Array) -> Array:
    log_marginals = log_alpha[:, :, None] + transitions[None] + log_beta[:, None]
    return (jnp.exp(log_space.clip_to_zero(log_marginals)) * values[None]).sum((1, 2))


@platform.traced_kernel(cpu=cpu.expectation)
def expectation(log_alpha: Array, transitions: Array, log_beta: Array, values: Array) -> Array:
    """`[N]`: `Σ_ij exp(log_alpha[n, i] + transitions[i, j] + log_beta[n, j]) values[i, j]`."""
    result: Array = _fused(log_alpha, transitions, log_beta, values)
    return result
